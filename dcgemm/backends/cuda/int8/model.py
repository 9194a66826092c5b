"""What the int8 back ends cost on a GPU. It needs no GPU: the rates are an H100's, scaled."""

import math
from dataclasses import dataclass

from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.kernels import int8
from dcgemm.backends.cuda.model import LAUNCH_SECONDS, MEMORY_RATE, CudaModel
from dcgemm.backends.model import DeviceModel, Side
from dcgemm.backends.residues import Residues
from dcgemm.core.region import Shape, ceil_div, round_up

_STAGE_SECONDS, _ROUND_SECONDS = 0.8e-6, 2e-6  # of a thread block
_TURN_RATE = 40e9  # samples per second


def real_rate(gpu: Gpu) -> float:
    """Estimate the real multiply-adds per second."""
    return gpu.processors * 2 * int8.TILE**3 / _STAGE_SECONDS


def _plane_seconds(gpu: Gpu, shape: Shape, depth: int) -> float:
    """Estimate the time of one real product."""
    waves = ceil_div(math.prod(shape[:-2]) * int8.thread_blocks(*shape[-2:]), gpu.processors)
    return waves * (_ROUND_SECONDS + ceil_div(depth, int8.TILE) * _STAGE_SECONDS)


@dataclass(frozen=True, kw_only=True)
class ExactModel(DeviceModel):
    gpu: Gpu
    parts: int

    @property
    def packed_itemsize(self) -> int:
        return self.parts

    @property
    def sent_itemsize(self) -> int:
        return self.parts

    def slabs_shape(self, shape: Shape) -> Shape:
        return int8.slabs_shape(shape[:-2], self.parts * shape[-2], shape[-1])

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        return math.prod(self.slabs_shape(shape))

    def twin_bytes(self, shape: Shape) -> int:
        return 0

    def pad_seconds(self, elements: float, pads: float) -> float:
        return pads * LAUNCH_SECONDS + elements / _TURN_RATE

    def product_seconds(self, shape: Shape, depth: int) -> float:
        real = *shape[:-2], self.parts * shape[-2], self.parts * shape[-1]
        return LAUNCH_SECONDS + _plane_seconds(self.gpu, real, depth)


@dataclass(frozen=True, kw_only=True)
class ResidueModel(DeviceModel):
    system: Residues
    fallback: CudaModel

    @property
    def packed_itemsize(self) -> int:
        return self.itemsize + self.system.planes + 1

    def slabs_shape(self, shape: Shape) -> Shape:
        return int8.slabs_shape(shape[:-2], shape[-2], shape[-1], self.system.planes + 1)

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        scales = math.prod(shape[:-2]) * round_up(shape[-2], int8.TILE) * 8
        return self.twin_bytes(shape) + math.prod(self.slabs_shape(shape)) + scales

    def twin_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.itemsize

    def working_bytes(self, shape: Shape, depth: int) -> int:
        """Count the residues of the result, or else what a product that falls back adds to its factors."""
        factors = [(*shape[:-2], rows, depth) for rows in shape[-2:]]
        splits = sum(self.fallback.packed_bytes(Side.A, x) - self.twin_bytes(x) for x in factors)
        return max(int8.residue_bytes(shape, self.system) + 4, splits)

    def pad_seconds(self, elements: float, pads: float) -> float:
        return pads * 2 * LAUNCH_SECONDS + self._streaming(elements * (self.itemsize + self.packed_itemsize))

    def product_seconds(self, shape: Shape, depth: int) -> float:
        planes = self.system.planes
        rebuilding = self._streaming(math.prod(shape) * (planes + self.itemsize))
        return (
            3 * LAUNCH_SECONDS + (planes + 1) * _plane_seconds(self.fallback.gpu, shape, depth) + rebuilding
        )

    def _streaming(self, nbytes: float) -> float:
        return nbytes / (MEMORY_RATE * self.fallback.gpu.processors)
