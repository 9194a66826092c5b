"""A product, stated by its sizes alone."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.spec.arrays import DType, flops_per_term
from dcgemm.spec.diagonal import lower_count
from dcgemm.spec.region import Region, Shape, ceil_div, size_of, whole
from dcgemm.spec.resources import Side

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
        """With any number of (length, unit, skewed) in place of one axis."""
        old = [(length, self.unit[at], at in self.skewed) for at, length in enumerate(self.shape)]
        axes = [*old[:axis], *new, *old[axis + 1 :]]
        shape, unit = (tuple(described[field] for described in axes) for field in (0, 1))
        ratio = self.stored_ratio * (1 if self.exact else math.prod(self.unit) / math.prod(unit))
        skewed = frozenset(at for at, described in enumerate(axes) if described[2])
        return replace(self, shape=shape, unit=unit, skewed=skewed, stored_ratio=ratio)

    def retyped(self, itemsize: int, scratch: int = 0) -> "Layout":
        """With elements of another size, which take this much more scratch to make."""
        ratio = self.stored_ratio * self.itemsize / itemsize
        return replace(self, itemsize=itemsize, stored_ratio=ratio, scratch=self.scratch + scratch)


def view_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis is None else shape[axis] for axis in axes)


@dataclass(frozen=True)
class Reduction:
    """Sums C·conj(C), or C·conj(A), over each `length` columns of a product C."""

    length: int
    with_a: bool = False

    def result_type(self, arithmetic: DType) -> DType:
        return arithmetic if self.with_a else np.finfo(arithmetic).dtype

    def sum_type(self, arithmetic: DType) -> DType:
        return np.result_type(self.result_type(arithmetic), np.float64)

    def groups(self, region: Region) -> Region:
        """What a region of the product adds to."""
        columns = region[-1]
        return (*region[:-1], range(columns.start // self.length, ceil_div(columns.stop, self.length)))

    def columns(self, region: Region) -> Region:
        """What adds to a region of the result."""
        return (*region[:-1], range(region[-1].start * self.length, region[-1].stop * self.length))

    def stretched(self, result: Layout) -> Layout:
        """With each element spread over its columns."""
        shape, unit = ((*extents[:-1], extents[-1] * self.length) for extents in (result.shape, result.unit))
        return replace(result, shape=shape, unit=unit, stored_ratio=1 / self.length)


@dataclass(frozen=True)
class Problem:
    """out = A·B (+ C). All have the same number of axes; batch axes of length 1 broadcast."""

    dtype: DType
    shape: Shape  # (*batch, M, N)
    depth: int  # K; 0 when A and B are not read
    a: Layout  # (*batch, M, K)
    b: Layout  # (*batch, N, K)
    c: Layout | None = None
    hermitian: bool = False  # B is the conjugate of A, so only the lower triangle is computed
    reduction: Reduction | None = None
    terms: int = 1  # that each step of K stands for

    @property
    def step_flops(self) -> int:
        """Of one element, for one step of K."""
        return flops_per_term(self.dtype) * self.terms

    @property
    def flops(self) -> int:
        return self.step_flops * self.computed(whole(self.shape)) * self.depth

    def computed(self, region: Region) -> int:
        """How many of a region's elements are."""
        return size_of(region[:-2]) * lower_count(*region[-2:]) if self.hermitian else size_of(region)

    def operand(self, side: Side) -> Layout:
        return self.b if side else self.a

    def spans(self, side: Side, axis: int) -> bool:
        """Whether the operand changes along an axis of the output."""
        batch_axes = len(self.shape) - 2
        return self.operand(side).shape[axis] != 1 if axis < batch_axes else axis == batch_axes + side

    def read_unit(self, side: Side, axis: int) -> int:
        """The extent of the operand's chunks along an axis of the output."""
        return self.operand(side).unit[min(axis, len(self.shape) - 2)] if self.spans(side, axis) else 1

    def feeding(self, side: Side, region: Region) -> Region:
        """The (*batch, M or N) of the operand that a region of the output depends on."""
        batch = (span if self.spans(side, axis) else range(1) for axis, span in enumerate(region[:-2]))
        return (*batch, region[side - 2])
