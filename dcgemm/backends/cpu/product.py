"""The product kernel: the loops that block a product of packed operands for the caches."""

import functools

import numpy as np
from numba import types

from dcgemm.backends.cpu import micro_kernel
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.cpu.micro_kernel import multiply_tile
from dcgemm.backends.cpu.tile import Tile, planes_of
from dcgemm.core.arrays import Array, DType


@functools.cache
def product_kernel(tile: Tile, dtype: DType, planes: int) -> Kernel:
    """Compile `new = old + a·b`, for the tiles that meet the band lowest ≤ column − row ≤ highest."""
    rows, vectors, lanes, columns = tile.rows, tile.vectors, tile.lanes, tile.columns
    real_bytes, tile_bytes = dtype.itemsize // planes_of(dtype), columns * dtype.itemsize

    def product(
        a: Array,
        b: Array,
        old: Array,
        new: Array,
        has_old: bool,
        depth: int,
        lowest: int,
        highest: int,
        cache_bytes: int,
        cancelled: Array,
    ) -> None:
        batches, depth_panels, a_panels, panel_depth, _ = a.shape
        b_panels, stride = b.shape[2], new.strides[1]
        a_bytes, b_bytes = a.strides[2], b.strides[2]
        # A group of B's panels stays in L2 while all of A's stream past it.
        # 3M's third plane is not counted: narrower groups cost more, in passes over A, than they save.
        groups = -(-b_panels // max(1, cache_bytes // (panel_depth * tile_bytes)))
        group = -(-b_panels // groups)
        for batch in range(batches):
            old_at = np.intp(old.ctypes.data) + batch * old.strides[0] if has_old else 0
            new_at = np.intp(new.ctypes.data) + batch * new.strides[0]
            for first in range(0, b_panels, group):
                for p in range(depth_panels):
                    if cancelled[0]:
                        return
                    steps = min(panel_depth, depth - p * panel_depth)
                    a_at = np.intp(a.ctypes.data) + batch * a.strides[0] + p * a.strides[1]
                    b_at = np.intp(b.ctypes.data) + batch * b.strides[0] + p * b.strides[1]
                    sum_at = new_at if p else old_at
                    for i in range(a_panels):
                        a_panel = a_at + i * a_bytes
                        start = max(first, (i * rows + lowest) // columns)
                        stop = min(first + group, b_panels, (i * rows + rows - 1 + highest) // columns + 1)
                        share = a_bytes // max(1, stop - start)
                        for j in range(start, stop):
                            offset = i * rows * stride + j * tile_bytes
                            before = sum_at + offset if sum_at else 0
                            # Each tile of the row prefetches its share of A's next panel.
                            ahead = a_panel + a_bytes + (j - start) * share
                            operands = (
                                steps,
                                panel_depth,
                                a_panel,
                                b_at + j * b_bytes,
                                before,
                                new_at + offset,
                                stride,
                                ahead,
                            )
                            multiply_tile(rows, vectors, lanes, planes, real_bytes, operands)

    packed = strided(np.finfo(dtype).dtype, 5)
    sums = strided(dtype, 3), strided(dtype, 3, writable=True)
    scalars = types.boolean, *[types.intp] * 4
    variant = rows, vectors, lanes, planes, real_bytes, stamp(micro_kernel)
    return compile_variant(product, variant, packed, packed, *sums, *scalars, strided(np.uint8, 1))
