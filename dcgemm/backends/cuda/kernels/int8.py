"""Products of int8 on the tensor cores, laid out as int8.cuh describes. Calls queue on the current stream."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.backends import residues
from dcgemm.backends.batches import stacks
from dcgemm.backends.cuda.kernels import compiler, elements
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.residues import Residues
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Region, Shape, ceil_div

TILE = 128  # rows of a slab, and its steps of K
_SLAB_BYTES = TILE * TILE
_RING = 4
_SHARED_BYTES = _RING * 3 * _SLAB_BYTES + 1024  # with room to align the ring
_PRODUCT_THREADS = 2 * 128 + 32
_PAD_ROWS, _PAD_THREADS = 8, 256


@dataclass(frozen=True)
class Slabs:
    data: DeviceArray  # (*batch, tile, byte)
    depth: int
    conjugate: bool


def slabs_shape(batch: Shape, rows: int, depth: int, planes: int = 1) -> Shape:
    return *batch, ceil_div(rows, TILE), planes * ceil_div(depth, TILE) * _SLAB_BYTES


def thread_blocks(rows: int, columns: int) -> int:
    """Count those of one real matrix. They come in pairs."""
    return 2 * ceil_div(rows, 2 * TILE) * ceil_div(columns, 2 * TILE)


def residue_bytes(shape: Shape, system: Residues) -> int:
    """Count the bytes in which a product leaves the residues of a (*batch, M, N) result."""
    return math.prod(shape[:-2]) * thread_blocks(*shape[-2:]) * system.planes * 2 * _SLAB_BYTES


def constants(dtype: DType, task: str) -> dict[str, int | str]:
    """Give the compile-time constants of this module's kernels. int8_product.cu describes the tasks."""
    common: dict[str, int | str] = {"TILE": TILE, "RING": _RING, "TASK": task, **compiler.number(dtype)}
    if task == "SAMPLES":
        return common
    system = Residues(dtype)
    tables = {"MODULI": system.moduli, "DIGIT_RESIDUES": system.digit_residues, "WEIGHTS": system.weights}
    return common | {
        **{
            name: str(np.asarray(x).tolist()).replace("[", "{").replace("]", "}")
            for name, x in tables.items()
        },
        **{name: repr(getattr(residues, name)) for name in ("DIGIT_BITS", "LEAST_SQUARE", "GREATEST_SQUARE")},
        "COUNT": len(system.moduli),
        "DIGITS": system.digits,
        "NORM": repr(system.norm),
    }


@functools.cache
def product_kernel(dtype: DType, task: str) -> Any:
    kernel = compiler.load("int8_product.cu", **constants(dtype, task)).get_function("product")
    return compiler.with_shared_memory(kernel, _SHARED_BYTES)


@functools.cache
def residue_kernels(dtype: DType) -> dict[str, Any]:
    module = compiler.load("residues.cu", **constants(dtype, "RESIDUES"))
    return {name: module.get_function(name) for name in ("measure", "reduce", "rebuild")}


@functools.cache
def _turn_kernel(sample: DType, dtype: DType, rank: int) -> Any:
    known = constants(dtype, "SAMPLES") | elements.sample_constants(sample)
    return compiler.load("turn.cu", RANK=rank, **known).get_function("turn")


def turn(samples: Array, order: list[int], region: Region, slabs: DeviceArray, dtype: DType) -> None:
    """Put a region's samples into slabs. They are dense in pinned memory, with its axes in this order."""
    *batch, tiles, tile_bytes = slabs.shape
    rows = tiles * TILE // (2 if dtype.kind == "c" else 1)
    steps = [*(math.prod(batch[axis + 1 :]) * rows << 32 for axis in range(len(batch))), 1 << 32, 1]
    corner = sum(span.start * step for span, step in zip(region, steps, strict=True))
    box = elements.struct(*samples.shape, *(steps[axis] for axis in order))
    arguments = samples.ctypes.data, samples.size, box, corner, slabs.data.ptr, tile_bytes
    elements.launch(
        _turn_kernel(samples.dtype, dtype, samples.ndim), ceil_div(samples.nbytes, 16), *arguments
    )


def reduce(values: DeviceArray, slabs: DeviceArray, scales: DeviceArray) -> None:
    """Fill in the slabs and scales of a dense block, either of whose last two axes may be the fastest."""
    (rows, depth), kernels, groups = (
        values.shape[-2:],
        residue_kernels(values.dtype),
        scales.size // _PAD_ROWS,
    )
    block = elements.struct(values.data.ptr, rows, depth, *elements.steps(values)[-2:])
    kernels["measure"]((groups,), (_PAD_THREADS,), (block, scales.data.ptr))
    arguments = block, scales.data.ptr, Residues(values.dtype).magnitude_scale(depth), slabs.data.ptr
    kernels["reduce"]((groups * ceil_div(depth, TILE),), (_PAD_THREADS,), arguments)


@dataclass(frozen=True)
class Product:
    """result = total + A·Bᵀ. Both sums are dense, and padded to whole tiles."""

    a: Slabs
    b: Slabs
    total: DeviceArray | None
    result: DeviceArray
    diagonal: int | None

    def of_samples(self) -> None:
        for stack, blocks in self._stacks():
            self._launch("SAMPLES", stack, blocks)

    def of_residues(self, scales: tuple[DeviceArray, DeviceArray], least: int, room: DeviceArray) -> None:
        """If a product of magnitudes is under `least`, it sets room's last word instead of the result."""
        failed = room[-4:].data
        failed.memset_async(0, 4)
        for stack, blocks in self._stacks() if least else ():
            self._launch("MAGNITUDES", stack, blocks, least, failed.ptr)
        for stack, blocks in self._stacks():
            self._launch("RESIDUES", stack, blocks, 0, failed.ptr, room.data.ptr)
            each = (cupy.broadcast_to(x, self.result.shape[:-2] + x.shape[-1:])[stack] for x in scales)
            structs = (elements.struct(x.data.ptr, elements.steps(x)[0]) for x in each)
            arguments = room.data.ptr, self._result(stack), *structs, failed.ptr
            elements.launch(
                residue_kernels(self.result.dtype)["rebuild"], blocks * _SLAB_BYTES // 2, *arguments
            )

    def _stacks(self) -> Iterator[tuple[Any, int]]:
        each = thread_blocks(*(x.data.shape[-2] * TILE for x in (self.a, self.b)))
        return ((stack, each * len(self.result[stack])) for stack in stacks(self.result.shape[:-2]))

    def _launch(
        self, task: str, stack: Any, blocks: int, least: int = 0, failed: int = 0, room: int = 0
    ) -> None:
        def factor(x: Slabs) -> Array:
            data = cupy.broadcast_to(x.data, self.result.shape[:-2] + x.data.shape[-2:])[stack]
            return elements.struct(data.data.ptr, data.strides[0], data.shape[-1], x.conjugate)

        sizes = np.int32(ceil_div(self.a.depth, TILE)), np.int32(least)
        arguments = factor(self.a), factor(self.b), self._result(stack), *sizes, failed, room
        product_kernel(self.result.dtype, task)((blocks,), (_PRODUCT_THREADS,), arguments, _SHARED_BYTES)

    def _result(self, stack: Any) -> Array:
        old, new = 0 if self.total is None else self.total[stack].data.ptr, self.result[stack]
        highest = new.shape[-1] if self.diagonal is None else self.diagonal
        tiles = self.a.data.shape[-2], self.b.data.shape[-2]
        return elements.struct(old, new.data.ptr, elements.steps(new)[0], *tiles, highest)
