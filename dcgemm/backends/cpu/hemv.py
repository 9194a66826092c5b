"""The one-pass HEMV and SYMV on the CPU. The vectors and the sums are plain arrays."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dcgemm.backends.cpu.hemv_kernel import add_both_ways, add_diagonal, symmetric_kernel
from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.reference import Plain, ReferenceBackend
from dcgemm.core.arrays import Allocate, Array, Piece
from dcgemm.core.diagonal import is_below, on_diagonal, small_parts
from dcgemm.core.region import index, shape_of, within


@dataclass(frozen=True)
class CpuHemv(ReferenceBackend):
    cores: KernelModel  # of their general product
    side: Side  # of the matrix
    lower: bool  # which triangle of it is stored
    conjugate: bool  # it is Hermitian

    @property
    def model(self) -> KernelModel:
        return KernelModel(
            "one pass", (1, 1), self.dtype.itemsize, self.cores.flop_rate / 2, self.cores.pack_rate
        )

    def prepare(self) -> None:
        symmetric_kernel(self.dtype)

    def working_bytes(self, elements: int) -> int:
        return 0

    def hemv(
        self, pieces: Iterable[Piece], vectors: Plain, allocate: Allocate, counts: Counter[str]
    ) -> Array:
        x = vectors.values.reshape(vectors.values.shape[-2:])
        y = allocate(x.shape, self.dtype)
        y[...] = 0
        for region, values in pieces:
            for part in [region] if values.dtype == self.dtype else small_parts(region):
                piece = values[index(within(part, region))].reshape(shape_of(part[-2:]))
                piece = piece.astype(self.dtype, copy=False)
                rows, columns = ((slice(None), slice(span.start, span.stop)) for span in part[-2:])
                if on_diagonal(part):
                    add_diagonal(piece, x[rows], y[rows], self.lower, self.conjugate)
                elif is_below(part) == self.lower:
                    add_both_ways(piece, x[columns], x[rows], y[rows], y[columns], self.conjugate)
        return np.expand_dims(y.T if self.side is Side.A else y, tuple(range(vectors.values.ndim - 2)))
