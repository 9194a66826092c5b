"""Floating-point products from residues on a GPU. `backends/residues.py` has the arithmetic."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.backends.cuda.backend import CudaBackend, DeviceSum, OnDevice, result_shape, run_queued
from dcgemm.backends.cuda.int8.model import ResidueModel, real_rate
from dcgemm.backends.cuda.kernels import elements, int8
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.model import LINK_RATE, STAGING_RATE
from dcgemm.backends.cuda.streams import STAGING_BYTES, borrowed_stream
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.backends.residues import LONGEST, Residues
from dcgemm.core.arrays import BYTE, Allocate, Array, DType, Piece, flops_per_term
from dcgemm.core.region import Region, Shape, ceil_div, index, round_up


@dataclass(frozen=True)
class ResidueBlock:
    """A packed block. It keeps its values beside their residues, for products that fall back."""

    values: DeviceArray  # (*batch, rows, K)
    slabs: int8.Slabs
    scales: DeviceArray  # (*batch, row, in whole tiles): what 1 stands for
    unfit: Array  # likewise, on the host: whether the row has no residues

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.slabs.data.nbytes + self.scales.nbytes)

    def part(self, region: Region) -> "ResidueBlock":
        *batch, rows = region
        tiles = range(rows.start // int8.TILE, ceil_div(rows.stop, int8.TILE))
        slabs = replace(self.slabs, data=self.slabs.data[index((*batch, tiles))])
        padded = index((*batch, range(rows.start, tiles.stop * int8.TILE)))
        return ResidueBlock(self.values[index(region)], slabs, self.scales[padded], self.unfit[padded])


@dataclass(frozen=True)
class CudaResidues(OnDevice):
    fallback: CudaBackend
    depth: int  # of the whole product, on which its error bound depends
    guarded: bool = True

    @property
    def dtype(self) -> DType:
        return self.fallback.dtype

    @functools.cached_property
    def model(self) -> ResidueModel:
        system, gpu = Residues(self.dtype), self.fallback.gpu
        return ResidueModel(
            f"residues on {gpu.name}",
            (int8.TILE, int8.TILE),
            self.dtype.itemsize,
            flop_rate=flops_per_term(self.dtype) * real_rate(gpu) / (system.planes + self.guarded),
            pack_rate=STAGING_RATE,
            scratch=STAGING_BYTES,
            longest=LONGEST,
            link_rate=LINK_RATE,
            system=system,
            fallback=self.fallback.model,
        )

    def prepare(self) -> None:
        int8.residue_kernels(self.dtype)
        for task in ("MAGNITUDES", "RESIDUES"):
            int8.product_kernel(self.dtype, task)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> ResidueBlock:
        with borrowed_stream() as copier, copier.stream:
            return self.pad(copier.upload(shape, self.dtype, pieces, conjugate, allocate), allocate)

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[ResidueBlock, ResidueBlock]:
        a = self.pack(Side.A, shape, pieces, conjugate, allocate)
        if self.dtype.kind != "c":
            return a, a
        with borrowed_stream() as copier, copier.stream:
            values = elements.conjugated(a.values, allocate)
        return a, replace(a, values=values, slabs=replace(a.slabs, conjugate=True))

    def pad(self, values: DeviceArray, allocate: Allocate) -> ResidueBlock:
        """Reduce a dense block on the current stream, and wait for that."""
        slabs: DeviceArray = allocate(self.model.slabs_shape(values.shape), BYTE)
        scales: DeviceArray = allocate((*slabs.shape[:-2], slabs.shape[-2] * int8.TILE), np.dtype(float))
        int8.reduce(values, slabs, scales)
        return ResidueBlock(
            values, int8.Slabs(slabs, values.shape[-1], False), scales, np.isnan(scales.get())
        )

    def multiply(
        self,
        a: ResidueBlock,
        b: ResidueBlock,
        total: DeviceSum | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> DeviceSum:
        shape = result_shape(a.values, b.values)
        new: DeviceArray = allocate((*shape[:-2], *map(round_up, shape[-2:], self.model.tile)), self.dtype)
        product = int8.Product(a.slabs, b.slabs, total and total.data, new, diagonal)
        if self._from_residues(product, a, b, allocate, cancellation, counts):
            return DeviceSum(new)
        with borrowed_stream() as copier, copier.stream:
            left, right = (self.fallback.pad(x.values, allocate) for x in (a, b))
        _, queue = self.fallback.product(left, right, total, lambda *_: new, diagonal)
        run_queued(queue, cancellation, counts, fell_back=True)
        return DeviceSum(new, fell_back=True)

    def _from_residues(
        self,
        product: int8.Product,
        a: ResidueBlock,
        b: ResidueBlock,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None,
    ) -> bool:
        """Compute the product, unless residues could miss the error bound of some element."""
        system, depth = self.model.system, a.slabs.depth
        if depth > LONGEST or a.unfit.any() or b.unfit.any():
            return False
        room: DeviceArray = allocate((int8.residue_bytes(product.result.shape, system) + 4,), BYTE)
        least = system.least_magnitude(depth, self.depth) if self.guarded else 0
        failed = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), BYTE, 4)

        def queue() -> None:
            product.of_residues((a.scales, b.scales), least, room)
            room[-4:].data.copy_to_host_async(failed.ctypes.data, 4)

        run_queued(queue, cancellation, counts)
        return cancellation.is_set() or not failed.any()
