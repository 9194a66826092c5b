"""A Dask array as a source. A job stores it once before it is read, since a product reads it many times."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region
from dcgemm.errors import InputTypeError, InputValueError, OverBudgetError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.sliceable import as_declared
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.opening import check_origin, location_behind
from dcgemm.io.zarr.scratch import StoreTarget, describe_scratch, scratch_location
from dcgemm.io.zarr.source import ZarrSource

_ANY_BUDGET = 1 << 60


@dataclass(frozen=True, eq=False)
class DaskSource:
    array: Any  # a dask.array.Array
    stored: ZarrSource  # where it will be
    origins: tuple[Location, ...] = ()  # of the Zarr arrays that it reads, as far as its graph shows
    unguarded = False

    @classmethod
    def of(
        cls, name: str, array: Any, wrapped: Iterable[Any], out: Location | None, options: Options
    ) -> "DaskSource":
        """`wrapped` are the objects in its graph."""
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
        for origin in (origins := tuple(filter(None, map(location_behind, wrapped)))):
            check_origin(name, origin)
        place = scratch_location(out, options)
        return cls(array, describe_scratch(name, place, array.shape, array.dtype, chunks), origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return DaskSource, (None, self.stored)  # a worker needs no graph

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def layout(self) -> Layout:
        return self.stored.layout

    def storing(self, chunks: Sequence[Sequence[int]], target: StoreTarget) -> Any:
        """Make a Dask array whose computation stores the chunks with these indices along each axis."""
        array, ones = self.array, (1,) * self.array.ndim
        meta = np.empty(ones, array.dtype)
        checked = array.map_blocks(partial(_as_declared, self.stored.name, array.dtype), meta=meta)
        regular = checked.rechunk(self.layout.unit)
        stored = regular.map_blocks(partial(_store, target), chunks=ones, meta=np.empty(ones, bool))
        for axis, indices in enumerate(chunks):
            if len(indices) < stored.numblocks[axis]:
                stored = stored.blocks[(*[slice(None)] * axis, list(indices))]
        return stored

    def check(self) -> None:
        self.stored.check()

    def fingerprint(self) -> None:
        """Its graph may read anything, so nothing says whether it would give the same values again."""

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        return self.stored.read(region, context)


def _as_declared(name: str, dtype: DType, block: Any, block_info: Any = None) -> Array:
    """Check a block against its array's shape and type, which Dask takes on trust."""
    shape = block_info[None]["chunk-shape"]
    if not isinstance(block, np.ndarray | np.generic | numbers.Number):
        raise InputTypeError(
            f"{name} is a Dask array of {type(block).__name__} blocks, not NumPy arrays. If they are sparse, "
            "pass a SciPy CSR matrix or a CSR group, or make them dense with map_blocks"
        )
    return as_declared(name, block, shape, dtype)


def _store(target: StoreTarget, block: Array, block_info: Any = None) -> Array:
    target.write(tuple(itertools.starmap(range, block_info[0]["array-location"])), block)
    return np.ones((1,) * block.ndim, bool)
