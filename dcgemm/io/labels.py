"""Names and coordinates of axes, on their way from the operands to the result."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dcgemm.core.layout import Axes
from dcgemm.errors import InputValueError
from dcgemm.io.zarr.coordinates import Coordinates


@dataclass(frozen=True)
class AxisLabel:
    name: str | None = None
    index: Any = None  # the axis's own coordinate, an xarray.Variable
    others: Mapping[Any, Any] = field(default_factory=dict)  # further coordinates along it

    @property
    def is_default(self) -> bool:
        return self.index is None and not self.others and (not self.name or _is_default(self.name))

    def sliced(self, span: slice) -> "AxisLabel":
        index = None if self.index is None else self.index[span]
        return AxisLabel(self.name, index, {name: along[span] for name, along in self.others.items()})


Labels = tuple[AxisLabel, ...]

MATRIX_AXES = "row", "column"


def labels_of(array: Any) -> Labels:
    """Find the names and coordinates of an xarray.DataArray's axes."""
    if spanning := [str(name) for name, c in array.coords.items() if c.ndim > 1]:
        warnings.warn(
            f"the coordinates {', '.join(spanning)} span several axes, so the result will not have them. "
            "Drop them with drop_vars, and assign them to the result",
            stacklevel=1,
        )
    along = {
        dim: {name: c.variable for name, c in array.coords.items() if c.dims == (dim,)} for dim in array.dims
    }
    return tuple(AxisLabel(str(dim), along[dim].pop(dim, None), along[dim]) for dim in array.dims)


def labels_from(dims: Sequence[str | None], found: Coordinates) -> Labels:
    """Make the labels from which `coordinates` gives these."""
    if not found:
        return tuple(map(AxisLabel, dims))
    import xarray  # the caller has it, or there would be no coordinates

    along = [{name: xarray.Variable(*c) for name, c in found.items() if c[0] == dim} for dim in dims]
    return tuple(AxisLabel(dim, own.pop(str(dim), None), own) for dim, own in zip(dims, along, strict=True))


def _is_default(name: str) -> bool:
    """Tell whether a name is one that dcgemm or xarray gives to an axis that has none."""
    return bool(re.search(r"(^|_)(row|column|(batch|axis|dim)_\d+)(_\d+)?$", name))


def differ(first: str | None, second: str | None) -> bool:
    """Tell whether two names stand for different things. `antenna` and `antenna_2` do not."""
    if not first or not second or _is_default(first) or _is_default(second):
        return False
    return not first.startswith(second) and not second.startswith(first)


def view_labels(labels: Labels, axes: Axes) -> Labels:
    return tuple(AxisLabel() if axis is None else labels[axis] for axis in axes)


def matched(what: str, first: AxisLabel, second: AxisLabel) -> AxisLabel:
    """The label of two axes that are paired by position, which is wrong if their coordinates differ."""
    if first.index is not None and second.index is not None:
        x, y = first.index.values, second.index.values
        if not np.array_equal(x, y, equal_nan=x.dtype.kind == y.dtype.kind == "f"):
            raise InputValueError(
                f"the coordinates of {what} disagree ({first.name!r}: {x[:3]}…, {second.name!r}: {y[:3]}…). "
                "Align the operands first, with xarray.align or reindex"
            )
    index = second.index if first.index is None else first.index
    # A result that comes back as `c` has the operands' coordinates under new names.
    new = {
        name: variable
        for name, variable in second.others.items()
        if not any(np.array_equal(variable.values, known.values) for known in first.others.values())
    }
    return AxisLabel(first.name or second.name, index, {**new, **first.others})


def end_to_end(parts: Sequence[tuple[str, AxisLabel]]) -> AxisLabel:
    """Label an axis that is joined from those of several operands, each given with its name."""
    along = [{None: label.index, **label.others} for _, label in parts]
    found = {}
    for key in {key: None for each in along for key, variable in each.items() if variable is not None}:
        for (name, label), each in zip(parts, along, strict=True):
            if each.get(key) is None:
                raise InputValueError(f"{name} lacks the coordinate {key or label.name!r}, which others have")
            if each[key].attrs.get("units") != along[0][key].attrs.get("units"):
                raise InputValueError(f"{name} has other units of {key or label.name!r} than {parts[0][0]}")
        variables = [each[key].to_base_variable() for each in along]
        found[key] = variables[0].concat(variables, variables[0].dims[0])
    return AxisLabel(
        next((label.name for _, label in parts if label.name), None), found.pop(None, None), found
    )


def merged(labels: Labels, shape: Sequence[int], name: str | None) -> AxisLabel:
    """Label the axis that several make. Their coordinates run along it, as after xarray's `stack`."""
    others = {}
    for axis, label in enumerate(labels):
        for key, variable in {label.name: label.index, **label.others}.items():
            if variable is not None:
                values = np.tile(
                    variable.values.repeat(math.prod(shape[axis + 1 :])), math.prod(shape[:axis])
                )
                others[key] = type(variable.to_base_variable())(str(name), values, variable.attrs)
    return AxisLabel(name, others.pop(name, None), others)


def refuse_swapped(what: str, first: Labels, second: Labels) -> None:
    """Axes are paired by position, which cannot be meant if two of them have changed places."""
    pairs = {(x.name, y.name) for x, y in zip(first, second, strict=True) if x.name and y.name}
    for x, y in sorted(pairs):
        # Our own names for the last two axes say nothing of what they hold.
        if x != y and (y, x) in pairs and not f"{x}".endswith(MATRIX_AXES):
            raise InputValueError(f"{what} have the axes {x!r} and {y!r} in opposite order. Transpose one")


def name_axes(labels: Labels, defaults: Sequence[str], dims: Sequence[str] | None) -> tuple[str, ...]:
    """A different name for each axis: the second `antenna` becomes `antenna_2`."""
    if dims is not None:
        if len(dims) != len(labels):
            raise InputValueError(
                f"dims={tuple(dims)} needs one name for each of the result's {len(labels)} axes"
            )
        return tuple(dims)
    names: list[str] = []
    for label, default in zip(labels, defaults, strict=True):
        names.append(_unused(label.name or default, names))
    return tuple(names)


def coordinates(labels: Labels, dims: Sequence[str]) -> dict[str, tuple[str, Any, Any]]:
    """As xarray takes them: name → (axis, values, attributes)."""
    found = {}
    for label, dim in zip(labels, dims, strict=True):
        # A stacked index holds tuples, which cannot be stored. Its levels are among the others.
        if label.index is not None and not any(isinstance(x, tuple) for x in label.index.values[:1]):
            found[dim] = dim, label.index.values, label.index.attrs
        for name, variable in label.others.items():
            found[_unused(str(name), [*dims, *found])] = dim, variable.values, variable.attrs
    return found


def as_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn NumPy's values into Python's, and anything else that JSON lacks into text."""
    text = json.dumps(dict(attributes), default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return dict(json.loads(text, parse_constant=str))


def _unused(name: str, taken: Sequence[str]) -> str:
    candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
