"""The two passes through a journal that workers make: reading it back, and copying an update over."""

import itertools
import math
from collections.abc import Iterable, Iterator, Set
from functools import partial

from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, cells, whole
from dcgemm.errors import StorageError
from dcgemm.io.checkpoint.journal import Claim, covering, matches
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial
from dcgemm.io.tasks import Mapper, MapTasks
from dcgemm.io.zarr.sink import ZarrSink

Batch = tuple[tuple[Region, frozenset[Claim]], ...]
_BATCH_BYTES, _MOST_UNITS = 128 << 20, 64


def sound_claims(sink: ZarrSink, mapper: Mapper) -> dict[Region, tuple[Partial, ...]]:
    """Find, by write unit, what the sink's journal claims and its store still holds."""
    kept: dict[Region, tuple[Partial, ...]] = {}
    batches = _batches(sink.journal.claims(sink.layout.unit).items(), sink.layout)
    mapper(
        MapTasks(
            "recheck",
            partial(_recheck, sink),
            batches,
            [sink],
            sink.layout.scratch,
            lambda _, sound: kept.update(sound),
        )
    )
    return kept


def copy_over(sink: ZarrSink, mapper: Mapper) -> None:
    """Put every staged unit in place. Doing so twice changes nothing."""
    layout = sink.layout
    claims = sink.journal.claims(layout.unit)
    batches = _batches(((unit, claims[unit]) for unit in cells(whole(layout.shape), layout.unit)), layout)
    mapper(MapTasks("copy", partial(_copy, sink), batches, [sink], layout.scratch))


def _batches(claims: Iterable[tuple[Region, Set[Claim]]], layout: Layout) -> Iterator[Batch]:
    size = max(1, min(_BATCH_BYTES // (math.prod(layout.unit) * layout.itemsize), _MOST_UNITS))
    units = ((unit, frozenset(made)) for unit, made in claims)
    while batch := tuple(itertools.islice(units, size)):
        yield batch


def _recheck(sink: ZarrSink, batch: Batch, context: IOContext) -> dict[Region, tuple[Partial, ...]]:
    def holds(unit: Region, claim: Claim) -> bool:
        context.check_cancelled()
        data = sink.fetch(sink.key(unit, claim[0]), context)
        return data is not None and matches(data, claim[1])

    return {unit: found for unit, claims in batch if (found := covering(claims, partial(holds, unit)))}


def _copy(sink: ZarrSink, batch: Batch, context: IOContext) -> None:
    def intact(key: str, claims: Set[Claim]) -> memoryview | None:
        data = sink.fetch(key, context)
        if data is None or not any(matches(data, claimed) for partial, claimed in claims if not partial):
            return None
        return data.data

    for unit, claims in batch:
        context.check_cancelled()
        staged, key = sink.key(unit, None), sink.format.key(unit)
        if (data := intact(staged, claims)) is not None:
            sink.lease.move(key, staged, data)
        elif intact(key, claims) is None:
            sink.check()
            raise StorageError(
                f"out: the updated chunk {key} of {sink.lease.location} was damaged before it was "
                "in place, so the array is only partly updated. Restore it, or compute it anew"
            )
