"""One quadratic form for each row of a matrix."""

import time
from dataclasses import replace
from typing import Any

from dcgemm.algorithms.product.operation import run_product
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.arguments.product import oriented, state_product
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.core.reduction import Reduction
from dcgemm.errors import InputValueError
from dcgemm.io.labels import matched
from dcgemm.io.outputs.destination import open_output
from dcgemm.runtime.report import Tally


def quadform(a: Any, r: Any, out: Any = None, **options: Any) -> Result:
    """Compute the diagonal of A·R·Aᴴ, without storing A·R.

    A is (…, M, n) or a vector, R is (…, n, n), and the result is (…, M). For a Hermitian R, its imaginary
    part is rounding error. The other arguments are those of `gemm`.
    """
    tally, parsed = Tally(time.perf_counter()), Options.parse(options)
    output = open_output(out, parsed)
    rows, square = (open_input(*named, parsed, output.location) for named in (("a", a), ("r", r)))
    if len(square.shape) < 2 or square.shape[-2] != square.shape[-1]:
        raise InputValueError(f"r has shape {square.shape}, but quadform needs square matrices")
    left, right = oriented(rows, square, ("N", "N"))
    matched("a's columns and r's", rows.labels[-1], square.labels[-1])
    product = state_product(left, right, None, 1, 0, parsed, {"operation": "quadform"})
    columns = max(square.shape[-1], 1)  # even an empty sum has a result
    reduced = replace(
        product,
        shape=(*product.shape[:-1], columns),
        out_axes=(*product.out_axes[:-1], None),
        reduction=Reduction(columns, with_a=True),
    )
    return run_product(reduced, output, parsed, tally)
