"""A stored matrix as a SciPy `LinearOperator`."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np
import scipy

from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.arguments.product import TRIANGLES, check_choice
from dcgemm.api.call import Call
from dcgemm.api.gemm import gemm
from dcgemm.api.hemm import hemm
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike
from dcgemm.core.options import Options
from dcgemm.core.units import plain
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.runtime.job import Job
from dcgemm.runtime.workers.chunk_cache import Cached, ChunkCaches

_OF_ONE_CALL = "chunks", "shards", "compressors", "dims", "attrs", "overwrite", "run_id", "dry_run", "report"


def operator(
    a: OperandLike, hermitian: bool = False, *, uplo: Literal["L", "U"] = "L", **options: Unpack[CallOptions]
) -> "scipy.sparse.linalg.LinearOperator":
    """Make a SciPy `LinearOperator` whose products run out of core, for `cg`, `eigsh` and the like.

        matvec(x) = A·x,    rmatvec(x) = Aᴴ·x

    The workers keep as much of the matrix between products as `memory` allows, until the operator is
    dropped.

    Parameters
    ----------
    a
        One matrix: any dense operand but a Dask array.
    hermitian
        Whether the matrix is Hermitian, so that only one triangle is read.
    uplo
        That triangle: "L" for the lower, or "U" for the upper.
    **options
        The options of `gemm`, except those that describe an output.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator
        It takes and returns NumPy arrays.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> from scipy.sparse.linalg import cg
    >>> x, _ = cg(dcgemm.operator(np.diag([2.0, 4.0]), hermitian=True), [2.0, 2.0])
    >>> x.round(6)
    array([1. , 0.5])
    """
    parsed = Options.parse(options)
    if given := [name for name in _OF_ONE_CALL if getattr(parsed, name)]:
        raise InputValueError(f"{given[0]} concerns an output, and an operator has none")
    if hermitian not in (True, False):
        raise InputTypeError(f"hermitian={hermitian!r:.40}: expected True or False")
    if check_choice("uplo", uplo, TRIANGLES) == "U" and not hermitian:
        raise InputValueError("uplo names the triangle of a Hermitian matrix, so it needs hermitian=True")
    matrix = Call(parsed, None).dense("a", a)
    if matrix.lazy:
        raise InputTypeError("a is a Dask array, which each product would compute again. Store it first")
    if len(matrix.shape) != 2:
        raise InputValueError(f"a has shape {matrix.shape}, but an operator needs one matrix")
    dtype = result_dtype([matrix.stored.dtype], [], parsed.dtype)

    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(Job(parsed, lambda _: None)).executor([matrix])
        # By default there is room for a second operator, as a generalised eigenproblem has.
        budget = executor.workers.resources.memory // (1 if parsed.memory else 2)
        elsewhere = dict.fromkeys(["client", "scheduler_file", "threads"])
        shared: dict[str, Any] = {"progress": False, **options, **elsewhere, **executor.cluster.options}
        forward = partial(hemm, uplo=uplo, **shared) if hermitian else partial(gemm, **shared)
        backward = forward if hermitian else partial(gemm, op_a="C", **shared)

        resident = matrix.stored.layout.resident
        # As many vectors at a time as take a small part of the budget, in the widest type.
        width = max(1, budget // (32 * 16 * max(*matrix.shape, 1)))
        vectors = np.broadcast_to(np.zeros((), dtype), (matrix.shape[1], width))
        trial = partial(forward, matrix, vectors, dry_run=True)
        streaming = _least_that_works(trial, [budget] if resident else [budget // 4, budget // 2, budget])
        caches = ChunkCaches(executor.cluster, budget - streaming)
        # Without a fingerprint, nothing would say that the cached chunks are out of date.
        if not resident and (fingerprint := matrix.stored.fingerprint()):
            matrix = replace(matrix, stored=Cached(matrix.stored, caches.token, fingerprint))

        def apply(product: Callable[..., Result], x: Any) -> Any:
            caches.follow_workers()
            x = plain("the vector", x)
            groups = np.split(x, range(width, x.shape[1], width), axis=1) if x.ndim > 1 else [x]
            return np.hstack([product(matrix, group, memory=streaming).array for group in groups])

        times, adjoint_times = partial(apply, forward), partial(apply, backward)
        made = scipy.sparse.linalg.LinearOperator(
            matrix.shape, times, adjoint_times, times, dtype, adjoint_times
        )
        weakref.finalize(caches, stack.pop_all().close)
    return made


def _least_that_works(trial: Callable[..., Result], budgets: list[int]) -> int:
    for budget in budgets[:-1]:
        with contextlib.suppress(InputValueError):
            trial(memory=budget)
            return budget
    trial(memory=budgets[-1])
    return budgets[-1]
