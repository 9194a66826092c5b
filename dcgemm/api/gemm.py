"""The general matrix product."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.algorithms.product.operation import run_product
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.sparse.operation import sparse_input
from dcgemm.algorithms.sparse.product import SparseMultiplication, has_sparse_factor
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.arguments.product import check_op, check_scalars, oriented, state_product
from dcgemm.api.result import Result
from dcgemm.core.options import Options, checked, count
from dcgemm.core.reduction import Reduction
from dcgemm.errors import InputValueError
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.storage.location import Location
from dcgemm.runtime.report import Tally


def gemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    c: Any = None,
    alpha: complex = 1,
    beta: complex | None = None,
    op_a: str = "N",
    op_b: str = "N",
    reduce: str | None = None,
    integrate: int | None = None,
    **options: Any,
) -> Result:
    """Compute alpha·op(A)·op(B) + beta·C.

    Operands are paths or URLs of Zarr arrays, paths of `.npy` files, or Zarr, NumPy, Dask or xarray arrays.
    One factor may be sparse: a SciPy CSR array, or a CSR group in Zarr (docs/sparse.md).
    Shapes follow `numpy.matmul`. An op is "N" (as it is), "T" (transposed) or "C" (conjugate transposed).
    `out` is a path or URL to create, or a `zarr.Array` to fill; without it, the result is a NumPy array.
    With reduce="power", the result is |C|², summed over each `integrate` columns, and C is never stored.
    `memory="2GiB"` bounds each worker's memory. docs/reference.md lists all the options.
    """
    tally, parsed = Tally(time.perf_counter()), Options.parse(options)
    output = open_output(out, parsed)
    a, b = sparse_input("a", a, parsed) or a, sparse_input("b", b, parsed) or b
    product = state_gemm(a, b, c, alpha, beta, op_a, op_b, parsed, output.location)
    if reduce is not None or integrate is not None:
        product = _powers(product, reduce, integrate)
    if has_sparse_factor(product):
        return SparseMultiplication(product, output, parsed).run(tally)
    return run_product(product, output, parsed, tally)


def state_gemm(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    op_a: str,
    op_b: str,
    options: Options,
    out: Location | None,
) -> Product:
    scalars, ops = check_scalars(alpha, beta, c), (check_op("op_a", op_a), check_op("op_b", op_b))
    left, right = oriented(open_input("a", a, options, out), open_input("b", b, options, out), ops)
    addend = None if c is None else open_input("c", c, options, out)
    parameters = {"operation": "gemm", "op_a": ops[0], "op_b": ops[1]}
    return state_product(left, right, addend, *scalars, options, parameters)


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
        reduction=Reduction(length),
    )
