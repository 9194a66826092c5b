"""Products with a Hermitian or symmetric matrix, of which one triangle is stored."""

import time
from dataclasses import replace
from typing import Any

from dcgemm.algorithms.product.operation import run_product
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.arguments.product import TRIANGLES, check_choice, check_scalars, oriented, state_product
from dcgemm.api.result import Result
from dcgemm.backends.model import Side
from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.views.triangles import Mirrored
from dcgemm.runtime.report import Tally


def hemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    c: Any = None,
    alpha: complex = 1,
    beta: complex | None = None,
    uplo: str = "L",
    side: str = "L",
    **options: Any,
) -> Result:
    """Compute alpha·A·B + beta·C, or alpha·B·A + beta·C with side="R", for a Hermitian A.

    Only A's lower ("L") or upper ("U") triangle is read, and only the real part of its diagonal. With a
    vector as `b`, it is HEMV. The other arguments are those of `gemm`.
    """
    return _mirrored_product("hemm", a, b, out, c, alpha, beta, uplo, side, options)


def symm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    c: Any = None,
    alpha: complex = 1,
    beta: complex | None = None,
    uplo: str = "L",
    side: str = "L",
    **options: Any,
) -> Result:
    """As `hemm`, for a symmetric A: its triangle is mirrored without conjugation."""
    return _mirrored_product("symm", a, b, out, c, alpha, beta, uplo, side, options)


def _mirrored_product(
    operation: str, a: Any, b: Any, out: Any, c: Any, alpha: Any, beta: Any, uplo: str, side: str, given: Any
) -> Result:
    tally, options = Tally(time.perf_counter()), Options.parse(given)
    scalars, uplo = check_scalars(alpha, beta, c), check_choice("uplo", uplo, TRIANGLES)
    side = check_choice("side", side, {"L": "A·B", "R": "B·A"})
    output = open_output(out, options)
    square, other = (open_input(*named, options, output.location) for named in (("a", a), ("b", b)))
    if len(square.shape) < 2 or square.shape[-2] != square.shape[-1]:
        raise InputValueError(f"a has shape {square.shape}, but {operation} needs square matrices")
    place, hermitian = Side.A if side == "L" else Side.B, operation == "hemm"
    factors = list(oriented(*((square, other) if place is Side.A else (other, square)), ("N", "N")))
    lower = (uplo == "L") == (place is Side.A)  # B is viewed transposed, which swaps its triangles
    factors[place] = replace(
        factors[place], view=Mirrored(factors[place].source, lower, hermitian, hermitian)
    )
    addend = None if c is None else open_input("c", c, options, output.location)
    parameters = {"operation": operation, "uplo": uplo, "side": side}
    product = state_product(factors[0], factors[1], addend, *scalars, options, parameters)
    return run_product(product, output, options, tally)
