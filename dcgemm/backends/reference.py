"""The kernel protocol in plain NumPy: the oracle for the tuned back ends."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate, Array, DType, Piece
from dcgemm.core.region import Region, Shape, index, shape_of, whole
from dcgemm.core.samples import expand_into


@dataclass(frozen=True)
class Plain:
    values: Array

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def part(self, region: Region) -> "Plain":
        return Plain(self.values[index(region)])


@dataclass(frozen=True)
class ReferenceBackend:
    dtype: DType

    space = None

    @property
    def model(self) -> KernelModel:
        return KernelModel("reference", (1, 1), self.dtype.itemsize, flop_rate=2e9, pack_rate=2e9)

    def prepare(self) -> None:
        """NumPy is ready as it is."""

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Plain:
        block = allocate(shape, self.dtype)
        for region, values in pieces:
            expand_into(block[index(region)], values)
        return Plain(np.conjugate(block, out=block) if conjugate else block)

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[Plain, Plain]:
        a = self.pack(Side.A, shape, pieces, conjugate, allocate)
        return a, self.pack(Side.B, shape, [(whole(shape), a.values)], True, allocate)

    def multiply(
        self,
        a: Plain,
        b: Plain,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Array:
        batch = np.broadcast_shapes(a.values.shape[:-2], b.values.shape[:-2])
        result = allocate((*batch, a.values.shape[-2], b.values.shape[-2]), self.dtype)
        np.einsum("...ik,...jk->...ij", a.values, b.values, out=result)
        if total is not None:
            result += total
        if diagonal is not None:  # so that a caller who uses the rest is found out
            rows, columns = result.shape[-2:]
            result[..., ~np.tri(rows, columns, diagonal, dtype=bool)] = np.nan
        return result

    def unpack(self, total: Array, region: Region, room: Array | None = None) -> Iterator[Piece]:
        yield whole(shape_of(region)), total[index(region)]
