"""Several functions of one array at once, as the product of their Taylor coefficients with its powers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.algorithms.product.statement import Product
from dcgemm.api.arguments.dtypes import check_in_range, result_dtype
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.backends.series.elementary import NAMED
from dcgemm.backends.series.expansions import Expansions, Function
from dcgemm.core.arrays import Array, DType
from dcgemm.core.units import units_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Output

MOST_FUNCTIONS, MOST_TERMS = 1024, 256


def series(
    x: OperandLike,
    functions: "Sequence[str | ArrayLike] | Array",
    out: OutLike = None,
    **options: Unpack[CallOptions],
) -> Result:
    """Evaluate several functions at every element of an array, as one matrix product.

        result[f, …] = Σₖ coefficient[f, k]·x[…]ᵏ

    Parameters
    ----------
    x
        The arguments: any dense operand.
    functions
        Each is a name ("exp", "sin", "cos", "sinh", "cosh", or "cis" for exp(ix)), or the coefficients of a
        polynomial in rising order.
    out
        Where the result goes, as for `gemm`.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        An array of shape `(len(functions), *x.shape)`.

    Examples
    --------
    >>> import dcgemm
    >>> dcgemm.series([0.0, 1.0], ["exp", [1, 0, 2]]).array.round(3)
    array([[1.   , 2.718],
           [1.   , 3.   ]])
    """
    return perform("series", partial(_state, x, functions), out, options)


def _state(x: Any, functions: Any, call: Call) -> Multiplication:
    checked, operand = _check_functions(functions), call.dense("x", x)
    coefficients = [c for function in checked if not isinstance(function, str) for c in function]
    dtype = result_dtype([operand.stored.dtype], [*coefficients, 1j * ("cis" in checked)], call.options.dtype)
    check_in_range("a coefficient", max(map(abs, coefficients), default=0), dtype)
    complex_powers = operand.stored.dtype.kind == "c" or any(c.imag for c in coefficients)
    expansions = Expansions(checked, dtype if complex_powers else np.finfo(dtype).dtype)
    return Multiplication(_as_product(operand, expansions, dtype, call.output), call.output, call.options)


def _check_functions(functions: Any) -> tuple[Function, ...]:
    if not isinstance(functions, list | tuple) and not (isinstance(functions, np.ndarray) and functions.ndim):
        raise InputTypeError(
            'functions must be a list of names or rows of coefficients, such as ["exp", [1, 0, 2]]'
        )
    if not 0 < len(functions) <= MOST_FUNCTIONS:
        raise InputValueError(
            f"functions has {len(functions):,} items, and must have 1 to {MOST_FUNCTIONS:,}"
        )
    return tuple(_check_function(f"functions[{number}]", given) for number, given in enumerate(functions))


def _check_function(name: str, given: Any) -> Function:
    if isinstance(given, str):
        if given.lower() not in NAMED:
            raise InputValueError(
                f"{name}={given!r:.60}: expected {', '.join(NAMED)}, or a row of coefficients"
            )
        return given.lower()
    if units_of(name, given):
        raise InputTypeError(f"{name} has a unit, which would be lost. Give plain numbers")
    try:
        row = np.asarray(given)
        if row.ndim != 1 or row.dtype.kind not in "biufcO":
            raise TypeError
        row = row.astype(complex)
    except (TypeError, ValueError, OverflowError):
        raise InputTypeError(
            f"{name}={given!r:.60} is neither a name nor a row of numbers. One polynomial is [[1, 0, 2]]"
        ) from None
    if not 0 < len(row) <= MOST_TERMS or not np.isfinite(row).all():
        raise InputValueError(f"{name} must have 1 to {MOST_TERMS} coefficients, all of them finite")
    return tuple(np.trim_zeros(row, "b").tolist() or [0j])


def _as_product(x: Operand, expansions: Expansions, dtype: DType, output: Output) -> Product:
    """The result's first axis is M, and the last axis of x is N."""
    functions = expansions.functions
    *batch, last = x.axes or (None,)
    numbers = Operand.of("functions", ArraySource(np.arange(len(functions))))
    a = replace(numbers, axes=(*[None] * len(batch), 0, None))
    b = replace(x, axes=(*batch, last, None))
    b = replace(b, view=b.source)  # so that samples reach the pads as numbers
    *lengths, n, _ = b.source.layout.shape
    *names, column, _ = (
        replace(label, name=label.name or f"{output.axis_prefix}axis_{axis}")
        for axis, label in enumerate(b.labels)
    )
    labels = (*names, AxisLabel(f"{output.axis_prefix}function"), column)
    out_axes = (*(axis + 1 for axis in range(len(batch))), 0, len(batch) + 1 if x.axes else None)
    recorded = [f if isinstance(f, str) else digest(list(map(str, f))) for f in functions]
    parameters = {"operation": "series", "functions": recorded}
    return Product(
        a,
        b,
        None,
        1,
        0,
        dtype,
        (*lengths, len(functions), n),
        labels,
        out_axes,
        parameters,
        expansions=expansions,
    )
