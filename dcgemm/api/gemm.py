"""The general matrix product."""

import math
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np

from dcgemm.algorithms.product.epilogues.reduce import Reduce
from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.sparse.product import SparseMultiplication, has_sparse_factor
from dcgemm.api.arguments.product import check_op, check_scalars, oriented, refuse_other_sum, state_product
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, Op, OperandLike, OutLike, SparseLike
from dcgemm.core.options import checked, count
from dcgemm.core.reduction import Reduction
from dcgemm.errors import InputValueError
from dcgemm.runtime.operation import Operation


def gemm(
    a: "OperandLike | SparseLike",
    b: "OperandLike | SparseLike",
    out: OutLike = None,
    *,
    c: "OperandLike | None" = None,
    alpha: complex = 1,
    beta: complex | None = None,
    op_a: Op = "N",
    op_b: Op = "N",
    reduce: Literal["power"] | None = None,
    integrate: int | None = None,
    **options: Unpack[CallOptions],
) -> Result:
    """Multiply two matrices, or two stacks of them, within a memory budget.

        result = alpha·op(A)·op(B) + beta·C

    Shapes follow `numpy.matmul`: leading axes broadcast, and an operand with one axis is a vector. The same
    call twice resumes, or returns the finished result.

    Parameters
    ----------
    a, b
        The factors: paths or URLs of Zarr arrays, paths of `.npy` files, views, earlier results, or Zarr,
        NumPy, Dask or xarray arrays. One may be sparse: a SciPy CSR array, or a CSR group in Zarr.
    out
        The path or URL of a Zarr array to create, or a `zarr.Array` to fill. If it is the same Zarr array
        as `c`, that is updated in place. Without it, the result is a NumPy array.
    c
        The matrix to add, of the result's shape. It needs `beta`.
    alpha, beta
        The scalars. As in BLAS, what a zero multiplies is never read.
    op_a, op_b
        "N" takes the last two axes as they are, "T" transposes them, and "C" or "H" also conjugates.
    reduce
        "power" gives |alpha·op(A)·op(B)|², and never stores the product itself.
    integrate
        The number of adjacent columns whose powers are summed.
    **options
        `memory="2GiB"` bounds what the job adds to each worker, and `client` names a Dask cluster to run
        on. `CallOptions` lists them all.

    Returns
    -------
    Result
        The array, with the plan and the report of the run.

    Raises
    ------
    DcgemmError
        If the call is refused, which is before anything is written, or if the run fails.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> a = np.array([[1, 2j], [3, 4]], "complex64")
    >>> result = dcgemm.gemm(a, a, "gram.zarr", op_a="C", memory="256MiB")
    >>> result.array[:]
    array([[10.+0.j, 12.+2.j],
           [12.-2.j, 20.+0.j]], dtype=complex64)
    """

    def state(call: Call) -> Operation[Any]:
        left, right = call.sparse("a", a) or a, call.sparse("b", b) or b
        product = state_gemm(call, left, right, c, alpha, beta, op_a, op_b)
        if reduce is not None or integrate is not None:
            product = _powers(product, reduce, integrate)
        kind = SparseMultiplication if has_sparse_factor(product) else Multiplication
        return kind(product, call.output, call.options)

    return perform("gemm", state, out, options)


def state_gemm(call: Call, a: Any, b: Any, c: Any, alpha: Any, beta: Any, op_a: str, op_b: str) -> Product:
    scalars, ops = check_scalars(alpha, beta, c), (check_op("op_a", op_a), check_op("op_b", op_b))
    left, right = oriented(call.dense("a", a), call.dense("b", b), ops)
    refuse_other_sum(left, right)
    addend = None if c is None else call.dense("c", c)
    parameters = {"operation": "gemm", "op_a": ops[0], "op_b": ops[1]}
    return state_product(left, right, addend, *scalars, call.options, parameters)


def _powers(product: Product, reduce: str | None, integrate: int | None) -> Product:
    if reduce is None:
        raise InputValueError('integrate is given without a reduction. Pass reduce="power"')
    if has_sparse_factor(product):
        raise InputValueError("a reduction takes dense operands. Store the sparse product, and reduce that")
    if not isinstance(reduce, str) or reduce.lower() != "power":
        raise InputValueError(f'reduce={reduce!r:.40}: expected "power"')
    if product.c:
        raise InputValueError("a reduction takes no c. Store the sum, and reduce that")
    if abs(product.alpha) > math.sqrt(np.finfo(product.dtype).max):
        raise InputValueError(f"|alpha|² is too large for {product.dtype} arithmetic")
    length, columns = checked("integrate", 1 if integrate is None else integrate, count), product.shape[-1]
    if columns % length:
        raise InputValueError(
            f"the product has {columns:,} columns, which leaves {columns % length:,} after integrations of "
            f"{length:,}. Slice them off b, with dcgemm.open(b)[...] or --b-slice"
        )
    return replace(
        product,
        labels=(*product.labels[:-1], product.labels[-1].sliced(slice(None, None, length))),
        parameters=product.parameters | {"reduce": "power", "integrate": length},
        epilogue=Reduce(Reduction(length)),
        units=2 * product.units,
    )
