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
    """Compute alpha·A·B + beta·C, or alpha·B·A + beta·C with side="R", for a Hermitian A.

    Only A's lower ("L") or upper ("U") triangle is read, and only the real part of its diagonal. With a
    vector as `b`, it is HEMV. The other arguments are those of `gemm`.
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
    """As `hemm`, for a symmetric A: its triangle is mirrored without conjugation."""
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
