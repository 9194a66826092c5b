"""A matrix times its own conjugate transpose."""

import time
from dataclasses import replace
from typing import Any

from dcgemm.algorithms.product.operation import run_product
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.arguments.product import (
    TRIANGLES,
    check_choice,
    check_op,
    check_scalars,
    oriented,
    state_product,
)
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.views.triangles import Mirrored, Weighted
from dcgemm.runtime.report import Tally


def herk(
    a: Any,
    out: Any = None,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float | None = None,
    op: str = "N",
    uplo: str = "full",
    **options: Any,
) -> Result:
    """Compute alpha·op(A)·op(A)ᴴ + beta·C, with real scalars, in half the arithmetic of `gemm`.

    With uplo="full" the result is exactly Hermitian, and only c's lower triangle is read. With "L" or "U"
    that triangle is computed, and the other is c's, or zero. The other arguments are those of `gemm`.
    """
    tally, parsed = Tally(time.perf_counter()), Options.parse(options)
    scalars, op = check_scalars(alpha, beta, c), check_op("op", op)
    for name, value in zip(("alpha", "beta"), scalars, strict=True):
        if value.imag:
            raise InputValueError(
                f"{name}={value} is not real, so the result would not be Hermitian. Use gemm"
            )
    uplo = check_choice("uplo", uplo, {"full": "both triangles", **TRIANGLES})
    output = open_output(out, parsed)
    given = open_input("a", a, parsed, output.location)
    left, _ = oriented(given, given, (op, "T" if op == "N" else "N"))
    right = replace(left, conjugate=not left.conjugate)
    addend = None if c is None else open_input("c", c, parsed, output.location)

    # Where the other triangle is c's, c is read whatever beta is.
    keeps_c = addend is not None and uplo != "full" and len(given.shape) > 1
    parameters = {"operation": "herk", "op": op, "uplo": uplo}
    product = state_product(left, right, addend, *scalars, parsed, parameters, reads_c=keeps_c)
    if product.c:
        stored, lower = product.c.source, uplo != "U"
        view = (
            Weighted(stored, lower, product.beta.real, 1, product.dtype)
            if keeps_c
            else Mirrored(stored, lower=True, conjugate=True, real_diagonal=True)
        )
        product = replace(product, c=replace(product.c, view=view), beta=1 if keeps_c else product.beta)
    return run_product(replace(product, uplo=uplo), output, parsed, tally)
