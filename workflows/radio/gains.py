"""The antennas' complex gains, by which voltages are divided."""

import itertools
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError

from ..named import Axes, Named, named, stored
from ..workflow import Workflow

_BYTES = 64  # for each gain, while its reciprocal is made


def gain_factors(workflow: Workflow, given: Any, axes: Axes, x: Named) -> tuple[Named, list[Named]]:
    """Give the reciprocals, and the flags of gains that are zero or not finite, if there are any."""
    view, sizes = workflow.open("gains", given), x.others("time")
    if _BYTES * np.prod(view.shape) > workflow.budget:
        raise InputValueError(f"gains of shape {view.shape} need a larger budget. Raise memory")
    fitting = [
        order
        for order in itertools.permutations(("antenna", "channel", "polarisation"), view.ndim)
        if "antenna" in order
        and all(n in _lengths(axis, sizes) for axis, n in zip(order, view.shape, strict=True))
    ]
    # Of several orders that fit, only that of the manual is taken without being named.
    usual = [
        order
        for order in fitting
        if len(fitting) == 1 or (order[0] == "antenna" and list(order) == sorted(order))
    ]
    gains = named("gains", view, axes, "gain_axes", *(usual if len(usual) == 1 else ()))
    counted_together = "subchannel" in sizes and "subchannel" not in gains.axes
    if counted_together and gains.sizes.get("channel") == _lengths("channel", sizes)[1]:
        gains = gains.split("channel", sizes["subchannel"], "subchannel")
    gains.require_fit("gains", sizes)
    with np.errstate(all="ignore"):
        reciprocals = (1 / np.asarray(gains.values, complex)).astype(
            np.result_type(x.values.dtype, np.complex64)
        )
    alive = np.isfinite(reciprocals) & (reciprocals != 0)
    return stored(np.where(alive, reciprocals, 0), gains.axes), [] if alive.all() else [
        stored(alive, gains.axes)
    ]


def _lengths(axis: str, sizes: dict[str, int]) -> tuple[int, ...]:
    """Give those that an axis of gains may have. Channels may be counted with their subchannels."""
    length = sizes.get(axis, 0)
    return (length, length * sizes.get("subchannel", 1)) if axis == "channel" else (length,)
