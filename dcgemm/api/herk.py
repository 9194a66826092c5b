"""A matrix times its own conjugate transpose."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.algorithms.product.structure import Hermitian
from dcgemm.api.arguments.product import (
    TRIANGLES,
    check_choice,
    check_op,
    check_scalars,
    oriented,
    state_product,
)
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, Op, OperandLike, OutLike
from dcgemm.errors import InputValueError
from dcgemm.io.views.triangles import Mirrored, Weighted


def herk(
    a: OperandLike,
    out: OutLike = None,
    *,
    c: "OperandLike | None" = None,
    alpha: float = 1,
    beta: float | None = None,
    op: Op = "N",
    uplo: Literal["full", "L", "U"] = "full",
    **options: Unpack[CallOptions],
) -> Result:
    """Multiply a matrix by its own conjugate transpose, in half the arithmetic of `gemm`.

        result = alpha·op(A)·op(A)ᴴ + beta·C

    Parameters
    ----------
    a
        The matrix, or a stack of matrices.
    out
        Where the result goes, as for `gemm`.
    c
        The matrix to add, of the result's shape. It needs `beta`.
    alpha, beta
        The scalars. Both must be real.
    op
        "N" gives A·Aᴴ, "C" or "H" gives Aᴴ·A, and "T" gives Aᵀ·conj(A).
    uplo
        With "full" the result is exactly Hermitian, and only the lower triangle of `c` is read. With "L" or
        "U" that triangle is computed, and the other is that of `c`, or zero.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        The array, with the plan and the report of the run.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> voltages = np.array([[1, 1j], [2, 0]])
    >>> dcgemm.herk(voltages, alpha=1 / 2).array.real
    array([[1., 1.],
           [1., 2.]])
    """
    return perform("herk", partial(_state, a, c, alpha, beta, op, uplo), out, options)


def _state(a: Any, c: Any, alpha: Any, beta: Any, op: str, uplo: str, call: Call) -> Multiplication:
    scalars, op = check_scalars(alpha, beta, c), check_op("op", op)
    for name, value in zip(("alpha", "beta"), scalars, strict=True):
        if value.imag:
            raise InputValueError(
                f"{name}={value} is not real, so the result would not be Hermitian. Use gemm"
            )
    uplo = check_choice("uplo", uplo, {"full": "both triangles", **TRIANGLES})

    given = call.dense("a", a)
    left, _ = oriented(given, given, (op, "T" if op == "N" else "N"))
    right = replace(left, conjugate=not left.conjugate)
    addend = None if c is None else call.dense("c", c)
    # Where the other triangle is c's, c is read whatever beta is.
    keeps_c = addend is not None and uplo != "full" and len(given.shape) > 1
    parameters = {"operation": "herk", "op": op, "uplo": uplo}
    product = state_product(left, right, addend, *scalars, call.options, parameters, reads_c=keeps_c)
    if product.c:
        stored, lower = product.c.source, uplo != "U"
        view = (
            Weighted(stored, lower, product.beta.real, 1, product.dtype)
            if keeps_c
            else Mirrored(stored, lower=True, conjugate=True, real_diagonal=True)
        )
        product = replace(product, c=replace(product.c, view=view), beta=1 if keeps_c else product.beta)
    return Multiplication(replace(product, structure=Hermitian(uplo)), call.output, call.options)
