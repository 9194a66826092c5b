"""Cholesky factors, and solves with them or with triangles.

Small matrices are one map. A large one goes by panels of columns, looking left: a product brings a panel up
to date with all before it, and LAPACK finishes it. So each panel is written twice, and never updated again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from dcgemm.algorithms.lapack import Block
from dcgemm.api.algebra.blocks import from_blocks, in_blocks, swapped
from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.arguments.product import TRIANGLES, check_choice, check_op, require_square
from dcgemm.api.gemm import gemm
from dcgemm.api.program import Steps, run_program
from dcgemm.api.result import Result
from dcgemm.api.transpose import transpose
from dcgemm.api.types import CallOptions, Op, OperandLike, OutLike
from dcgemm.api.views.generated import generated
from dcgemm.api.views.joining import concatenate
from dcgemm.api.views.view import View, constant
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Shape, cut
from dcgemm.core.units import product_of, quotient
from dcgemm.errors import InputValueError
from dcgemm.io.labels import AxisLabel, Labels, matched
from dcgemm.io.operand import Operand

_WIDEST = 1024  # of a panel: LAPACK's share of the work grows with it
_BYTES = 400  # of the budget for each element of a block, so that two maps fit
_KINDS = {"pos": "Hermitian and positive definite", "lower": "lower triangular", "upper": "upper triangular"}


def cholesky(
    a: OperandLike, out: OutLike = None, *, uplo: Literal["L", "U"] = "L", **options: Unpack[CallOptions]
) -> Result:
    """Factor a positive definite matrix, of any size, or each of a stack.

        A = L·Lᴴ = Uᴴ·U

    Parameters
    ----------
    a
        The matrices. One that is not positive definite raises a `numpy.linalg.LinAlgError` that names it.
    out
        Where the result goes, as for `gemm`.
    uplo
        Which triangle of `a` is read, and which factor is given. Its other triangle is zero.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        The factors.

    Examples
    --------
    >>> import dcgemm
    >>> dcgemm.cholesky([[4.0, 0], [2, 10]]).array.tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    part = check_choice("uplo", uplo, TRIANGLES)
    return run_program("cholesky", partial(_factor, part == "U"), {"a": a}, {"uplo": part}, out, options)


def solve(
    a: OperandLike,
    b: OperandLike,
    out: OutLike = None,
    *,
    assume_a: Literal["pos", "lower", "upper"],
    op: Op = "N",
    **options: Unpack[CallOptions],
) -> Result:
    """Solve a linear system whose matrix is positive definite or triangular, or each of a stack.

        op(A)·X = B

    Parameters
    ----------
    a
        The matrices. One that is singular or not positive definite raises a `numpy.linalg.LinAlgError`.
    b
        A vector, or matrices whose leading axes broadcast with those of `a`, as for `numpy.linalg.solve`.
    out
        Where the result goes, as for `gemm`.
    assume_a
        "pos", of which the lower triangle is read; or "lower" or "upper", which is the triangle that A is.
    op
        "N", "T" or "C", as for `gemm`.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        X.

    Examples
    --------
    >>> import dcgemm
    >>> dcgemm.solve([[4.0, 2], [2, 10]], [8.0, 22], assume_a="pos").array.tolist()
    [1.0, 2.0]
    """
    parameters = {"assume_a": check_choice("assume_a", assume_a, _KINDS), "op": check_op("op", op)}
    return run_program(
        "solve",
        partial(_solve, parameters["assume_a"], parameters["op"]),
        {"a": a, "b": b},
        parameters,
        out,
        options,
    )


def _factor(upper: bool, steps: Steps) -> Result:
    given = steps.inputs["a"]
    require_square(given, "cholesky")
    panels = _Panels(
        steps,
        given.shape[:-2],
        given.shape[-1],
        result_dtype([given.stored.dtype], [], steps.options.get("dtype")),
    )
    turned: Callable[[View], View] = swapped if upper else lambda x: x
    a, out = (
        turned(steps.view(given)),
        steps.result(given.labels, (f"({product_of(given.units)})^0.5",) * bool(given.units)),
    )
    if not panels.is_small:
        return transpose(turned(panels.factor(a)), out, axes=range(a.ndim))
    function = partial(_transposed if upper else _called, panels.block(0).cholesky)
    return steps.map(function, {panels.numbers: 0, a: 2}, out, a.shape, panels.dtype)


def _solve(kind: str, op: str, steps: Steps) -> Result:
    given, right = steps.inputs.values()
    shape, labels = _solution(given, right)
    dtype = result_dtype([given.stored.dtype, right.stored.dtype], [], steps.options.get("dtype"))
    panels, out = (
        _Panels(steps, given.shape[:-2], given.shape[-1], dtype),
        steps.result(labels, quotient(right.units, given.units)),
    )
    a, b, is_vector = steps.view(given), steps.view(right), len(right.shape) == 1
    rows, lower = b[None] if is_vector else swapped(b), (kind == "lower") == (op == "N")
    if kind == "pos":
        a = a.conj() if op == "T" else a
    elif op != "N":
        a = a.H if op == "C" else swapped(a)

    block = panels.block(0)
    function = block.solve_positive if kind == "pos" else partial(block.substitute, lower)
    if panels.is_small and rows.shape[-2] <= panels.width:
        function = partial(_first_row if is_vector else _transposed, function)
        return steps.map(function, {panels.numbers: 0, a: 2, rows: 2}, out, shape, dtype)
    if panels.is_small:
        solved = panels.by_rows("solved", function, a, rows)
    elif kind == "pos":
        factor = panels.factor(a)
        solved = panels.substitute("back", False, factor.H, panels.substitute("forward", True, factor, rows))
    else:
        solved = panels.substitute("solved", lower, a, rows)
    return transpose(solved[..., 0, :] if is_vector else swapped(solved), out, axes=range(len(shape)))


def _solution(a: Operand, b: Operand) -> tuple[Shape, Labels]:
    """Give the shape and the labels of X."""
    require_square(a, "solve")
    shapes = f"a has shape {a.shape}, and b has shape {b.shape}"
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise InputValueError(f"{shapes}: b needs {a.shape[-1]} rows. Give a stack of vectors as [..., None]")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InputValueError(f"{shapes}: their leading axes do not broadcast") from None
    labels = [AxisLabel()] * len(batch)
    for x in (a, b):
        for axis, (length, label) in enumerate(zip(x.shape[:-2], x.labels, strict=False), 2 - len(x.shape)):
            labels[axis] = matched("a and b", labels[axis], label) if length == batch[axis] else labels[axis]
    rows = matched("the rows of a and b", b.labels[-2:][0], a.labels[-2])
    return (*batch, *b.shape[-2:]), (*labels, rows, *b.labels[1:][-1:])


@dataclass(frozen=True)
class _Panels:
    steps: Steps
    batch: Shape
    side: int
    dtype: DType

    @property
    def width(self) -> int:
        """It is in the steps' names, since a run may be resumed with another budget."""
        return min(1 << max(math.isqrt(self.steps.budget // _BYTES), 16).bit_length() - 1, _WIDEST)

    @property
    def is_small(self) -> bool:
        return self.side <= self.width

    @property
    def numbers(self) -> View:
        return self.steps.view(generated(partial(_flat, self.batch), self.batch, float, key="C order"))

    def block(self, first: int) -> Block:
        return Block(self.batch, first, self.dtype)

    def factor(self, a: View) -> View:
        """Give L as a view of its panels."""
        panels: list[View] = []
        for span in cut(range(self.side), self.width):
            own, panel = slice(span.start, span.stop), a[..., span.start :, span.start : span.stop]
            if panels:
                left = concatenate(panels, -1)
                panel = self._less(
                    f"panel-{span.start}", panel, left[..., span.start :, :], left[..., own, :].H
                )
            block, square = self.block(span.start), panel[..., : len(span), :]
            corner = self._map(
                f"corner-{span.start}", block.cholesky, {self.numbers: 0, square: 2}, square.shape
            )
            parts = [constant(self.dtype.type(0), (*self.batch, span.start, len(span))), corner]
            if span.stop < self.side:
                below = panel[..., len(span) :, :]
                parts.append(
                    self.by_rows(f"below-{span.start}", partial(block.substitute, True), corner.conj(), below)
                )
            panels.append(self.steps.view(concatenate(parts, -2)))
        return concatenate(panels, -1)

    def substitute(self, name: str, lower: bool, triangle: View, rows: View) -> View:
        """Solve T·x = r for each row r."""
        solved: list[View] = []
        for span in [*cut(range(self.side), self.width)][:: 1 if lower else -1]:
            own, known = slice(span.start, span.stop), slice(span.start) if lower else slice(span.stop, None)
            rest = rows[..., own]
            if solved:
                factors = concatenate(solved, -1), swapped(triangle[..., own, known])
                rest = self._less(f"{name}-rest-{span.start}", rest, *factors)
            function = partial(self.block(span.start).substitute, lower)
            solved.insert(
                len(solved) * lower,
                self.by_rows(f"{name}-{span.start}", function, triangle[..., own, own], rest),
            )
        return concatenate(solved, -1)

    def by_rows(self, name: str, function: Callable[..., Array], matrix: View, rows: View) -> View:
        """Apply a function of a matrix and some rows to any number of rows."""
        blocks = in_blocks(rows, max(min(self.width, rows.shape[-2]), 1))
        shape = *np.broadcast_shapes(matrix.shape[:-2], rows.shape[:-2]), *blocks.shape[-3:]
        operands = {self.numbers[..., None]: 0, matrix[..., None, :, :]: 2, blocks: 2}
        return self.steps.view(from_blocks(self._map(name, function, operands, shape), rows.shape[-2]))

    def _map(
        self, name: str, function: Callable[..., Array], operands: dict[View, int], shape: Shape
    ) -> View:
        return self.steps.view(self.steps.map(function, operands, self._work(name), shape, self.dtype))

    def _less(self, name: str, c: View, a: View, b: View) -> View:
        """Store c − a·b."""
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        c = c if c.shape[:-2] == batch else c + constant(np.False_, (*batch, 1, 1))
        return self.steps.view(gemm(a, b, self._work(name), c=c, alpha=-1, beta=1, dtype=self.dtype))

    def _work(self, name: str) -> Any:
        return self.steps.work(f"{name}-of-{self.width}")


def _flat(shape: Shape, *indices: Array) -> Any:
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))


def _called(function: Callable[..., Array], *arrays: Array) -> Array:
    return function(*arrays)


def _transposed(function: Callable[..., Array], *arrays: Array) -> Array:
    return function(*arrays).mT


def _first_row(function: Callable[..., Array], *arrays: Array) -> Array:
    return function(*arrays)[..., 0, :]
