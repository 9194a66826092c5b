"""Keeps an operand of many files from one call to the next."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from dcgemm.api.arguments.operands import Opener
from dcgemm.io.formats.absent import Constant
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.hdf5_chunks import Hdf5Source
from dcgemm.io.operand import Operand
from dcgemm.io.views.base import leaves


def remembering(make: Callable[[Opener], Operand]) -> Callable[[Opener], Operand]:
    """Parse the headers of many files again only if one has changed."""
    known: dict[str, tuple[Operand, str | None]] = {}

    def opened(opener: Opener) -> Operand:
        operand, fingerprint = known.get(opener.options.missing, (None, None))
        with contextlib.suppress(OSError):  # opening them again will name the one that has gone
            if operand and operand.stored.fingerprint() == fingerprint:
                return replace(operand, name=opener.name)
        operand = make(opener)
        files = {
            leaf.file.path if isinstance(leaf, FileSource | Hdf5Source) else None
            for leaf in leaves(operand.stored)
            if not isinstance(leaf, Constant)
        }
        # Only then does the fingerprint cover all that was parsed.
        if None not in files and len(files) >= len(operand.places):
            known[opener.options.missing] = operand, operand.stored.fingerprint()
        return operand

    return opened
