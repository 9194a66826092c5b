"""The attributes that place samples in time and frequency, and how they follow a view.

`sample_rate` and `start_time` describe the axis `time`, and `frequency` and `channel_width` the axis
`channel`, and `threads` the axis `thread`.
Where frames may be missing, `frame_axes` lists the axes that each of them spans whole.
"""

import contextlib
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError

Attributes = Mapping[str, Any]

_OF_AXIS = {
    "time": ("start_time", "sample_rate"),
    "channel": ("frequency", "channel_width"),
    "thread": ("threads",),
}
_COMPARED = "sample_rate", "start_time", "frequency", "channel_width", "sideband"


def later(time: str, seconds: float) -> str:
    """Add to a UTC time in ISO 8601, to the nanosecond. Leap seconds are not counted."""
    whole, fraction = divmod(seconds, 1)
    moment = np.datetime64(time.removesuffix("Z"), "s") + int(whole)
    if not np.datetime64("1900") < moment < np.datetime64("2200"):  # nanoseconds would wrap
        raise ValueError("expected a time between 1900 and 2200")
    return str(np.datetime64(time.removesuffix("Z"), "ns") + int(whole) * 10**9 + round(fraction * 1e9))


def seconds_between(first: str, second: str) -> float:
    return float((np.datetime64(later(second, 0)) - np.datetime64(later(first, 0))).astype(int)) / 1e9


def sliced(attrs: Attributes, axis: str | None, picked: range) -> Attributes:
    """Describe the same samples after some indices are picked. What cannot be worked out is left out."""
    found = dict(without(attrs, axis))
    if axis == "time" and picked.step > 0:
        if rate := _number(attrs, "sample_rate"):
            found["sample_rate"] = rate / picked.step
        with contextlib.suppress(KeyError, ValueError, AttributeError, ZeroDivisionError):
            found["start_time"] = later(attrs["start_time"], picked.start and picked.start / rate)
    elif axis == "channel":
        if not (width := _number(attrs, "channel_width")):
            return attrs
        found["channel_width"] = width * picked.step
        if isinstance(attrs.get("frequency"), numbers.Real):
            found["frequency"] = attrs["frequency"] + width * picked.start
    elif axis == "thread":
        with contextlib.suppress(LookupError, TypeError):
            found["threads"] = [attrs["threads"][at] for at in picked]
    return found


def conjugated(attrs: Attributes) -> Attributes:
    """The conjugates of complex samples have the inverted spectrum."""
    other = {"upper": "lower", "lower": "upper"}.get(str(attrs.get("sideband")))
    return {**attrs, "sideband": other} if other else attrs


def without(attrs: Attributes, *axes: str | None) -> Attributes:
    """Leave out what describes these axes."""
    keys = {key for axis in axes for key in _OF_AXIS.get(str(axis), ())}
    return {key: value for key, value in attrs.items() if key not in keys}


def joined(parts: Sequence[tuple[str, Attributes, int]], axis: str | None) -> Attributes:
    """Describe operands that follow one another along an axis. Each has a name, attributes and a length."""
    (first_name, first, _), varying = parts[0], _OF_AXIS.get(str(axis), (None,))[0]
    found = {
        key: x
        for key, x in first.items()
        if all(key in p and np.array_equal(x, p[key]) for _, p, _ in parts[1:])
    }
    if _number(first, "sample_rate"):
        for key, (name, attrs, _) in itertools.product(_COMPARED, parts):
            if (
                key != varying
                and key in first
                and key in attrs
                and not np.array_equal(first[key], attrs[key])
            ):
                raise InputValueError(
                    f"{name} has the {key} {attrs[key]}, but {first_name} has {first[key]}. Slice them to "
                    "agree"
                )
    if axis == "thread" and all(isinstance(attrs.get("threads"), list) for _, attrs, _ in parts):
        found["threads"] = [thread for _, attrs, _ in parts for thread in attrs["threads"]]
    elif varying:
        found.pop(varying, None)
        if varying in first and all(_follows(*pair, varying, axis) for pair in itertools.pairwise(parts)):
            found[varying] = first[varying]
    return found | spanning([attrs for _, attrs, _ in parts], axis)


def spanning(parts: Sequence[Attributes], *cut: str | None) -> dict[str, Any]:
    """Give the `frame_axes` that all of these have, but for the axes that are `cut`."""
    given = [attrs["frame_axes"] for attrs in parts if "frame_axes" in attrs]
    kept = [axis for axis in given[0] if axis not in cut and all(axis in x for x in given)] if given else None
    return {} if kept is None else {"frame_axes": kept}


def _follows(before: Any, after: Any, key: str, axis: str | None) -> bool:
    (_, attrs, length), given = before, after[1].get(key)
    expected = sliced(attrs, axis, range(length, length + 1)).get(key)
    if axis == "time":
        with contextlib.suppress(ValueError, AttributeError):
            return abs(seconds_between(expected, given)) < max(0.5 / attrs["sample_rate"], 2e-9)  # type: ignore[arg-type]
        return False
    return (
        isinstance(given, numbers.Real)
        and isinstance(expected, numbers.Real)
        and math.isclose(given, expected, rel_tol=1e-12)
    )


def _number(attrs: Attributes, key: str) -> float:
    value = attrs.get(key)
    return float(value) if isinstance(value, numbers.Real) else 0
