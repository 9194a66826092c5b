"""The two errands that go through a journal on the workers: reading it back, and copying an update over."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial

from dcgemm.core.layout import Layout
from dcgemm.core.region import Region
from dcgemm.errors import StorageError
from dcgemm.io.checkpoint.journal import Claim, checksum, covering
from dcgemm.io.context import IOContext
from dcgemm.io.outputs.protocol import Each
from dcgemm.io.sink import Partial
from dcgemm.io.zarr.sink import ZarrSink

Batch = tuple[tuple[Region, frozenset[Claim]], ...]

_BATCH_BYTES, _MOST_UNITS = 128 << 20, 64


def batches(claims: Mapping[Region, Set[Claim]], layout: Layout) -> Iterator[Batch]:
    size = max(1, min(_BATCH_BYTES // (math.prod(layout.unit) * layout.itemsize), _MOST_UNITS))
    units = ((unit, frozenset(made)) for unit, made in claims.items())
    while batch := tuple(itertools.islice(units, size)):
        yield batch


@dataclass(frozen=True)
class _Replay:
    sink: ZarrSink

    @property
    def scratch(self) -> int:
        return self.sink.layout.scratch

    @property
    def resident(self) -> bool:
        return self.sink.layout.resident

    def check(self) -> None:
        self.sink.check()


class Recheck(_Replay):
    """Finds what is really stored for each unit."""

    stream = "recheck"

    def __call__(
        self, batch: Batch, context: IOContext, stop_if_closed: Callable[[], None]
    ) -> dict[Region, tuple[Partial, ...]]:
        def holds(unit: Region, claim: Claim) -> bool:
            stop_if_closed()
            data = self.sink.fetch(self.sink.key(unit, claim[0]), context)
            return data is not None and checksum(data.data) == claim[1]

        return {unit: found for unit, claims in batch if (found := covering(claims, partial(holds, unit)))}


def sound_claims(sink: ZarrSink, each: Each) -> dict[Region, tuple[Partial, ...]]:
    """By write unit, what the sink's journal claims and its store still holds."""
    kept: dict[Region, tuple[Partial, ...]] = {}
    claims = sink.journal.claims(sink.layout.unit)
    each(Recheck(sink), batches(claims, sink.layout), lambda _, sound: kept.update(sound))
    return kept


class CopyOver(_Replay):
    """Puts staged units in place. Doing so twice changes nothing."""

    stream = "copy"

    def __call__(self, batch: Batch, context: IOContext, stop_if_closed: Callable[[], None]) -> None:
        for unit, claims in batch:
            stop_if_closed()
            staged, key = self.sink.key(unit, None), self.sink.format.key(unit)
            if (data := self._intact(staged, claims, context)) is not None:
                self.sink.lease.move(key, staged, data)
            elif self._intact(key, claims, context) is None:
                self.check()
                raise StorageError(
                    f"out: the updated chunk {key} of {self.sink.lease.location} was damaged before it was "
                    "in place, so the array is only partly updated. Restore it, or compute it anew"
                )

    def _intact(self, key: str, claims: Set[Claim], context: IOContext) -> memoryview | None:
        data = self.sink.fetch(key, context)
        return data.data if data is not None and (None, checksum(data.data)) in claims else None
