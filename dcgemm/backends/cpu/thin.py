"""The back end of a thin product on the CPU. It packs the small factor, and streams the large one."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cpu.backend import CpuBackend, PaddedSum, Panels
from dcgemm.backends.cpu.pack import pack_kernel
from dcgemm.backends.cpu.target import Target
from dcgemm.backends.cpu.thin_product import STAGING_BYTES, thin_kernel
from dcgemm.backends.cpu.tile import standard_tile
from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.arrays import BYTE, Allocate, Array, DType, Piece
from dcgemm.core.region import Shape, ceil_div, index, round_up


@dataclass(frozen=True, kw_only=True)
class ThinModel(KernelModel):
    factor_itemsize: int

    @property
    def packed_itemsize(self) -> int:
        return self.factor_itemsize

    def working_bytes(self, shape: Shape, depth: int) -> int:
        return STAGING_BYTES


@dataclass(frozen=True)
class CpuThin(CpuBackend):
    """The large factor is broadcast, so it is B if the tile is transposed."""

    conjugate: bool = False  # the large factor

    @classmethod
    def for_vectors(cls, dtype: DType, target: Target, side: Side, count: int, conjugate: bool) -> "CpuThin":
        tile = standard_tile(target, dtype)
        vectors = ceil_div(count, tile.lanes)
        evenly = ceil_div(vectors, ceil_div(vectors, tile.vectors))
        return cls(dtype, target, replace(tile, vectors=evenly, transposed=side is Side.B), "4m", conjugate)

    @functools.cached_property
    def model(self) -> KernelModel:
        usual = CpuBackend(self.dtype, self.target, self.tile).model
        model = ThinModel(**vars(usual), factor_itemsize=usual.itemsize)
        name, large = f"{usual.name}, streamed", Side(self.tile.transposed)
        return replace(model, name=name, itemsize=self._sum_type.itemsize, streamed=large)

    def prepare(self) -> None:
        thin_kernel(self.tile, self.dtype)
        pack_kernel(self.tile.columns, self.dtype, self.planes)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Panels:
        return super().pack(side, shape, pieces, conjugate != self.conjugate, allocate)

    def stream(
        self,
        shape: Shape,
        pieces: Iterable[Piece],
        other: Panels,
        total: PaddedSum | None,
        allocate: Allocate,
    ) -> PaddedSum:
        batch, kernel = shape[:-2], thin_kernel(self.tile, self.dtype)
        sums = allocate((*shape[:-1], round_up(other.rows, other.width)), self._sum_type)
        sums[...] = 0 if total is None else total.data
        self._conjugate(sums)
        panels = np.broadcast_to(other.data, batch + other.data.shape[-4:])
        staging = allocate((STAGING_BYTES,), BYTE)
        for region, values in self._converted(pieces):
            arrays = values, panels[index(region[:-2])], sums[index(region[:-1])]
            for stack in stacks(values.shape[:-2]):
                kernel(*(x[stack] for x in arrays), region[-1].start, self.target.cache_bytes, staging)
        self._conjugate(sums)
        return PaddedSum(sums)

    def _conjugate(self, sums: Array) -> None:
        """conj(X)·Y = conj(X·conj(Y)), so one kernel serves both."""
        if self.conjugate:
            np.conjugate(sums, out=sums)

    @property
    def _sum_type(self) -> DType:
        return np.result_type(self.dtype, float)
