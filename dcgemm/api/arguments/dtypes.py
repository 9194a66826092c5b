"""The rules for types and scalars."""

import cmath
import operator
from typing import Any

import numpy as np

from dcgemm.core.arrays import COMPUTE_TYPES, DType
from dcgemm.core.options import checked
from dcgemm.core.region import Shape
from dcgemm.errors import InputTypeError, InputValueError


def require_numbers(name: str, dtype: DType) -> None:
    if dtype.kind not in "biufc":
        raise InputTypeError(f"{name} holds {dtype}, not numbers")


def require_signed(name: str, dtype: DType) -> None:
    """Refuse unsigned samples, which have an offset that nothing has stated."""
    if dtype.kind not in "if":
        remedy = ". State the code of zero as offset" * (dtype.kind == "u")
        raise InputTypeError(
            f"{name} holds {dtype}, but the parts of samples are signed integers or floats{remedy}"
        )


def scalar(name: str, value: Any) -> complex:
    try:
        if isinstance(value, str | bytes) or np.ndim(value) or np.ma.is_masked(value):
            raise TypeError
        return complex(value)
    except (TypeError, ValueError, OverflowError):
        raise InputTypeError(f"{name} must be a number, not {value!r:.60}") from None


def check_in_range(name: str, value: complex, dtype: DType) -> None:
    if cmath.isfinite(value) and max(abs(value.real), abs(value.imag)) > float(np.finfo(dtype).max):
        raise InputValueError(f"{name} is too large for {dtype} arithmetic. Pass a wider dtype")


def result_dtype(read: list[DType], scalars: list[complex], wanted: Any) -> DType:
    """The type of the arithmetic and of the result."""
    dtype = np.result_type(np.float32, *read)
    if any(value.imag for value in scalars):
        dtype = np.result_type(dtype, np.complex64)
    supported = ", ".join(known.name for known in COMPUTE_TYPES)
    if wanted is None:
        if dtype not in COMPUTE_TYPES:
            raise InputTypeError(
                f"the operands need {dtype} arithmetic. Pass dtype= to round them to one of {supported}"
            )
        return dtype
    try:
        chosen: DType = np.dtype(wanted).newbyteorder("=")
    except (TypeError, ValueError):
        raise InputTypeError(f"dtype={wanted!r} is not a type; use one of {supported}") from None
    if chosen not in COMPUTE_TYPES:
        raise InputTypeError(f"dtype={chosen.name!r} is not supported; use one of {supported}")
    if dtype.kind == "c" and chosen.kind != "c":
        raise InputTypeError(
            f"dtype={chosen.name!r} would drop the imaginary part; use complex64 or complex128"
        )
    return chosen


def complex_type(given: Any) -> DType:
    dtype: DType = checked("dtype", given, np.dtype)
    if dtype not in (np.complex64, np.complex128):
        raise InputTypeError(f"dtype={given!r}: expected complex64 or complex128")
    return dtype


def levels_of(given: Any) -> tuple[float, ...]:
    """Check the values of the codes of 1, 2, 4 or 8 bits."""
    levels = tuple(map(float, given))
    if len(levels) not in (2, 4, 16, 256) or not all(abs(level) < 1e38 for level in levels):
        raise ValueError("expected 2, 4, 16 or 256 finite numbers, one for each code")
    return levels


def lengths(shape: Any) -> Shape:
    """Check a shape."""
    found = tuple(map(operator.index, np.atleast_1d(shape)))
    if min(found, default=0) < 0:
        raise ValueError("expected no negative length")
    return found
