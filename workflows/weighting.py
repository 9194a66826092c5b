"""Flags and weights, as factors that broadcast against the data."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dcgemm.core.options import checked, integers
from dcgemm.errors import InputTypeError, InputValueError

from .named import Axes, Named, named, stored
from .workflow import Workflow


def factors_of(
    workflow: Workflow,
    data: Named,
    flags: Any,
    weights: Any,
    axes: Axes,
    exclude: Any,
    receiver: str = "antenna",
) -> list[Named]:
    """`axes` are those of the flags and of the weights. `exclude` lists indices along `receiver`."""
    factors = workflow.absence(data)
    for name, given in (("flags", flags), ("weights", weights)):
        if given is not None:
            view = workflow.open(name, given)
            if view.dtype.kind == "c":
                raise InputTypeError(f"{name} is complex. Expected real numbers")
            # Stored names that the caller has replaced in the data are replaced here too.
            own = data.axes if axes is None and all(view.dims) and view.dims == data.values.dims else axes
            factor = named(name, view, own, "weight_axes", data.axes)
            factor.require_fit(name, data.sizes)
            factors.append(Named(~view, factor.axes) if name == "flags" else factor)
    if exclude is not None and (indices := checked("exclude", exclude, integers)):
        count = data.sizes[receiver]
        if not 0 <= min(indices) <= max(indices) < count:
            raise InputValueError(f"exclude={exclude!r}: the {receiver}s are numbered 0 to {count - 1}")
        kept = np.isin(np.arange(count), indices, invert=True)
        factors.append(Named(workflow.open("exclude", kept), (receiver,)))
    return factors


def combined(factors: Sequence[Named], sizes: Mapping[str, int]) -> Named:
    """Their product, with no axis that none of them varies along."""
    varying = {axis: n for axis, n in sizes.items() if any(f.sizes.get(axis, 1) > 1 for f in factors)}
    axes = tuple(sizes)
    shape = tuple(varying.get(axis, 1) for axis in axes)
    # A stored factor comes first if it can, so that the planner goes by its chunks.
    full = next((factor for factor in factors if factor.along(*axes).shape == shape), None)
    base = Named(full.along(*axes), axes) if full else stored(np.broadcast_to(True, shape), axes)
    return functools.reduce(Named.scaled, (factor for factor in factors if factor is not full), base)


def described(factors: Sequence[Named]) -> list[Any]:
    """What the call's record must say of them, beyond the stored arrays' fingerprints."""
    return [list(factor.axes) for factor in factors]
