"""Checks a result against its operands, with random probes."""

from typing import Literal, Unpack

from dcgemm.algorithms.product.epilogues.reduce import Reduce
from dcgemm.algorithms.verify.check import ProductCheck
from dcgemm.api.call import Call, started
from dcgemm.api.gemm import state_gemm
from dcgemm.api.types import CallOptions, Op, OperandLike
from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.runtime.reporting.verdict import Verdict


def verify(
    a: OperandLike,
    b: OperandLike,
    result: OperandLike,
    *,
    c: "OperandLike | None" = None,
    alpha: complex = 1,
    beta: complex | None = None,
    op_a: Op = "N",
    op_b: Op = "N",
    reduce: Literal["power"] | None = None,
    integrate: int | None = None,
    **options: Unpack[CallOptions],
) -> Verdict:
    """Check that `result` is alpha·op(A)·op(B) + beta·C, to within rounding.

    It takes the keywords of `gemm`, and ignores those that describe an output. `result` is any kind of
    operand. docs/verification.md says what is caught.
    """
    call = Call(Options.parse(options), None)
    if call.options.dry_run:
        raise InputValueError("dry_run: verify has no plan to show, and writes nothing in any case")
    if reduce is not None or integrate is not None:
        raise InputValueError(Reduce.unverifiable)
    product, stored = state_gemm(call, a, b, c, alpha, beta, op_a, op_b), call.dense("result", result)
    if stored.shape != (shape := product.stored(product.shape)):
        raise InputValueError(f"result has shape {stored.shape}, but the product has shape {shape}")
    read, check = [*product.read, stored], ProductCheck(product, stored.stored, call.options)
    with started("verify", call.options) as job:
        executor = job.executor(read)
        check.plan(executor.workers)
        job.begin_step("", read, None)
        job.make_readable(read)
        return check.run(executor)
