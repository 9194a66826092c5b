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
    """Check a product against its operands with random probes, for far less than it costs to compute.

        result·x ≈ alpha·op(A)·(op(B)·x) + beta·C·x    for random x

    Parameters
    ----------
    a, b
        The factors, as they were given to `gemm`.
    result
        The product to check, which may be any dense operand, however it was computed.
    c, alpha, beta, op_a, op_b
        As they were given to `gemm`.
    reduce, integrate
        These are refused, since powers are not linear in the operands.
    **options
        The options of `gemm`. Those that describe an output are ignored.

    Returns
    -------
    Verdict
        True if the result is right to within rounding. If not, it names the blocks that are wrong.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> a = np.arange(6.0).reshape(2, 3)
    >>> dcgemm.verify(a, a, a @ a.T, op_b="T").ok
    True
    >>> dcgemm.verify(a, a, a @ a.T + 1e-6, op_b="T").ok
    False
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
