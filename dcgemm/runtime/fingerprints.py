"""Notes what the operands are like before they are read, so that no result mixes two versions of one."""

import functools
from collections.abc import Sequence
from typing import Any

from dcgemm.core.region import Shape, whole
from dcgemm.errors import ComputeError
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Run
from dcgemm.version import __version__


class Witness:
    def __init__(self, given: Sequence[Operand], read: Sequence[Operand], parameters: dict[str, Any]) -> None:
        self._given, self._read, self._parameters = given, read, parameters

    @functools.cached_property
    def fingerprints(self) -> dict[str, str | None]:
        return {operand.name: operand.fingerprint() for operand in self._read}

    def call(self) -> dict[str, Any]:
        operands = {
            x.name: x.describe() | {"fingerprint": self.fingerprints.get(x.name, "unread")}
            for x in self._given
        }
        return {"version": __version__, **self._parameters, "operands": operands}

    def confirm(self, run: Run, shape: Shape) -> None:
        """Raise if an operand differs from its fingerprint."""
        for operand in self._read:
            operand.stored.check()
            if operand.fingerprint() != self.fingerprints[operand.name]:
                run.forget([whole(shape)])  # or changing it back would make the mixture resumable
                place = f" ({operand.place})" if operand.place else ""
                raise ComputeError(
                    f"{operand.name}{place} changed during the run, so the result was not finished. "
                    "When it is at rest, start afresh with overwrite=True (--overwrite)"
                )
