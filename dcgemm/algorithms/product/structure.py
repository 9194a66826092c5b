"""The structure of a product: which blocks of the result are work, and which others each one fills."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcgemm.backends.model import Side
from dcgemm.core.arrays import Array, DType
from dcgemm.core.diagonal import (
    around_diagonal,
    is_below,
    lower_count,
    on_diagonal,
    small_parts,
    transposed,
    triangle,
    with_real_diagonal,
)
from dcgemm.core.region import Region, Shape, index, size_of, within
from dcgemm.io.source import Source
from dcgemm.io.views.triangles import Mirrored, Weighted

Assemble = Callable[[Region, Array], None]
"""Fills an array with a region of the product that has been computed."""


class Statement(NamedTuple):
    """Says that a result, seen through `view`, equals beta·C, perhaps plus the product."""

    view: Callable[[Source], Source]
    with_product: bool


@dataclass(frozen=True)
class Structure:
    """The general structure, in which every element is computed and fills only its own place."""

    @property
    def sides(self) -> tuple[Side, ...]:
        """The factors that are read."""
        return Side.A, Side.B

    def computed(self, region: Region) -> int:
        """Count the elements of a region that take work."""
        return size_of(region)

    def count(self, down: int, across: int) -> int:
        """Count the cells that take work, of a grid over one matrix."""
        return down * across

    def arithmetic_share(self, tile: int, columns: int) -> float:
        """Give the share of a general product's arithmetic that it takes, in whole tiles."""
        return 1

    def columns(self, rows: int, wanted: int) -> int:
        """Give the extent along N that may go with one along M."""
        return wanted

    def granule(self, extents: Shape) -> Shape:
        """Round the last two extents up to the least that cuts along both axes can be multiples of."""
        return extents

    def chunks(self, proposed: Shape) -> Shape:
        return proposed

    def shares_pads(self, row: int, column: int) -> bool:
        """Say whether one pad serves both sides, in the patch with these indices."""
        return False

    def passes(self, general: int, across: int, workers: int, one_step: bool) -> tuple[float, float]:
        """Count how often a factor is read and packed, given the count of a general product.

        The result is `across` patches wide. With `one_step`, a worker keeps a band's pads along a row.
        """
        return general, general

    def diagonal(self, block: Region) -> int | None:
        """Give the offset of the last diagonal of a block that is needed, or None if all of it is."""
        return None

    def filled(self, region: Region, patch: Region | None = None) -> Iterator[Region]:
        """Yield what computing a region fills. What lies in its own `patch` is filled with that."""
        yield region

    def origin(self, region: Region) -> Region:
        """Give the region whose values fill this one."""
        return region

    def parts(self, region: Region) -> Iterator[Region]:
        """Cut a region into parts that can each be a patch."""
        yield region

    def fill(self, assemble: Assemble, region: Region, target: Array) -> None:
        """Fill an array with a region of the result."""
        assemble(region, target)

    def statements(self, widest: DType) -> Iterator[Statement]:
        """Yield what a verification must check."""
        yield Statement(lambda source: source, with_product=True)


@dataclass(frozen=True)
class Hermitian(Structure):
    """B is the conjugate of A, so only the lower triangle is computed. Patches and blocks are square."""

    uplo: str  # what is written: "L", "U" or "full"

    @property
    def sides(self) -> tuple[Side, ...]:
        return (Side.A,)

    def computed(self, region: Region) -> int:
        return size_of(region[:-2]) * lower_count(*region[-2:])

    def count(self, down: int, across: int) -> int:
        return down * (down + 1) // 2

    def arithmetic_share(self, tile: int, columns: int) -> float:
        return min(1, (1 + tile / columns) / 2)

    def columns(self, rows: int, wanted: int) -> int:
        return rows

    def granule(self, extents: Shape) -> Shape:
        return (*extents[:-2], *[math.lcm(*extents[-2:])] * 2)

    def chunks(self, proposed: Shape) -> Shape:
        return (*proposed[:-2], *[min(proposed[-2:])] * 2)

    def shares_pads(self, row: int, column: int) -> bool:
        return row == column

    def passes(self, general: int, across: int, workers: int, one_step: bool) -> tuple[float, float]:
        """A patch on the diagonal reads one band for both its sides, and others two, unless one is kept."""
        beside = across * (across - 1) // 2
        bands = across + beside + (min(beside, (across - 1) * workers) if one_step else beside)
        return bands / across, (bands + across) / across

    def diagonal(self, block: Region) -> int | None:
        return block[-2].start - block[-1].start if self.computed(block) < size_of(block) else None

    def filled(self, region: Region, patch: Region | None = None) -> Iterator[Region]:
        yield region
        if not on_diagonal(patch or region):
            yield transposed(region)

    def origin(self, region: Region) -> Region:
        return region if self.computed(region) else transposed(region)

    def parts(self, region: Region) -> Iterator[Region]:
        return around_diagonal(region)

    def fill(self, assemble: Assemble, region: Region, target: Array) -> None:
        for part in around_diagonal(region):
            fill = self._fill_square if on_diagonal(part) else self._fill_beside
            fill(assemble, part, target[index(within(part, region))])

    def statements(self, widest: DType) -> Iterator[Statement]:
        """A named triangle, mirrored, must be the whole product. The other must be c's, or zero."""
        if self.uplo == "full":
            yield from super().statements(widest)
            return
        lower = self.uplo == "L"
        yield Statement(lambda source: Mirrored(source, lower, conjugate=True, real_diagonal=False), True)
        yield Statement(lambda source: Weighted(source, lower, named=0, other=1, arithmetic=widest), False)

    def _fill_beside(self, assemble: Assemble, region: Region, target: Array) -> None:
        if self.uplo == ("U" if is_below(region) else "L"):
            target[...] = 0
        elif is_below(region):
            assemble(region, target)
        else:
            assemble(transposed(region), target.mT)
            np.conjugate(target, out=target)

    def _fill_square(self, assemble: Assemble, region: Region, target: Array) -> None:
        assemble(region, target)
        for part in small_parts(region):
            if on_diagonal(part) or is_below(part):
                lower, upper = (target[index(within(side, region))] for side in (part, transposed(part)))
                with_real_diagonal(lower, part)
                np.copyto(
                    upper, 0 if self.uplo == "L" else lower.conj().mT, where=~triangle(transposed(part), True)
                )
                if self.uplo == "U":
                    np.copyto(lower, 0, where=~triangle(part, lower=False))
