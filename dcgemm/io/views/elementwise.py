"""Views that change each element: they show samples as numbers, conjugate them, or weigh them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece, Reused, strips
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, index, round_up, unbroadcast, within
from dcgemm.core.samples import expand, holds_integers, numeric_type, parts_of
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source, read_whole
from dcgemm.io.views.base import Elementwise

STRIP = 1 << 16  # elements: a temporary that stays in cache, and still repays its Python
_LEAST_PIECE = 1 << 18


def in_strips(layout: Layout, dtype: DType) -> Layout:
    """The layout of a view that makes this type, a strip at a time."""
    return layout.retyped(dtype.itemsize, 3 * STRIP * numeric_type(dtype).itemsize)


def wide_strip(layout: Layout) -> int:
    """Size a strip of light work. It grows with the chunks, or many cores would queue for the GIL."""
    return min(max(math.prod(layout.unit) // 4, STRIP), 8 * STRIP)


@dataclass(frozen=True)
class Expanded(Elementwise):
    """Samples as complex numbers, and perhaps their conjugates. A pad looks through it, and does both."""

    conjugate: bool

    @property
    def dtype(self) -> DType:
        return numeric_type(self.source.dtype)

    @property
    def layout(self) -> Layout:
        return in_strips(self.source.layout, self.dtype)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        dtype, room = self.dtype, Reused()
        for piece in self.source.read(region, context):
            for part, values in strips(*piece, STRIP):
                numbers = expand(values, dtype, room)
                yield part, np.conjugate(numbers, out=numbers) if self.conjugate else numbers


def as_numbers(source: Source, conjugate: bool = False) -> Source:
    conjugate = conjugate and numeric_type(source.dtype).kind == "c"
    return Expanded(source, conjugate) if conjugate or source.dtype.names else source


def unexpanded(source: Source) -> tuple[Source, bool]:
    """The arguments from which `as_numbers` makes it."""
    return (source.source, source.conjugate) if isinstance(source, Expanded) else (source, False)


@dataclass(frozen=True)
class IsZero(Elementwise):
    @property
    def dtype(self) -> DType:
        return np.dtype(bool)

    @property
    def layout(self) -> Layout:
        return in_strips(self.source.layout, self.dtype)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for piece in self.source.read(region, context):
            yield from ((part, np.asarray(values == 0)) for part, values in strips(*piece, STRIP))


@dataclass(frozen=True)
class Joint(Elementwise):
    """The base of a view of two sources. The other has as many axes, and broadcasts to the first."""

    other: Source

    @property
    def layout(self) -> Layout:
        first, other = self.source.layout, self.other.layout
        held = min(self._piece, math.prod(other.shape)) * other.itemsize
        if first.exact or other.exact:
            share = math.prod(other.shape) / max(math.prod(first.shape), 1)
        else:  # each chunk of the first decodes all those of the other that it meets
            met = map(round_up, map(min, first.unit, other.shape), other.unit)
            share = math.prod(met) / math.prod(first.unit)
        share *= other.itemsize / first.itemsize
        both = replace(
            first,
            stored_ratio=first.stored_ratio + share * other.stored_ratio,
            byte_seconds=first.byte_seconds + 1e-9 / first.itemsize,
            scratch=first.scratch + other.scratch + held,
            resident=first.resident or other.resident,
        )
        return in_strips(both, self.dtype)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.source, self.other

    def side_by_side(
        self, region: Region, context: IOContext, strip: int = STRIP
    ) -> Iterator[tuple[Region, Array, Array]]:
        """Strips of both. The other is read once for each piece of the first."""
        # A context for each depth of nesting, since the first may be a view of this kind too.
        own, first = context.beside("other"), context.beside("first")
        theirs, most = partial(unbroadcast, shape=self.other.layout.shape), self._piece
        for piece in self.source.read(region, first):
            for outer, some in strips(*piece, most):
                others = read_whole(self.other, theirs(outer), own)
                for part, values in strips(outer, some, strip):
                    yield part, values, others[index(within(theirs(part), theirs(outer)))]

    @property
    def _piece(self) -> int:
        return max(math.prod(self.source.layout.unit), _LEAST_PIECE)


@dataclass(frozen=True)
class Scaled(Joint):
    """The first times the other. A weight of zero gives zero, whatever it weighs."""

    binary: bool = False  # each weight is known to be 0 or 1

    @property
    def dtype(self) -> DType:
        return np.result_type(np.float32, numeric_type(self.source.dtype), self.other.dtype)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        dtype, finite = self.dtype, holds_integers(self.source.dtype)
        room, for_weights = Reused(), Reused()
        for part, values, weights in self.side_by_side(region, context):
            scaled = expand(values, dtype, room)
            if not finite and not weights.all():
                np.copyto(scaled, 0, where=weights == 0)
            with np.errstate(all="ignore"):
                if finite or weights.dtype.kind == dtype.kind or dtype.kind != "c":
                    np.multiply(scaled, expand(weights, dtype, for_weights), out=scaled)
                else:  # each part alone, since the weight's 0j times infinity would give NaN
                    np.multiply(parts := parts_of(scaled), weights[..., np.newaxis], out=parts)
            yield part, scaled
