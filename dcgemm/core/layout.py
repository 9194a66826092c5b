"""How an array is stored, which is all that a planner knows of it."""

import math
from dataclasses import dataclass, replace

from dcgemm.core.region import Shape

Axes = tuple[int | None, ...]
"""For each axis of a view, the stored axis that it shows, or None for a new one of length 1."""


@dataclass(frozen=True)
class Layout:
    """How an array is stored, and what it costs to read or write."""

    shape: Shape
    itemsize: int
    unit: Shape  # the chunk or shard; for an `exact` array, the least that is worth a request
    byte_seconds: float  # of a core, per decoded byte
    unit_seconds: float = 0  # of a core, per unit
    latency: float = 0  # the wait for a request
    units_per_request: int = 1
    scratch: int = 0  # bytes that one reader or writer needs
    exact: bool = False  # any region moves without the rest of its units
    resident: bool = False  # lives in the caller's process
    skewed: frozenset[int] = frozenset()  # axes of a view on which units do not begin at multiples of `unit`
    stored_ratio: float = 1  # bytes decoded for each that a unit shows: a view may drop some, or widen them

    @property
    def unit_bytes(self) -> int:
        return round(math.prod(self.unit) * self.itemsize * self.stored_ratio)

    def viewed(self, axes: Axes) -> "Layout":
        skewed = frozenset(position for position, axis in enumerate(axes) if axis in self.skewed)
        return replace(
            self, shape=view_shape(self.shape, axes), unit=view_shape(self.unit, axes), skewed=skewed
        )

    def with_axis(self, axis: int, *new: tuple[int, int, bool]) -> "Layout":
        """Replace one axis by any number of new ones, each given as (length, unit, skewed)."""
        old = [(length, self.unit[at], at in self.skewed) for at, length in enumerate(self.shape)]
        axes = [*old[:axis], *new, *old[axis + 1 :]]
        shape, unit = (tuple(described[field] for described in axes) for field in (0, 1))
        ratio = self.stored_ratio * (1 if self.exact else math.prod(self.unit) / math.prod(unit))
        skewed = frozenset(at for at, described in enumerate(axes) if described[2])
        return replace(self, shape=shape, unit=unit, skewed=skewed, stored_ratio=ratio)

    def retyped(self, itemsize: int, scratch: int = 0) -> "Layout":
        """Give the layout of elements of another size, whose conversion takes `scratch` more bytes."""
        ratio = self.stored_ratio * self.itemsize / itemsize
        return replace(self, itemsize=itemsize, stored_ratio=ratio, scratch=self.scratch + scratch)


def view_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis is None else shape[axis] for axis in axes)
