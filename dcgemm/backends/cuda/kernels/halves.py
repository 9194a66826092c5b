"""The tensor-core route: complex64 blocks as fp16 heads and tails. Calls queue work on the current stream."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cuda.kernels import compiler
from dcgemm.backends.cuda.kernels.elements import steps
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.routes import Route
from dcgemm.core.arrays import Allocate, Array
from dcgemm.core.region import Region, Shape, ceil_div, index

TILE = 128
_SLAB_BYTES = 128 * TILE
_STAGE_BYTES = 2 * _SLAB_BYTES
_RING = 3  # stages of A and B in shared memory
_SHARED_BYTES = 2 * _RING * _STAGE_BYTES + 1024  # with room to align the ring
_PRODUCT_THREADS = 3 * 128
_SPLIT_ROWS, _SPLIT_DEPTH = 32, 128
_SPLIT_THREADS = 8 * _SPLIT_ROWS
_ROW_BYTES = 8
_FLAWS = np.dtype([("lossy", np.uint32), ("uneven", np.uint32)])


@dataclass(frozen=True)
class Halves:
    """A (*batch, rows, K) block split into fp16 heads and tails, as layout.cuh describes it."""

    slabs: DeviceArray  # (*batch, tile, byte)
    rows: DeviceArray  # likewise
    flaws: Array  # (*batch, tile), on the host

    @property
    def nbytes(self) -> int:
        return int(self.slabs.nbytes + self.rows.nbytes + self.flaws.nbytes)

    def part(self, region: Region) -> "Halves":
        *batch, rows = region
        tiles = index((*batch, range(rows.start // TILE, ceil_div(rows.stop, TILE))))
        return Halves(self.slabs[tiles], self.rows[tiles], self.flaws[tiles])


def can_multiply(a: Halves, b: Halves) -> bool:
    """Say whether the split keeps the error of every element to a few roundings of its Σ|a||b|.

    It does if no row is lossy. It also does if none is uneven, since half of the terms of every sum are then
    so large that what is lost cannot show.
    """
    return any(not a.flaws[flaw].any() and not b.flaws[flaw].any() for flaw in ("lossy", "uneven"))


def stages(depth: int, route: Route) -> int:
    return 3 * ceil_div(depth, 64) if route.is_3m else ceil_div(depth, 64 if route is Route.FAST else 32)


def _tile_bytes(depth: int, route: Route) -> tuple[int, int, int]:
    """Count the bytes of one tile's slabs, rows and flaws."""
    return stages(depth, route) * _STAGE_BYTES, TILE * _ROW_BYTES, _FLAWS.itemsize


def split_bytes(shape: Shape, route: Route) -> int:
    *batch, rows, depth = shape
    return math.prod(batch) * ceil_div(rows, TILE) * sum(_tile_bytes(depth, route))


def constants(route: Route) -> dict[str, int]:
    """Give the compile-time constants of split.cu and product.cu."""
    return {
        "TILE": TILE,
        "STAGE_BYTES": _STAGE_BYTES,
        "RING": _RING,
        "SPLIT_ROWS": _SPLIT_ROWS,
        "SPLIT_DEPTH": _SPLIT_DEPTH,
        "FAST": route is Route.FAST,
        "THREE": route.is_3m,
    }


@functools.cache
def kernels(route: Route) -> dict[str, Any]:
    pads, products = (compiler.load(file, **constants(route)) for file in ("split.cu", "product.cu"))
    product = compiler.with_shared_memory(products.get_function("product"), _SHARED_BYTES)
    return {"measure": pads.get_function("measure"), "split": pads.get_function("split"), "product": product}


def split(values: DeviceArray, route: Route, allocate: Allocate) -> Halves:
    """Split a dense block, either of whose last two axes may be the fastest, and wait for the stream."""
    *batch, height, depth = values.shape
    tiles = (*batch, ceil_div(height, TILE))
    memory: DeviceArray = allocate((split_bytes(values.shape, route),), np.dtype(np.uint8))
    first, second, _ = (math.prod(tiles) * nbytes for nbytes in _tile_bytes(depth, route))
    slabs, rows, flaws = (
        part.reshape(*tiles, -1)
        for part in (memory[:first], memory[first:][:second], memory[first + second :])
    )
    rows.data.memset_async(0, rows.nbytes + flaws.nbytes)

    launch = (math.prod(tiles) * TILE // _SPLIT_ROWS * ceil_div(depth, _SPLIT_DEPTH),), (_SPLIT_THREADS,)
    block = values.data.ptr, height, depth, *steps(values)[-2:], rows.data.ptr
    kernels(route)["measure"](*launch, block)
    kernels(route)["split"](*launch, (*block, flaws.data.ptr, slabs.data.ptr, slabs.shape[-1] // _SLAB_BYTES))
    return Halves(slabs, rows, flaws.get().view(_FLAWS)[..., 0])


def multiply(
    a: Halves, b: Halves, total: DeviceArray | None, result: DeviceArray, route: Route, diagonal: int | None
) -> None:
    """Queue result = total + A·Bᵀ. Both sums are dense, and padded to whole tiles."""
    batch, (m, n) = result.shape[:-2], result.shape[-2:]
    highest = n if diagonal is None else diagonal
    sizes = tuple(map(np.int32, (m // TILE, n // TILE, a.slabs.shape[-1] // _STAGE_BYTES, highest)))
    factors = [cupy.broadcast_to(x, batch + x.shape[-2:]) for x in (a.slabs, a.rows, b.slabs, b.rows)]
    for stack in stacks(batch):
        old, new = 0 if total is None else total[stack].data.ptr, result[stack]
        inputs = (word for factor in factors for word in _address_and_stride(factor[stack]))
        arguments = *inputs, old, *_address_and_stride(new), *sizes
        kernels(route)["product"]((new.size // TILE**2,), (_PRODUCT_THREADS,), arguments, _SHARED_BYTES)


def _address_and_stride(stack: DeviceArray) -> tuple[int, int]:
    return stack.data.ptr, stack.strides[0]
