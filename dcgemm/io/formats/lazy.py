"""A Dask array as a source. A job stores it once before it is read, since a product reads it many times."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dcgemm.core.arrays import DType, Piece
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region
from dcgemm.errors import InputValueError, OverBudgetError
from dcgemm.io.context import IOContext
from dcgemm.io.opening import check_origin, location_behind
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.scratch import describe_scratch, scratch_location
from dcgemm.io.zarr.source import ZarrSource

_ANY_BUDGET = 1 << 60


@dataclass(frozen=True, eq=False)
class DaskSource:
    array: Any  # a dask.array.Array
    stored: ZarrSource  # where it will be
    unguarded = False

    @classmethod
    def of(cls, name: str, array: Any, out: Location | None, options: Options) -> "DaskSource":
        if any(map(math.isnan, array.shape)):
            raise InputValueError(
                f"{name} is a Dask array of unknown shape. Call {name}.compute_chunk_sizes() first"
            )
        if (
            options.memory
            and (chunk := math.prod(array.chunksize) * array.dtype.itemsize) > options.memory / 2
        ):
            cause = f"{name} is a Dask array in chunks of {format_bytes(chunk)} (make it in smaller chunks)"
            raise OverBudgetError(options.memory, 2 * chunk, cause)
        # No larger than its own chunks, so that storing one needs few of them at once.
        largest = tuple(max(extent, 1) for extent in array.chunksize)
        chunks = choose_chunks(largest, array.dtype.itemsize, options.memory or _ANY_BUDGET, largest)
        source = cls(
            array, describe_scratch(name, scratch_location(out, options), array.shape, array.dtype, chunks)
        )
        for origin in source.origins:
            check_origin(name, origin)
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        return DaskSource, (None, self.stored)  # a worker needs no graph

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def layout(self) -> Layout:
        return self.stored.layout

    @property
    def origins(self) -> tuple[Location, ...]:
        """Where the Zarr arrays are that it was opened from, as far as its graph shows."""
        held: list[Any] = []
        for name, layer in self.array.dask.layers.items():
            held += layer.values() if name.startswith("original-") else ()
            held += (argument for argument, _ in getattr(layer, "indices", ()))  # inline_array=True
        return tuple(filter(None, (location_behind(getattr(item, "value", item)) for item in held)))

    def check(self) -> None:
        self.stored.check()

    def fingerprint(self) -> None:
        """Its graph may read anything, so nothing says whether it would give the same values again."""

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        return self.stored.read(region, context)
