"""What each route costs on a GPU, and so which to take. It needs no GPU: the rates are an H100's, scaled."""

import math
from dataclasses import dataclass

import numpy as np

from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.kernels import halves, planes
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.cuda.streams import STAGING_BYTES
from dcgemm.backends.model import DeviceModel, Side
from dcgemm.core.arrays import DType, flops_per_term
from dcgemm.core.region import Shape, ceil_div

# For each multiprocessor.
_CUBLAS_RATE = 400e9
MEMORY_RATE = 20e9
_STAGE_SECONDS = {Route.SPLIT: 2.35e-6, Route.FAST: 1.7e-6, Route.SPLIT_3M: 1.45e-6}
_TILE_SECONDS = 6e-6  # to fill the ring, and to store the sums

LAUNCH_SECONDS, _SPLIT_SECONDS = 40e-6, 80e-6
STAGING_RATE, LINK_RATE = 5e9, 45e9

# The error bound of a shorter K is too tight for the split.
_LEAST_DEPTH = 64
# Tiles of the result per multiprocessor. With fewer, cuBLAS splits K, and is as fast and more accurate.
_LEAST_WAVES = 1.5
_LONGEST_INTEGER_CHAIN = 256  # constant samples drifted by 3e-5 in 1,024 steps


@dataclass(frozen=True, kw_only=True)
class CudaModel(DeviceModel):
    dtype: DType
    gpu: Gpu
    route: Route  # which blocks are padded for; any block can still go to cuBLAS

    @classmethod
    def of(cls, dtype: DType, gpu: Gpu, route: Route) -> "CudaModel":
        tile, rate = 1, _cublas_rate(dtype, gpu)
        if route.on_tensor_cores:
            tile, depth = halves.TILE, 1024
            rate = (
                gpu.processors * 8 * tile**2 * depth / (halves.stages(depth, route) * _STAGE_SECONDS[route])
            )
        return cls(
            f"{route.value} on {gpu.name}",
            (tile, tile),
            dtype.itemsize,
            flop_rate=rate,
            pack_rate=STAGING_RATE,
            scratch=STAGING_BYTES,
            longest=2**31 - 1,  # cuBLAS takes its sizes as 32-bit integers
            link_rate=LINK_RATE,
            dtype=dtype,
            gpu=gpu,
            route=route,
        )

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        beside = halves.split_bytes(shape, self.route) if self.route.on_tensor_cores else 0
        return math.prod(shape) * self.itemsize + beside

    def working_bytes(self, shape: Shape, depth: int) -> int:
        *batch, m, n = shape
        sizes = (
            math.prod(batch) * m * depth,
            math.prod(batch) * n * depth,
            self.sum_bytes(shape) // self.itemsize,
        )
        return planes.scratch_size(*sizes) * self.itemsize // 2 if self.route.is_3m else 0

    def pad_seconds(self, elements: float, pads: float) -> float:
        if not self.route.on_tensor_cores:
            return 0
        return pads * _SPLIT_SECONDS + self._streaming(3 * elements)  # measure, then split

    def product_seconds(self, shape: Shape, depth: int) -> float:
        if self.suits_tensor_cores(shape, depth):
            return self._on_tensor_cores(shape, depth)
        return self._in_cublas(shape, depth)

    def suits_tensor_cores(self, shape: Shape, depth: int) -> bool:
        return self.route.on_tensor_cores and self._on_tensor_cores(shape, depth) < self._in_cublas(
            shape, depth
        )

    def tiles(self, shape: Shape) -> int:
        return self.sum_bytes(shape) // self.sum_bytes((1, 1))

    def _on_tensor_cores(self, shape: Shape, depth: int) -> float:
        tile = _TILE_SECONDS + halves.stages(depth, self.route) * _STAGE_SECONDS[self.route]
        return LAUNCH_SECONDS + ceil_div(self.tiles(shape), self.gpu.processors) * tile

    def _in_cublas(self, shape: Shape, depth: int) -> float:
        *batch, m, n = shape
        arithmetic = flops_per_term(self.dtype) * m * n * depth / _cublas_rate(self.dtype, self.gpu)
        moved = (m + n) * depth + m * n
        if self.route.is_3m:  # which also writes and reads its planes
            return 3 * LAUNCH_SECONDS + math.prod(batch) * (0.75 * arithmetic + self._streaming(2.5 * moved))
        return LAUNCH_SECONDS + math.prod(batch) * max(arithmetic, self._streaming(moved))

    def _streaming(self, elements: float) -> float:
        return elements * self.itemsize / (MEMORY_RATE * self.gpu.processors)


def _cublas_rate(dtype: DType, gpu: Gpu) -> float:
    """Estimate cuBLAS's flop rate.

    Where float64 has half the lanes of float32, its tensor cores make up the rest.
    """
    slow = np.finfo(dtype).bits == 64 and gpu.double_slowdown > 2
    return gpu.processors * _CUBLAS_RATE / (gpu.double_slowdown if slow else 1)


def arithmetic_type(dtype: DType, depth: int, integers: bool) -> DType:
    """Choose the type to multiply in, which is double for long sums of integers.

    cuBLAS may add all of K in one chain, in which the roundings of integers can all go one way.
    """
    return np.promote_types(dtype, np.float64) if integers and depth > _LONGEST_INTEGER_CHAIN else dtype


def choose_route(dtype: DType, gpu: Gpu, shape: Shape, depth: int, fast: bool, method: str = "4m") -> Route:
    """Choose the quickest route for a whole product with a (*batch, M, N) result, pads included."""
    plain, split = Route.CUBLAS, Route.FAST if fast else Route.SPLIT
    if method == "3m" and dtype.kind == "c":
        plain, split = Route.CUBLAS_3M, Route.SPLIT_3M
    if dtype != np.complex64 or not gpu.has_kernels or depth < _LEAST_DEPTH:
        return plain
    if CudaModel.of(dtype, gpu, split).tiles(shape) < _LEAST_WAVES * gpu.processors:
        return plain
    *batch, m, n = shape

    def seconds(route: Route) -> float:
        model = CudaModel.of(dtype, gpu, route)
        return model.pad_seconds(math.prod(batch) * (m + n) * depth, 2) + model.product_seconds(shape, depth)

    return min(plain, split, key=seconds)
