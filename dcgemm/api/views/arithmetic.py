"""The steps of a view that do arithmetic. Integers become floating point, and so never wrap."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.api.arguments.operands import Opener, with_numbers
from dcgemm.api.views.steps import as_operand, beside, joined, refuse_misaligned, text
from dcgemm.core.options import checked
from dcgemm.core.units import Units, product_of, quotient
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.labels import AxisLabel, matched
from dcgemm.io.operand import Operand
from dcgemm.io.views.arithmetic import Broadcast, Combined
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.decoded import Mapped


def combined(x: Operand, opener: Opener, function: Callable[..., Any], given: Any, swapped: bool) -> Operand:
    """Make function(x, given), or function(given, x) if they are `swapped`."""
    other = with_numbers(opener(as_operand(given, x), "other operand"))
    try:
        shape = np.broadcast_shapes(x.shape, other.shape)
    except ValueError:
        raise InputValueError(f"the shapes {x.shape} and {other.shape} do not broadcast") from None
    refuse_misaligned(x, other)
    units = _units(function, *(x.units, other.units)[:: -1 if swapped else 1])
    both = [replace(y, axes=(*[None] * (len(shape) - len(y.shape)), *y.axes)) for y in (x, other)]
    labels = [AxisLabel()] * len(shape)
    for y in both:
        for axis, (label, length) in enumerate(zip(y.labels, y.source.layout.shape, strict=True)):
            labels[axis] = (
                matched(f"axis {axis}", labels[axis], label) if length == shape[axis] else labels[axis]
            )

    step = f".{function.__name__}({text(other)}{',swapped' * swapped})"
    if both[0].source.layout.shape != shape == both[1].source.layout.shape:  # the first sets the pace
        both, swapped = both[::-1], not swapped
    first, second = both[0].source, AxesView(beside(both[0], both[1].stored), both[1].axes)
    first = first if first.layout.shape == shape else Broadcast(first, shape)
    source = Combined(first, second, function, np.result_type(np.float32, first.dtype, second.dtype), swapped)
    return replace(joined(x, other), units=units).through(source, step, tuple(labels))


def _units(function: Callable[..., Any], first: Units, second: Units) -> Units:
    if function is np.multiply:
        return first + second
    if function is np.divide:
        return quotient(first, second)
    if first and second and product_of(first) != product_of(second):
        raise InputValueError(
            f"the units {product_of(first)!r} and {product_of(second)!r} cannot be added. Give both in one, "
            "spelt alike"
        )
    return first or second


def part(x: Operand, _: Opener, function: Callable[..., Any]) -> Operand:
    """Take the real or the imaginary part."""
    kind = function(np.zeros(1, x.stored.dtype)).dtype.newbyteorder("=")
    return x.through(Mapped(x.stored, kind, function, ""), f".{function.__name__}")


def converted(x: Operand, _: Opener, given: Any) -> Operand:
    require_numbers("dtype", kind := checked("dtype", given, np.dtype).newbyteorder("="))
    if x.stored.dtype.kind == "c" and kind.kind != "c":
        raise InputTypeError(f"dtype={kind.name!r} would drop the imaginary part. Take its `real` first")
    return (
        x
        if kind == x.stored.dtype
        else x.through(Mapped(x.stored, kind, np.asarray, ""), f".astype({kind.name})")
    )
