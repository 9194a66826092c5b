"""Checks a result against its operands, with random probes."""

from typing import Any

from dcgemm.algorithms.verify.verdict import REDUCED_IS_UNCHECKED, Verdict, verify_product
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.gemm import state_gemm
from dcgemm.api.session import executor_for, staged
from dcgemm.core.options import Options
from dcgemm.errors import InputValueError


def verify(
    a: Any,
    b: Any,
    result: Any,
    *,
    c: Any = None,
    alpha: complex = 1,
    beta: complex | None = None,
    op_a: str = "N",
    op_b: str = "N",
    reduce: str | None = None,
    integrate: int | None = None,
    **options: Any,
) -> Verdict:
    """Check that `result` is alpha·op(A)·op(B) + beta·C, to within rounding.

    It takes the keywords of `gemm`, and ignores those that describe an output. `result` is any kind of
    operand. docs/verification.md says what is caught.
    """
    parsed = Options.parse(options)
    if parsed.dry_run:
        raise InputValueError("dry_run: verify has no plan to show, and writes nothing in any case")
    if reduce is not None or integrate is not None:
        raise InputValueError(REDUCED_IS_UNCHECKED)
    product = state_gemm(a, b, c, alpha, beta, op_a, op_b, parsed, None)
    stored = open_input("result", result, parsed, None)
    if stored.shape != (shape := product.stored(product.shape)):
        raise InputValueError(f"result has shape {stored.shape}, but the product has shape {shape}")
    read = [*product.read, stored]
    with executor_for(read, parsed, "verify") as executor, staged(read, executor):
        return verify_product(product, stored.stored, executor)
