"""Products with a Hermitian or symmetric matrix, of which one triangle is stored."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.api.arguments.product import (
    TRIANGLES,
    check_choice,
    check_scalars,
    oriented,
    require_square,
    state_product,
)
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.backends.model import Side
from dcgemm.backends.provider import Triangle
from dcgemm.io.views.triangles import Mirrored


def hemm(
    a: OperandLike,
    b: OperandLike,
    out: OutLike = None,
    *,
    c: "OperandLike | None" = None,
    alpha: complex = 1,
    beta: complex | None = None,
    uplo: Literal["L", "U"] = "L",
    side: Literal["L", "R"] = "L",
    **options: Unpack[CallOptions],
) -> Result:
    """Multiply by a Hermitian matrix, of which only one triangle is read.

        result = alpha·A·B + beta·C    (side="L")
        result = alpha·B·A + beta·C    (side="R")

    The imaginary part of A's diagonal is ignored. With a vector as `b`, this is BLAS's HEMV.

    Parameters
    ----------
    a
        The Hermitian matrix, of shape (…, n, n).
    b
        The other factor.
    out
        Where the result goes, as for `gemm`.
    c
        The matrix to add, of the result's shape. It needs `beta`.
    alpha, beta
        The scalars.
    uplo
        The triangle of `a` that is read: "L" for the lower, or "U" for the upper.
    side
        The side on which `a` stands: "L" for the left, or "R" for the right.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        The array, with the plan and the report of the run.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> lower = np.array([[2, np.nan], [1j, 3]])
    >>> dcgemm.hemm(lower, [1.0, 1.0]).array
    array([2.-1.j, 3.+1.j])
    """
    return perform("hemm", partial(_state, "hemm", a, b, c, alpha, beta, uplo, side), out, options)


def symm(
    a: OperandLike,
    b: OperandLike,
    out: OutLike = None,
    *,
    c: "OperandLike | None" = None,
    alpha: complex = 1,
    beta: complex | None = None,
    uplo: Literal["L", "U"] = "L",
    side: Literal["L", "R"] = "L",
    **options: Unpack[CallOptions],
) -> Result:
    """Multiply by a symmetric matrix, of which only one triangle is read.

        result = alpha·A·B + beta·C    (side="L")
        result = alpha·B·A + beta·C    (side="R")

    The triangle is mirrored without conjugation. With a vector as `b`, this is BLAS's SYMV.

    Parameters
    ----------
    a
        The symmetric matrix, of shape (…, n, n).
    b
        The other factor.
    out
        Where the result goes, as for `gemm`.
    c
        The matrix to add, of the result's shape. It needs `beta`.
    alpha, beta
        The scalars.
    uplo
        The triangle of `a` that is read: "L" for the lower, or "U" for the upper.
    side
        The side on which `a` stands: "L" for the left, or "R" for the right.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        The array, with the plan and the report of the run.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> lower = np.array([[2, np.nan], [1j, 3]])
    >>> dcgemm.symm(lower, [1.0, 1.0]).array
    array([2.+1.j, 3.+1.j])
    """
    return perform("symm", partial(_state, "symm", a, b, c, alpha, beta, uplo, side), out, options)


def _state(
    operation: str, a: Any, b: Any, c: Any, alpha: Any, beta: Any, uplo: str, side: str, call: Call
) -> Multiplication:
    scalars, uplo = check_scalars(alpha, beta, c), check_choice("uplo", uplo, TRIANGLES)
    side = check_choice("side", side, {"L": "A·B", "R": "B·A"})
    square, other = call.dense("a", a), call.dense("b", b)
    require_square(square, operation)

    place, hermitian = Side.A if side == "L" else Side.B, operation == "hemm"
    factors = list(oriented(*((square, other) if place is Side.A else (other, square)), ("N", "N")))
    lower = (uplo == "L") == (place is Side.A)  # B is viewed transposed, which swaps its triangles
    factors[place] = replace(
        factors[place], view=Mirrored(factors[place].source, lower, hermitian, hermitian)
    )
    addend = None if c is None else call.dense("c", c)
    parameters = {"operation": operation, "uplo": uplo, "side": side}
    product = state_product(factors[0], factors[1], addend, *scalars, call.options, parameters)
    return Multiplication(
        replace(product, triangle=Triangle(place, lower, hermitian)), call.output, call.options
    )
