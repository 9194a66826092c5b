"""The steps of a view. Each checks its arguments, and wraps the operand's source in one more."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.api.arguments.operands import Opener, with_numbers
from dcgemm.api.arguments.product import check_choice
from dcgemm.core.layout import Axes
from dcgemm.core.options import checked, count
from dcgemm.errors import InputIndexError, InputTypeError, InputValueError
from dcgemm.io import sampling
from dcgemm.io.formats.array import carried
from dcgemm.io.labels import AxisLabel, matched, merged, view_labels
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.elementwise import IsZero, Scaled, as_numbers, unexpanded
from dcgemm.io.views.joining import Merged
from dcgemm.io.views.masked import is_binary
from dcgemm.io.views.presence import presence
from dcgemm.io.views.slicing import Sliced, Split, Squeezed


def indexed(x: Operand, _: Opener, key: Any) -> Operand:
    items = list(key) if isinstance(key, tuple) else [key]
    named = sum(item is not None and item is not ... for item in items)
    if named > len(x.shape) or sum(item is ... for item in items) > 1:
        raise InputIndexError(f"{key!r:.80} has too many indices for a view of shape {x.shape}")
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (len(x.shape) - named)

    (source, conjugate), old = unexpanded(x.stored), iter(zip(x.shape, x.labels, strict=True))
    axis, axes, labels, texts, attrs = 0, list[int | None](), [], [], x.attrs
    for item in items:
        if item is None:
            axes.append(None)
            labels.append(AxisLabel())
            texts.append("None")
            continue
        length, label = next(old)
        picked = _picked(item, length)
        attrs = attrs if picked == range(length) else sampling.sliced(attrs, label.name, picked)
        source = source if picked == range(length) else Sliced(source, axis, picked)
        if isinstance(item, slice):
            axes.append(axis)
            labels.append(label.sliced(item))
            texts.append(f"{picked.start}:{picked.stop if picked.stop >= 0 else ''}:{picked.step}")
            axis += 1
        else:
            source = Squeezed(source, axis)
            texts.append(str(picked.start))
    source = AxesView(source, tuple(axes)) if None in axes else source
    return replace(x, attrs=attrs).through(
        as_numbers(source, conjugate), f"[{','.join(texts)}]", tuple(labels)
    )


def _picked(item: Any, length: int) -> range:
    try:
        if isinstance(item, bool | np.bool_):
            raise TypeError
        picked = range(length)[item if isinstance(item, slice) else operator.index(item)]
    except IndexError:
        raise InputIndexError(f"index {item} is out of range for an axis of length {length}") from None
    except ValueError as error:
        raise InputValueError(f"{item}: {error}") from None
    except TypeError:
        raise InputTypeError(
            f"a view takes integers, slices, ... and None as indices, not {item!r:.60}. "
            "To leave out other elements, scale it by a mask"
        ) from None
    return range(picked, picked + 1) if isinstance(picked, int) else picked or range(0)


def conjugated(x: Operand, _: Opener) -> Operand:
    source, conjugate = unexpanded(x.stored)
    x = replace(x, attrs=sampling.conjugated(x.attrs)) if x.stored.dtype.kind == "c" else x
    return x.through(as_numbers(source, not conjugate), ".conj()")


def transposed(x: Operand, _: Opener, order: Any) -> Operand:
    axes: Axes = tuple(axis_of(x, axis) for axis in order) or x.axes[::-1]
    if len(axes) != len(x.shape) or set(axes) != set(x.axes):
        raise InputValueError(
            f"the order {tuple(order)} must name each of the view's {len(x.shape)} axes once"
        )
    source, conjugate = unexpanded(x.stored)
    step = f".transpose({','.join(map(str, axes))})"
    return x.through(as_numbers(AxesView(source, axes), conjugate), step, view_labels(x.labels, axes))


def split(x: Operand, _: Opener, named: int | str, given: int, remainder: str) -> Operand:
    axis, length = axis_of(x, named), checked("length", given, count)
    rule = check_choice(
        "remainder", remainder, {"error": "refuse an incomplete group", "drop": "leave it out"}
    )
    groups, left = divmod(x.shape[axis], length)
    if left and rule == "error":
        raise InputValueError(
            f"axis {named!r} has length {x.shape[axis]:,}, which leaves {left:,} after groups of {length:,}. "
            'Pass remainder="drop" to leave those out'
        )
    label, (source, conjugate) = x.labels[axis], unexpanded(x.stored)
    two = label.sliced(slice(0, groups * length, length)), AxisLabel(label.name and f"{label.name}_offset")
    labels = (*x.labels[:axis], *two, *x.labels[axis + 1 :])
    x = replace(x, attrs=sampling.without(x.attrs, label.name))
    return x.through(as_numbers(Split(source, axis, length), conjugate), f".split({axis},{length})", labels)


def merge(x: Operand, opener: Opener, given: Any, name: str | None) -> Operand:
    axes = [axis_of(x, axis) for axis in given] if isinstance(given, tuple | list) else []
    if not axes or len(set(axes)) < len(axes):
        raise InputValueError(f"merge takes a tuple of different axes, not {given!r:.60}")
    names, at = [x.labels[axis].name for axis in axes], min(axes)
    rest = [axis for axis in range(len(x.shape)) if axis not in axes]
    if name is None and all(names):
        name = "_".join(map(str, names))
    if name is not None and (not isinstance(name, str) or name in (x.labels[axis].name for axis in rest)):
        raise InputValueError(f"the merged axis cannot be named {name!r}. Give a name that no other axis has")
    if (order := (*rest[:at], *axes, *rest[at:])) != x.axes:
        x = transposed(x, opener, order)
    (source, conjugate), inside = unexpanded(x.stored), slice(at, at + len(axes))
    for axis in reversed(range(at, inside.stop - 1)):
        source = Merged(source, axis)
    labels = (*x.labels[:at], merged(x.labels[inside], x.shape[inside], name), *x.labels[inside.stop :])
    x = replace(x, attrs={**sampling.without(x.attrs, *names), **sampling.spanning([x.attrs], *names, name)})
    return x.through(as_numbers(source, conjugate), f".merge({at},{len(axes)})", labels)


def as_operand(given: Any, x: Operand) -> Any:
    """Give a Python number the precision of `x`, which as in NumPy it does not widen."""
    if type(given) not in (int, float, complex):
        return given
    return np.asarray(
        given, np.result_type(np.finfo(np.result_type(np.float32, x.stored.dtype)).dtype, given)
    )


def scaled(x: Operand, opener: Opener, given: Any) -> Operand:
    weights = with_numbers(opener(as_operand(given, x), "weights"))
    missing = len(x.shape) - len(weights.shape)
    if missing < 0 or any(n not in (1, m) for n, m in zip(weights.shape, x.shape[missing:], strict=True)):
        raise InputValueError(f"weights of shape {weights.shape} do not broadcast to the view's {x.shape}")
    refuse_misaligned(x, weights)

    (source, conjugate), (factors, of_weights) = unexpanded(x.stored), unexpanded(weights.stored)
    factors = as_numbers(beside(x, factors), conjugate != of_weights)  # conj(x)·w = conj(x·conj(w))
    product = Scaled(source, AxesView(factors, (*[None] * missing, *weights.axes)), is_binary(factors))
    x = replace(x, units=x.units + weights.units)
    return joined(x, weights).through(as_numbers(product, conjugate), f".scale({text(weights)})")


def inverted(x: Operand, _: Opener) -> Operand:
    return replace(x, units=()).through(IsZero(x.stored), ".is_zero()")


def present(x: Operand, _: Opener) -> Operand:
    return replace(x, units=()).through(presence(x.stored), ".present()")


def refuse_misaligned(x: Operand, other: Operand) -> None:
    """Their last axes are paired by position, which their names and coordinates must not contradict."""
    names = [label.name for label in x.labels]
    for ours, theirs, length in zip(x.labels[::-1], other.labels[::-1], other.shape[::-1], strict=False):
        if length != 1 and theirs.name and theirs.name != ours.name and theirs.name in names:
            raise InputValueError(
                f"the axis {theirs.name!r} of {other.name} would go with the view's {ours.name!r}, as axes "
                "are paired from the last. Transpose it, or add axes with [..., None]"
            )
        if length != 1:
            matched(f"the view and {other.name}", ours, theirs)


def beside(x: Operand, other: Source) -> Source:
    """A small array goes along to the workers, or the caller would have to read the operand for them."""
    if x.stored.layout.resident or not other.layout.resident:
        return other
    return carried(other)


def joined(x: Operand, other: Operand) -> Operand:
    """Note that `x` now also reads another operand."""
    return replace(x, other_places=(*x.other_places, *other.places))


def text(x: Operand) -> str:
    return f"{x.place or 'array'}{x.steps}"


def axis_of(x: Operand, axis: Any) -> int:
    names = [label.name for label in x.labels]
    if isinstance(axis, str):
        if names.count(axis) != 1:
            raise InputValueError(
                f"{axis!r} does not name one axis of the view, whose names are {tuple(names)}"
            )
        return names.index(axis)
    if not isinstance(axis, int | np.integer) or not -len(names) <= axis < len(names):
        raise InputValueError(f"a view of shape {x.shape} has no axis {axis!r:.40}")
    return int(axis) % len(names)
