"""Exact products of 4- and 8-bit samples on a GPU. Real and imaginary parts are rows of their own."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.backends.cuda.backend import DeviceSum, OnDevice, run_queued
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.int8.model import ExactModel, real_rate
from dcgemm.backends.cuda.kernels import int8
from dcgemm.backends.cuda.library import DeviceArray
from dcgemm.backends.cuda.model import LINK_RATE, STAGING_RATE
from dcgemm.backends.cuda.streams import STAGING_BYTES, borrowed_stream
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import BYTE, Allocate, DType, Piece
from dcgemm.core.region import Region, Shape, ceil_div, index


@dataclass(frozen=True)
class SampleBlock(int8.Slabs):
    tile: int  # rows of samples in a slab

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def part(self, region: Region) -> "SampleBlock":
        *batch, rows = region
        tiles = range(rows.start // self.tile, ceil_div(rows.stop, self.tile))
        return replace(self, data=self.data[index((*batch, tiles))])


@dataclass(frozen=True)
class CudaExact(OnDevice):
    dtype: DType  # of its sums
    gpu: Gpu

    @functools.cached_property
    def model(self) -> ExactModel:
        parts = 2 if self.dtype.kind == "c" else 1
        return ExactModel(
            f"int8 on {self.gpu.name}",
            (int8.TILE // parts,) * 2,
            self.dtype.itemsize,
            flop_rate=2 * real_rate(self.gpu),
            pack_rate=STAGING_RATE,
            scratch=STAGING_BYTES,
            longest=2**31 - 1,
            link_rate=LINK_RATE,
            gpu=self.gpu,
            parts=parts,
        )

    def prepare(self) -> None:
        int8.product_kernel(self.dtype, "SAMPLES")

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> SampleBlock:
        slabs: DeviceArray = allocate(self.model.slabs_shape(shape), BYTE)
        with borrowed_stream() as copier, copier.stream:
            if shape[-1] % int8.TILE:
                slabs.data.memset_async(0, slabs.nbytes)
            for piece in pieces:
                for region, samples, order in copier.pinned_parts(*piece):
                    int8.turn(samples, order, region, slabs, self.dtype)
        return SampleBlock(slabs, shape[-1], conjugate, self.model.tile[side])

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[SampleBlock, SampleBlock]:
        a = self.pack(Side.A, shape, pieces, conjugate, allocate)
        return a, replace(a, conjugate=not conjugate)

    def multiply(
        self,
        a: SampleBlock,
        b: SampleBlock,
        total: DeviceSum | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> DeviceSum:
        batch = np.broadcast_shapes(a.data.shape[:-2], b.data.shape[:-2])
        new = allocate((*batch, *(x.data.shape[-2] * x.tile for x in (a, b))), self.dtype)
        run_queued(int8.Product(a, b, total and total.data, new, diagonal).of_samples, cancellation, counts)
        return DeviceSum(new)
