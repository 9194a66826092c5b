"""Factors and solves for matrices that fit in a task, by LAPACK. Each takes stacks, as a map gives them."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Shape
from dcgemm.errors import RunError

_LEAST_ALONE = 48  # the side from which a matrix repays a call of its own


class FactorError(RunError, np.linalg.LinAlgError):
    """A matrix is singular, or is not positive definite."""


@dataclass(frozen=True)
class Block:
    """Where some matrices lie on the diagonals of a batch, so that an error can name the place."""

    batch: Shape
    first: int  # row
    dtype: DType

    def cholesky(self, numbers: Array, a: Array) -> Array:
        """Factor the lower triangles. `numbers` count the matrices in the batch."""
        if a.shape[-1] < _LEAST_ALONE:
            try:
                if np.isfinite(
                    (factors := np.linalg.cholesky(a.astype(self.dtype))).diagonal(0, -2, -1)
                ).all():
                    return factors
            except np.linalg.LinAlgError:
                pass  # which does not say where
        factors, potrf = (
            np.empty(a.shape, self.dtype),
            scipy.linalg.get_lapack_funcs("potrf", dtype=self.dtype),
        )
        for at in np.ndindex(a.shape[:-2]):
            upper, minor = potrf(a[at].T)  # the transpose is in LAPACK's order already
            if len(bad := np.flatnonzero(~np.isfinite(upper.diagonal()[: minor or None]))) or minor:
                order = self.first + (bad[0] + 1 if len(bad) else minor)
                fault = "has NaN or infinity" if len(bad) else "is not"
                raise FactorError(
                    f"{self._name(numbers, at)} is not positive definite: its leading minor of order {order} "
                    f"{fault}"
                )
            factors[at] = upper.T
        return factors

    def substitute(self, lower: bool, numbers: Array, triangles: Array, rows: Array) -> Array:
        """Solve T·x = r for each row r."""
        if len(zeros := np.argwhere(triangles.diagonal(0, -2, -1) == 0)):
            *at, row = zeros[0]
            raise FactorError(
                f"{self._name(numbers, tuple(at))} is singular: its diagonal is 0 in row {self.first + row}"
            )
        triangles, columns = triangles.astype(self.dtype, copy=False), rows.astype(self.dtype, copy=False).mT
        if triangles.shape[-1] < _LEAST_ALONE:
            # An upper triangle is its own LU, with no pivoting. A lower one is that, backwards.
            step = -1 if lower else 1
            return np.linalg.solve(np.triu(triangles[..., ::step, ::step]), columns[..., ::step, :])[
                ..., ::step, :
            ].mT
        batch = np.broadcast_shapes(triangles.shape[:-2], rows.shape[:-2])
        solved, both = np.empty((*batch, *rows.shape[-2:]), self.dtype), (triangles, columns)
        for at in np.ndindex(batch):
            arguments = (np.broadcast_to(x, (*batch, *x.shape[-2:]))[at] for x in both)
            solved[at] = scipy.linalg.solve_triangular(*arguments, lower=lower, check_finite=False).T
        return solved

    def solve_positive(self, numbers: Array, a: Array, rows: Array) -> Array:
        """Solve A·x = r for each row r."""
        factors = self.cholesky(numbers, a)
        if a.shape[-1] < _LEAST_ALONE:
            forward = self.substitute(True, numbers, factors, rows)
            return self.substitute(False, numbers, factors.conj().mT, forward)
        batch = np.broadcast_shapes(a.shape[:-2], rows.shape[:-2])
        factors, solved = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (factors, rows))
        # In LAPACK's order these factor conj(A), so it is given conj(r) and finds conj(x).
        solved = np.conj(solved, dtype=self.dtype, order="C")
        potrs = scipy.linalg.get_lapack_funcs("potrs", dtype=self.dtype)
        for at in np.ndindex(batch) if solved.size else ():
            solved[at] = potrs(factors[at].T, solved[at].T, overwrite_b=True)[0].T
        return np.asarray(np.conj(solved, out=solved))

    def _name(self, numbers: Array, at: tuple[int, ...]) -> str:
        return (
            f"a[{', '.join(map(str, np.unravel_index(int(numbers[at]), self.batch)))}]" if self.batch else "a"
        )
