"""Arrays whose axes are known by name, so that their stored order does not matter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import dcgemm
from dcgemm.errors import InputValueError

Array = NDArray[Any]
Block = tuple[slice, ...]
Axes = str | Sequence[str] | None

BLOCK_BYTES = 2 << 20

_RANKS = {"slice": -2, "time": -1, "channel": 1, "subchannel": 2, "polarisation": 3}
_SPELLINGS = {
    "ant": "antenna",
    "chan": "channel",
    "freq": "channel",
    "frequency": "channel",
    "pol": "polarisation",
    "polarization": "polarisation",
}


@dataclass(frozen=True, eq=False)
class Named:
    """A view or a NumPy array. An axis that it lacks, or that has length 1, broadcasts."""

    values: Any
    axes: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.values.shape, strict=True))

    def others(self, *axes: str) -> dict[str, int]:
        """The sizes of all but these, in the order that results have."""
        ordered = sorted(self.axes, key=lambda axis: _RANKS.get(axis, 0))
        return {axis: self.sizes[axis] for axis in ordered if axis not in axes}

    def along(self, *axes: str) -> Any:
        """The values, with these axes in this order."""
        turned = self.values.transpose(*(self.axes.index(axis) for axis in axes if axis in self.axes))
        return turned[(*(slice(None) if axis in self.axes else None for axis in axes), ...)]

    def read(self, axes: Sequence[str], block: Block = ()) -> Array:
        """A block of the leading `axes`, with all of the others."""
        values = self.along(*axes)
        parts = (part if n > 1 else slice(None) for part, n in zip(block, values.shape, strict=False))
        return np.asarray(values[(*parts, ...)])

    def renamed(self, **names: str) -> "Named":
        return Named(self.values, tuple(names.get(axis, axis) for axis in self.axes))

    def scaled(self, factor: "Named") -> "Named":
        return Named(self.values.scale(factor.along(*self.axes)), self.axes)

    def split(self, axis: str, length: int, inner: str) -> "Named":
        """Runs of `length` along `axis` become the axis `inner`. A last, short run is dropped."""
        if self.sizes.get(axis, 1) == 1:
            return self
        at = self.axes.index(axis)
        axes = (*self.axes[: at + 1], inner, *self.axes[at + 1 :])
        return Named(self.values.split(at, length, remainder="drop"), axes)

    def require(self, name: str, needed: Sequence[str], reserved: Sequence[str] = ()) -> None:
        """`reserved` are the names that the workflow gives to new axes and arrays."""
        found = f"{name} has the axes {self.sizes}"
        if absent := [axis for axis in needed if axis not in self.axes]:
            raise InputValueError(f"{found}, but none is {absent[0]!r}. Name them in order, with axes")
        if taken := [axis for axis in self.axes if axis in reserved]:
            raise InputValueError(
                f"{found}, but the result needs the name {taken[0]!r}. Rename it, with axes"
            )
        if 0 in self.values.shape:
            raise InputValueError(f"{found}, and so is empty")

    def require_fit(self, name: str, sizes: Mapping[str, int]) -> None:
        if any(axis not in sizes or n not in (1, sizes[axis]) for axis, n in self.sizes.items()):
            raise InputValueError(f"{name} has the axes {self.sizes}, which do not fit the data's {sizes}")


def named(name: str, view: dcgemm.View, axes: Axes, keyword: str, *usual: Sequence[str]) -> Named:
    """By the caller's `axes`, else the stored names, else the one of the `usual` orders that fits."""
    if axes is None:
        fitting = (order for order in usual if len(order) == view.ndim)
        axes = list(map(str, view.dims)) if all(view.dims) else next(fitting, None)
    if axes is None:
        raise InputValueError(f"{name} has the shape {view.shape}. Name its axes in order, with {keyword}")
    names = axis_names(axes)
    if len(names) != view.ndim or len(set(names)) < len(names):
        raise InputValueError(
            f"{keyword}={','.join(names)!r}: {name} needs a different name for each axis of {view.shape}"
        )
    return Named(view, names)


def axis_names(axes: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(map(_spelled, axes.replace(",", " ").split() if isinstance(axes, str) else axes))


def stored(array: Any, axes: Sequence[str]) -> Named:
    return Named(dcgemm.open(array), tuple(axes))


def block_shape(shape: Sequence[int], item_bytes: int) -> tuple[int, ...]:
    """Whole trailing axes first, and equal parts of the axis that is cut."""
    room, extents = BLOCK_BYTES // item_bytes, []
    for length in reversed(shape):
        parts = -(-length // max(room, 1))
        extents.append(-(-length // parts))
        room //= length
    return tuple(reversed(extents))


def first(axes: Sequence[str], *but: str) -> Block:
    """The block with the first index of each axis, and all of those named."""
    return tuple(slice(None if axis in but else 1) for axis in axes)


def _spelled(name: str) -> str:
    stem = str(name).lower().removesuffix("_2")
    return _SPELLINGS.get(stem, stem) + str(name)[len(stem) :]
