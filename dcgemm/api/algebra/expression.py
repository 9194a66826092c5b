"""Chains of `@`, which are multiplied in the cheapest order once they are complete."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Unpack

import numpy as np

from dcgemm.api.algebra.contraction import contract
from dcgemm.api.program import run_program
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.api.views.view import View, open
from dcgemm.core.region import Shape
from dcgemm.errors import InputTypeError, InputValueError


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """A product that `@` has made of a view and other operands. Nothing is read until `compute`.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> a = dcgemm.open(np.ones((3, 2)))
    >>> (a @ a.T @ np.ones(3)).compute().array.tolist()
    [6.0, 6.0, 6.0]
    """

    shape: Shape
    """That of the result."""
    _views: tuple[View, ...]
    _indices: tuple[tuple[int, ...], ...]
    _output: tuple[int, ...]

    __array_ufunc__ = None  # so that NumPy leaves `array @ expression` to it

    def __matmul__(self, other: "OperandLike | Expression") -> "Expression":
        """Multiply by one more operand, as `numpy.matmul` does."""
        return matmul(self, other)

    def __rmatmul__(self, other: OperandLike) -> "Expression":
        return matmul(other, self)

    def compute(self, out: OutLike = None, **options: Unpack[CallOptions]) -> Result:
        """Multiply in the order that takes the least arithmetic.

        Parameters
        ----------
        out
            Where the result goes, as for `gemm`.
        **options
            The options that every operation takes, as for `gemm`.
        """
        inputs = {f"x[{number}]": view for number, view in enumerate(self._views)}
        parameters = {"indices": [self._indices, self._output]}
        return run_program(
            "matmul", partial(contract, self._indices, self._output), inputs, parameters, out, options
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InputTypeError("a product that @ has begun has no values yet. Call its compute()")

    def __repr__(self) -> str:
        return f"<dcgemm.Expression {self.shape}: a product of {len(self._views)} operands, to compute()>"


def matmul(first: Any, second: Any) -> Expression:
    a, b = _expression(first), _expression(second)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise InputValueError(f"the shapes {a.shape} and {b.shape} cannot be multiplied with @")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InputValueError(f"the leading axes of {a.shape} and {b.shape} do not broadcast") from None
    shared = dict(zip(b._output[-3::-1], a._output[-3::-1], strict=False)) | {
        b._output[-2:][0]: a._output[-1]
    }
    fresh = 1 + max(index for term in a._indices for index in term)
    *theirs, columns = (
        tuple(shared.get(index, fresh + index) for index in term) for term in (*b._indices, b._output)
    )
    output = *max(a._output[:-2], columns[:-2], key=len), *a._output[-2:-1], *columns[1:][-1:]
    shape = *batch, *a.shape[-2:-1], *b.shape[1:][-1:]
    return Expression(shape, a._views + b._views, (*a._indices, *theirs), output)


def _expression(x: Any) -> Expression:
    if isinstance(x, Expression):
        return x
    indices = tuple(range((view := open(x)).ndim))
    return Expression(view.shape, (view,), (indices,), indices)
