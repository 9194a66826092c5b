"""The general matrix product."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError
from dcgemm.ops.dtypes import check_in_range, result_dtype, scalar
from dcgemm.ops.labels import AxisLabel, Labels, matched, refuse_swapped
from dcgemm.ops.operands import Input, open_input
from dcgemm.ops.product import run_product
from dcgemm.ops.result import Result
from dcgemm.ops.statement import Product
from dcgemm.runtime.report import Tally
from dcgemm.spec.options import Options
from dcgemm.spec.resources import Side
from dcgemm.store.destination import open_output
from dcgemm.store.location import Location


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
    **options: Any,
) -> Result:
    """Compute alpha·op(A)·op(B) + beta·C.

    Operands are paths or URLs of Zarr arrays, paths of `.npy` files, or Zarr, NumPy, Dask or xarray arrays.
    Shapes follow `numpy.matmul`. An op is "N" (as it is), "T" (transposed) or "C" (conjugate transposed).
    `out` is a path or URL to create, or a `zarr.Array` to fill; without it, the result is a NumPy array.
    `memory="2GiB"` bounds each worker's memory. docs/reference.md lists all the options.
    """
    tally, parsed = Tally(time.perf_counter()), Options.parse(options)
    output = open_output(out, parsed)
    product = state_gemm(a, b, c, alpha, beta, op_a, op_b, parsed, output.location)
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
    if c is not None and beta is None:
        raise InputValueError("c is given without beta. Pass beta=1 to add it")
    alpha, beta = scalar("alpha", alpha), scalar("beta", 0 if beta is None else beta)
    if beta and c is None:
        raise InputValueError("beta is not zero, but there is no c for it to scale")
    ops = _op("op_a", op_a), _op("op_b", op_b)

    given = open_input("a", a, options, out), open_input("b", b, options, out)
    ndim = max(2, *(len(operand.shape) for operand in given))
    left, right = (_oriented(given[side], side, ops[side], ndim) for side in Side)
    (*a_batch, m, a_depth), (*b_batch, n, b_depth) = left.source.layout.shape, right.source.layout.shape
    shapes = f"a has shape {left.shape} with op {ops[0]}, and b has shape {right.shape} with op {ops[1]}"
    if a_depth != b_depth:
        raise InputValueError(f"{shapes}: the inner lengths {a_depth} and {b_depth} differ")
    try:
        shape = (*np.broadcast_shapes(a_batch, b_batch), m, n)
    except ValueError:
        raise InputValueError(f"{shapes}: their leading axes do not broadcast") from None

    kept = [axis for axis in range(ndim) if axis < ndim - 2 or len(given[axis - ndim + 2].shape) > 1]
    out_axes = tuple(kept.index(axis) if axis in kept else None for axis in range(ndim))
    addend = None if c is None else open_input("c", c, options, out)
    if addend and addend.shape != (result_shape := tuple(shape[axis] for axis in kept)):
        raise InputValueError(f"c has shape {addend.shape}, but the result has shape {result_shape}")
    addend = addend and replace(addend, axes=out_axes)

    read = [*(given if alpha else ()), *([addend] if addend and beta else ())]
    dtype = result_dtype([operand.stored.dtype for operand in read], [alpha, beta], options.dtype)
    check_in_range("alpha", alpha, dtype)
    check_in_range("beta", beta, dtype)
    labels = _labels(left, right, addend if beta else None, shape)
    parameters = {
        "operation": "gemm",
        "alpha": _text(alpha),
        "beta": _text(beta),
        "op_a": ops[0],
        "op_b": ops[1],
    }
    return Product(left, right, addend, alpha, beta, dtype, shape, labels, out_axes, parameters)


def _op(name: str, op: Any) -> str:
    if not isinstance(op, str) or op.upper() not in ("N", "T", "C", "H"):
        raise InputValueError(
            f"{name}={op!r}: expected 'N' (as it is), 'T' (transposed) or 'C' (conjugate transposed)"
        )
    return op.upper().replace("H", "C")


def _oriented(operand: Input, side: Side, op: str, ndim: int) -> Input:
    """View op(operand) as (*batch, M or N, K), with `ndim` axes."""
    axes = list(operand.axes)
    if not axes:
        raise InputValueError(f"{operand.name} has shape (): a scalar factor goes in alpha")
    if len(axes) > 1 and (op == "N") == (side is Side.B):
        axes[-2:] = axes[-1], axes[-2]
    return replace(operand, axes=(*[None] * (ndim - len(axes)), *axes), conjugate=op == "C")


def _labels(a: Input, b: Input, c: Input | None, shape: tuple[int, ...]) -> Labels:
    matched("the axis that is summed over", a.labels[-1], b.labels[-1])
    refuse_swapped("a and b", a.labels[:-2], b.labels[:-2])
    batch = []
    for axis, length in enumerate(shape[:-2]):
        first, second = (
            x.labels[axis] if x.source.layout.shape[axis] == length else AxisLabel() for x in (a, b)
        )
        batch.append(matched(f"batch axis {axis}", first, second))
    labels = (*batch, a.labels[-2], b.labels[-2])
    if c is None:
        return labels
    refuse_swapped("c and the product", labels, c.labels)
    return tuple(matched("c and the product", *pair) for pair in zip(labels, c.labels, strict=True))


def _text(value: complex) -> str:
    """JSON has no complex numbers. `complex()` reads this back exactly."""
    return str(value if value.imag else value.real).strip("()")
