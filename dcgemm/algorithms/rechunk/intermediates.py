"""Arrays that an operation passes through on its way to a stored output.

They lie beside the output's journal, so its lease fences them, a later run resumes them, and none is left.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dcgemm.core.arrays import DType
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape
from dcgemm.io.checkpoint.journal import Journal
from dcgemm.io.checkpoint.replay import sound_claims
from dcgemm.io.sink import Partial, Sink
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.tasks import Mapper
from dcgemm.io.zarr.scratch import describe_scratch
from dcgemm.io.zarr.sink import ZarrSink
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.io.zarr.units import UnitFormat


def intermediate_layouts(out: Location, shape: Shape, dtype: DType, chunks: Shape) -> tuple[Layout, Layout]:
    """Say how such an array is written, and how it is read."""
    source = describe_scratch("an intermediate array", out, shape, dtype, chunks)
    return UnitFormat(source.array, out, dtype).layout, source.layout


class _IntermediateSink(ZarrSink):
    def key(self, unit: Region, partial: Partial) -> str:
        return f"{self.journal.staged}/{self.format.key(unit)}"


class Intermediates:
    """One for each grid of chunks, with the output's shape and type. An output in memory can have none."""

    def __init__(self, out: Sink, grids: Sequence[Shape]) -> None:
        self._out, self._names = out, ["-".join(map(str, chunks)) for chunks in grids]
        self.sinks: list[ZarrSink] = []
        self.sources: list[ZarrSource] = []
        for name, chunks in zip(self._names, grids, strict=True):
            assert isinstance(out, ZarrSink)
            place, dtype = out.lease.location, out.format.dtype
            journal = Journal(place, f"{out.journal.run}/stages/{name}")
            source = describe_scratch(
                "an intermediate array", place.child(journal.staged), out.layout.shape, dtype, chunks
            )
            self.sources.append(replace(source, lease=out.lease))
            units = UnitFormat(source.array, source.location, dtype)
            self.sinks.append(_IntermediateSink(units, out.lease, journal, staging=False))
        self.keep_from(0)

    def kept(self, number: int, mapper: Mapper) -> Iterable[Region]:
        """The chunks that earlier runs have stored, and are still sound."""
        return sound_claims(self.sinks[number], mapper)

    def keep_from(self, number: int) -> None:
        """Remove the arrays before this one, and those of other plans."""
        if isinstance(out := self._out, ZarrSink):
            folder = out.lease.location.child(f"{out.journal.folder}/stages")
            with storage_errors(f"out: tidying {out.lease.location}"):
                for name in set(folder.list_names()) - set(self._names[number:]):
                    out.lease.delete_all(f"{out.journal.folder}/stages/{name}")
