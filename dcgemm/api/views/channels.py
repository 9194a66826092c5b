"""The step of a view that is a filter bank."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.signal

from dcgemm.algorithms.channels import Channelised, Delays, Touched
from dcgemm.api.arguments.operands import Opener
from dcgemm.api.views.steps import axis_of
from dcgemm.core.arrays import Array
from dcgemm.core.options import checked, count
from dcgemm.core.region import Shape
from dcgemm.core.units import plain
from dcgemm.errors import InputValueError
from dcgemm.io import sampling
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.views.elementwise import unexpanded

_MOST_TAPS, _LONGEST_WINDOW = 256, 1 << 26
_LONGEST_DELAY = 2.0**40


def channelised(
    x: Operand, _: Opener, named: int | str, given: Any, given_taps: Any, window: Any, *tracking: Any
) -> Operand:
    axis, length, taps = (
        axis_of(x, named),
        checked("length", given, count),
        checked("taps", given_taps, count),
    )
    if taps > _MOST_TAPS or taps * length > _LONGEST_WINDOW:
        raise InputValueError(
            f"the limits of a filter bank are {_MOST_TAPS} taps and {_LONGEST_WINDOW:,} samples"
        )
    if x.shape[axis] < taps * length:
        raise InputValueError(
            f"a spectrum takes {taps * length:,} samples, but axis {named!r} has {x.shape[axis]:,}"
        )
    if "subchannel" in (label.name for label in x.labels):
        raise InputValueError("the view has an axis 'subchannel' already. Merge it with its channels first")
    if x.stored.dtype.kind not in "bc" and length < 2:
        raise InputValueError("real samples give length // 2 channels, so length must be 2 or more")
    (samples, conjugate), weights = unexpanded(x.stored), _window(window, length, taps)
    arguments = x.stored if conjugate else samples, axis, length, taps, _delays(x.shape, axis, *tracking)
    source = Touched(*arguments) if x.stored.dtype == bool else Channelised(*arguments, weights)

    label, starts = x.labels[axis], range(0, source.layout.shape[axis] * length, length)
    two = label.sliced(slice(0, starts.stop, length)), AxisLabel("subchannel")
    x = replace(x, attrs=sampling.without(sampling.sliced(x.attrs, label.name, starts), "channel"))
    return x.through(
        source, f".channelise({axis},{length},{taps})", (*x.labels[:axis], *two, *x.labels[axis + 1 :])
    )


def _window(window: Any, length: int, taps: int) -> Array:
    size = taps * length
    if window is None and taps == 1:
        return np.ones(size)
    if (
        window is None
        or isinstance(window, str)
        or (isinstance(window, tuple) and window and isinstance(window[0], str))
    ):
        taper = checked(
            "window", window or "hamming", lambda name: scipy.signal.get_window(name, size, False)
        )
        return np.asarray(taper * np.sinc((np.arange(size) - size / 2) / length))
    if (weights := _reals("window", window)).shape not in ((size,), (taps, length)):
        raise InputValueError(
            f"window has the shape {weights.shape}, but {taps} taps of {length} need ({size},)"
        )
    return weights.ravel()


def _delays(shape: Shape, axis: int, given: Any, given_times: Any, given_carrier: Any) -> Delays | None:
    if given is None:
        if given_times is not None or np.any(given_carrier):
            raise InputValueError("times and carrier concern delays, which are not given")
        return None
    times = _reals("times", [0] if given_times is None else given_times)
    if times.ndim != 1 or not times.size or (np.diff(times) <= 0).any():
        raise InputValueError("times must be a list of indices that rise")
    found = []
    for name, values, knots in ("delays", given, len(times)), ("carrier", given_carrier, 1):
        array, wanted = _reals(name, values), (*shape[:axis], knots, *shape[axis + 1 :])
        array = array[(*[None] * (len(shape) - array.ndim), ...)]
        fits = array.ndim == len(shape) and all(n in (1, m) for n, m in zip(array.shape, wanted, strict=True))
        if not fits or array.shape[axis] != knots:
            raise InputValueError(f"{name} of shape {np.shape(values)} must broadcast to {wanted}")
        found.append(np.moveaxis(array, axis, 0))
    if abs(found[0]).max() > _LONGEST_DELAY:
        raise InputValueError(f"delays are in samples, and their limit is {_LONGEST_DELAY:g}")
    return Delays(found[0], times, found[1])


def _reals(name: str, given: Any) -> Array:
    values: Array = checked(name, plain(name, given), lambda x: x.astype(float, casting="same_kind"))
    if not np.isfinite(values).all():
        raise InputValueError(f"{name} has NaN or infinity")
    return values
