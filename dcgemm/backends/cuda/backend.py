"""The back end on a GPU. Each pad and combine borrows a CUDA stream, and all products share another."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.kernels import cublas, elements, halves, planes
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.model import CudaModel, choose_route
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.cuda.streams import borrowed_stream, pinned
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate, Array, DType, Piece
from dcgemm.core.region import Region, Shape, index, round_up
from dcgemm.errors import ComputeError

_queueing = threading.Lock()


@cache
def _product_stream() -> Any:
    return cupy.cuda.Stream()


class DeviceSpace:
    """Device memory from plain `cudaMalloc`.

    CuPy's pool would keep what is freed, stream by stream, outside any budget.
    """

    def reserve(self, nbytes: int) -> Any:
        try:
            return cupy.cuda.Memory(nbytes)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise ComputeError(
                f"the GPU refused {nbytes:,} bytes ({error}). If other programs share it, lower device_memory"
            ) from error

    def view(self, memory: Any, dtype: DType) -> DeviceArray:
        return cupy.ndarray((memory.size // dtype.itemsize,), dtype, cupy.cuda.MemoryPointer(memory, 0))

    def pinned(self, allocate: Allocate) -> Allocate:
        return lambda shape, dtype: pinned(allocate(shape, dtype))


def empty(shape: Shape, dtype: DType) -> DeviceArray:
    """Allocate a device array for work outside a job, which has no pool."""
    space = DeviceSpace()
    return space.view(space.reserve(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


@dataclass(frozen=True)
class DeviceBlock:
    """A packed block. It keeps its values beside their fp16 split, for products that fall back to cuBLAS."""

    values: DeviceArray  # (*batch, rows, K)
    split: halves.Halves | None

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes) + (self.split.nbytes if self.split else 0)

    def part(self, region: Region) -> "DeviceBlock":
        return DeviceBlock(self.values[index(region)], self.split and self.split.part(region))


@dataclass(frozen=True)
class DeviceSum:
    data: DeviceArray  # (*batch, rows, columns), in whole tiles
    fell_back: bool = False  # the split could not hold the last product's blocks

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)


def run_queued(
    queue: Callable[[], None],
    cancellation: Cancellation,
    counts: Counter[str] | None,
    fell_back: bool = False,
) -> None:
    """Queue a product behind the others, wait for it, and count its time."""
    if cancellation.is_set():
        return
    began, ended = cupy.cuda.Event(), cupy.cuda.Event(block=True)
    with _queueing, _product_stream():
        began.record()
        queue()
        ended.record()
    ended.synchronize()
    if counts is not None:
        counts.update(device=round(cupy.cuda.get_elapsed_time(began, ended) * 1e6), fallbacks=fell_back)


class OnDevice:
    """The base of the back ends whose sums are a `DeviceSum`."""

    space = DeviceSpace()

    def unpack(self, total: DeviceSum, region: Region, room: Array | None = None) -> Iterator[Piece]:
        with borrowed_stream() as copier:
            yield from copier.download(total.data[index(region)], room)


@dataclass(frozen=True)
class CudaBackend(OnDevice):
    dtype: DType
    gpu: Gpu
    route: Route

    @classmethod
    def for_shape(
        cls, dtype: DType, gpu: Gpu, shape: Shape, depth: int, fast: bool = False, method: str = "4m"
    ) -> "CudaBackend":
        return cls(dtype, gpu, choose_route(dtype, gpu, shape, depth, fast, method))

    @cached_property
    def model(self) -> CudaModel:
        return CudaModel.of(self.dtype, self.gpu, self.route)

    def prepare(self) -> None:
        with _queueing:
            cublas.handle()
            if self.route.on_tensor_cores:
                halves.kernels(self.route)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> DeviceBlock:
        with borrowed_stream() as copier, copier.stream:
            return self.pad(copier.upload(shape, self.dtype, pieces, conjugate, allocate), allocate)

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[DeviceBlock, DeviceBlock]:
        with borrowed_stream() as copier, copier.stream:
            values = copier.upload(shape, self.dtype, pieces, conjugate, allocate)
            block = self.pad(values, allocate)
            if self.dtype.kind != "c":
                return block, block
            return block, self.pad(elements.conjugated(values, allocate), allocate)

    def multiply(
        self,
        a: DeviceBlock,
        b: DeviceBlock,
        total: DeviceSum | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> DeviceSum:
        new, queue = self.product(a, b, total, allocate, diagonal)  # may wait for memory, so before the lock
        run_queued(queue, cancellation, counts, new.fell_back)
        return new

    # The stages of `pack` and `multiply`, which work on the current stream. Profiles time them apart.

    def pad(self, values: DeviceArray, allocate: Allocate) -> DeviceBlock:
        if not self.route.on_tensor_cores:
            return DeviceBlock(values, None)
        return DeviceBlock(values, halves.split(values, self.route, allocate))

    def product(
        self,
        a: DeviceBlock,
        b: DeviceBlock,
        total: DeviceSum | None,
        allocate: Allocate,
        diagonal: int | None = None,
    ) -> tuple[DeviceSum, Callable[[], None]]:
        """Allocate a new sum, and return it with the call that queues its arithmetic.

        Keep the call until that arithmetic has ended, since it holds the buffers.
        """
        shape, old, fell_back = result_shape(a.values, b.values), total and total.data, False
        new: DeviceArray = allocate((*shape[:-2], *map(round_up, shape[-2:], self.model.tile)), self.dtype)
        if a.split and b.split and self.model.suits_tensor_cores(shape, a.values.shape[-1]):
            fell_back = not halves.can_multiply(a.split, b.split)
            if not fell_back:
                halved = a.split, b.split, old, new, self.route, diagonal
                return DeviceSum(new), partial(halves.multiply, *halved)
        arguments = a.values, b.values, old, new, diagonal
        if not self.route.is_3m:
            return DeviceSum(new, fell_back), partial(cublas.multiply, *arguments)
        reals = planes.scratch_size(a.values.size, b.values.size, new.size)
        scratch = allocate((reals,), np.finfo(self.dtype).dtype)
        return DeviceSum(new, fell_back), partial(planes.multiply, *arguments, scratch)


def result_shape(a: DeviceArray, b: DeviceArray) -> Shape:
    (*a_batch, m, _), (*b_batch, n, _) = a.shape, b.shape
    return (*np.broadcast_shapes(a_batch, b_batch), m, n)
