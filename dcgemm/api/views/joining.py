"""One operand from many."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dcgemm.api.arguments.operands import Opener, WithCoordinates, with_numbers
from dcgemm.api.types import OperandLike, PathLike
from dcgemm.api.views.remembering import remembering
from dcgemm.api.views.steps import axis_of, indexed, text
from dcgemm.api.views.view import View, anchored, view_of
from dcgemm.core.units import product_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io import sampling
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.formats.files import expand
from dcgemm.io.labels import AxisLabel, end_to_end, matched
from dcgemm.io.operand import Operand
from dcgemm.io.views.decoded import cast
from dcgemm.io.views.elementwise import as_numbers, unexpanded
from dcgemm.io.views.joining import concatenated


def concatenate(
    operands: "Iterable[OperandLike] | PathLike",
    axis: int | str = 0,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Make a lazy view of operands that follow one another along an axis.

    Parameters
    ----------
    operands
        Dense operands, or a pattern such as "day-*.nc/tas", which is sorted by the numbers in the names.
        They must agree in their other lengths, their names, their other coordinates and their unit.
    axis
        The axis, by number or by name.
    storage_options
        The options of fsspec for URLs.

    Returns
    -------
    View
        The whole.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> np.asarray(dcgemm.concatenate([[1, 2], [3]], 0)).tolist()
    [1, 2, 3]
    """
    return view_of(remembering(partial(_concatenated, _listed(operands), axis)), storage_options)


def stack(
    operands: "Iterable[OperandLike] | PathLike",
    axis: int | str = 0,
    *,
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Make a lazy view of operands of one shape, side by side along a new axis.

    Parameters
    ----------
    operands
        Dense operands or a pattern, as for `concatenate`. Recordings must agree in time and frequency.
    axis
        The place of the new axis, or its name if it is to come first.
    name
        The name of the new axis.
    storage_options
        The options of fsspec for URLs.

    Returns
    -------
    View
        The stack.

    Examples
    --------
    >>> import dcgemm
    >>> view = dcgemm.stack([[1, 2, 3], [4, 5, 6]], 1, name="antenna")
    >>> view.shape, view.dims
    ((3, 2), (None, 'antenna'))
    """
    if isinstance(axis, str) and name is not None:
        raise InputValueError(f"axis={axis!r} is the new axis's name already. Give a number with name")
    place = (0, axis) if isinstance(axis, str) else (axis, name)
    return view_of(remembering(partial(_stacked, _listed(operands), *place)), storage_options)


def _listed(operands: Any) -> list[Any]:
    if isinstance(operands, str | os.PathLike):
        operands = expand(os.fspath(operands))
    if not isinstance(operands, Iterable) or hasattr(operands, "shape"):
        raise InputTypeError(f"expected a list of operands or a pattern, not a {type(operands).__name__}")
    if not (listed := [*map(anchored, operands)]):
        raise InputValueError("the list of operands is empty")
    return listed


def _opened(given: Sequence[Any], opener: Opener) -> list[Operand]:
    return [with_numbers(opener(WithCoordinates(x), f"part {number}")) for number, x in enumerate(given)]


def _concatenated(given: Sequence[Any], axis: int | str, opener: Opener) -> Operand:
    parts = _opened(given, opener)
    return _joined(opener.name, parts, axis_of(parts[0], axis))


def _stacked(given: Sequence[Any], axis: int, name: str | None, opener: Opener) -> Operand:
    parts = _opened(given, opener)
    first, ndim = parts[0], len(parts[0].shape)
    if not isinstance(axis, int | np.integer) or not -ndim - 1 <= axis <= ndim:
        raise InputValueError(f"operands of shape {first.shape} cannot be stacked along axis {axis!r:.40}")
    if name is not None and (not isinstance(name, str) or name in (label.name for label in first.labels)):
        raise InputValueError(f"the new axis cannot be named {name!r}. To lengthen an axis, use concatenate")
    for part in parts:
        _require(part.shape == first.shape, part, first, "shape", part.shape, first.shape)
    at = int(axis) % (ndim + 1)
    widened = [indexed(x, opener, (*[slice(None)] * at, None)) for x in parts]
    named = [
        replace(x, stored_labels=(*x.labels[:at], AxisLabel(name), *x.labels[at + 1 :])) for x in widened
    ]
    return _joined(opener.name, named, at)


def _joined(name: str, parts: Sequence[Operand], axis: int) -> Operand:
    first, labels = parts[0], list(parts[0].labels)
    for part in parts[1:]:
        others = [(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in (part, first)]
        _require(others[0] == others[1], part, first, "shape", part.shape, first.shape)
        _require(part.units == first.units, part, first, "unit", *map(product_of, (part.units, first.units)))
        for at, label in enumerate(part.labels):
            both = label.name, labels[at].name
            _require(not all(both) or both[0] == both[1], part, first, f"name of axis {at}", *both)
            if at != axis:
                labels[at] = matched(f"{_name(first)} and {_name(part)}", labels[at], label)
    labels[axis] = end_to_end([(_name(part), part.labels[axis]) for part in parts])
    attrs = sampling.joined([(_name(x), x.attrs, x.shape[axis]) for x in parts], labels[axis].name)

    sources, conjugates = zip(*(unexpanded(part.stored) for part in parts), strict=True)
    if len({source.dtype.newbyteorder("=") for source in sources}) > 1 or len(set(conjugates)) > 1:
        dtype = functools.reduce(np.promote_types, {part.stored.dtype for part in parts}).newbyteorder("=")
        sources, conjugates = tuple(cast(part.stored, dtype) for part in parts), (False,)
    source = as_numbers(concatenated(sources, axis), conjugates[0])
    step = f"{first.steps}.concatenate({len(parts)},{axis},{digest([*map(text, parts)])[:16]})"
    return replace(
        Operand.of(name, source, first.place, step),
        stored_labels=tuple(labels),
        other_places=tuple(dict.fromkeys(place for x in parts for place in x.places if place != first.place)),
        units=first.units,
        attrs=attrs,
        format=first.format,
    )


def _require(agrees: bool, part: Operand, first: Operand, field: str, theirs: Any, ours: Any) -> None:
    if not agrees:
        raise InputValueError(f"{_name(part)} has the {field} {theirs!r}, but {_name(first)} has {ours!r}")


def _name(part: Operand) -> str:
    return f"{part.name} ({part.place})" if part.place else part.name
