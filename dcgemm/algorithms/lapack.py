"""Factors and solves for matrices that fit in a task, by LAPACK.

Each takes stacks as a map gives them, and works in them: they are the function's own.
"""

from dataclasses import dataclass

import numpy as np

from dcgemm.backends.cpu.fortran import call_each
from dcgemm.backends.cpu.transpose import copy_into
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Shape
from dcgemm.errors import RunError


class FactorError(RunError, np.linalg.LinAlgError):
    """A matrix is singular, or is not positive definite."""


def qr(tall: Array) -> Array:
    """Factor each matrix as Q·R, and give Q with R beneath it."""
    *batch, rows, width = tall.shape
    both = np.empty((*batch, rows + width, width), tall.dtype)
    # LAPACK's matrices lie by columns. Its work space is that of blocks of 32 of them.
    copy_into(columns := np.empty((*batch, width, rows), tall.dtype), tall.mT)
    factors, work = np.empty((*batch, 1, width), tall.dtype), np.empty((1, 32 * width), tall.dtype)
    common = columns, rows, factors, work, work.size, 0
    call_each("lapack.geqrf", tall.dtype, rows, width, *common)
    both[..., rows:, :] = np.triu(columns[..., :width].mT)
    call_each(
        "lapack.ungqr" if tall.dtype.kind == "c" else "lapack.orgqr", tall.dtype, rows, width, width, *common
    )
    copy_into(both[..., :rows, :], columns.mT)
    return both


@dataclass(frozen=True)
class Block:
    """Where some matrices lie on the diagonals of a batch, so that an error can name the place."""

    batch: Shape
    first: int  # row
    dtype: DType

    def cholesky(self, numbers: Array, a: Array) -> Array:
        """Factor the lower triangles. `numbers` count the matrices in the batch."""
        factors = self._factored(numbers, a)
        np.copyto(factors, 0, where=~np.tri(a.shape[-1], dtype=bool))
        return factors

    def substitute(self, lower: bool, numbers: Array, triangles: Array, rows: Array) -> Array:
        """Solve T·x = r for each row r."""
        if len(zeros := np.argwhere(triangles.diagonal(0, -2, -1) == 0)):
            *at, row = zeros[0]
            raise FactorError(
                f"{self._name(numbers, tuple(at))} is singular: its diagonal is 0 in row {self.first + row}"
            )
        return self._trsm(np.asarray(triangles, self.dtype, "C"), "U" if lower else "L", "T", rows)

    def solve_positive(self, numbers: Array, a: Array, rows: Array) -> Array:
        """Solve A·x = r for each row r."""
        factors = self._factored(numbers, a)
        forward = self._trsm(factors, "U", "T", rows)
        return self._trsm(np.conjugate(factors, out=factors), "U", "N", forward)

    def _factored(self, numbers: Array, a: Array) -> Array:
        """Give L in the lower triangles. LAPACK sees the upper ones of conj(A), whose factor is Lᵀ."""
        factors, side = np.asarray(a, self.dtype, "C"), a.shape[-1]
        minors = np.zeros((*a.shape[:-2], 1, 1), np.intc)
        call_each("lapack.potrf", self.dtype, "U", side, factors, max(side, 1), minors)
        unsound = ~np.isfinite(factors.diagonal(0, -2, -1))
        if len(failed := np.argwhere(unsound.any(axis=-1) | (minors[..., 0, 0] != 0))):
            at = tuple(failed[0])
            bad = np.flatnonzero(unsound[at][: minors[at].item() or None])
            order, fault = (bad[0] + 1, "has NaN or infinity") if len(bad) else (minors[at].item(), "is not")
            raise FactorError(
                f"{self._name(numbers, at)} is not positive definite: its leading minor of order "
                f"{self.first + order} {fault}"
            )
        return factors

    def _trsm(self, triangles: Array, uplo: str, op: str, rows: Array) -> Array:
        """`uplo` and `op` are as the BLAS sees the triangles, which is transposed."""
        shape = *np.broadcast_shapes(triangles.shape[:-2], rows.shape[:-2]), *rows.shape[-2:]
        solved = rows if rows.shape == shape else np.broadcast_to(rows, shape).copy()
        solved, (count, side), one = (
            np.asarray(solved, self.dtype, "C"),
            shape[-2:],
            np.ones((1, 1), self.dtype),
        )
        if solved.size:
            call_each(
                "blas.trsm", self.dtype, "L", uplo, op, "N", side, count, one, triangles, side, solved, side
            )
        return solved

    def _name(self, numbers: Array, at: tuple[int, ...]) -> str:
        return (
            f"a[{', '.join(map(str, np.unravel_index(int(numbers[at]), self.batch)))}]" if self.batch else "a"
        )
