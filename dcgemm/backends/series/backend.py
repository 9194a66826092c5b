"""The back end of `series`, which is the product (functions × terms) · (terms × x).

The powers would outweigh the result, and each is used only a few times. So they exist only within a
kernel's panel, and the planner sees all terms as one step of K: A holds the functions' numbers, and B holds
x. Pads reduce the argument, products build the powers and multiply, and combines finish the sums.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dcgemm.backends.cpu import polynomials
from dcgemm.backends.cpu.target import Target, host_target
from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.protocol import Cancellation, Space
from dcgemm.backends.provider import Provider, Request
from dcgemm.backends.series.expansions import Expansions
from dcgemm.core.arrays import Allocate, Array, DType, Piece, flops_per_term
from dcgemm.core.region import Region, Shape, cells, index, leading, round_up, shape_of, whole, within

PANEL_BYTES = 384  # rows of sums are whole panels of any kernel
_STRIP_BYTES = 2 << 20  # of the sums and temporaries that NumPy works on at once
_TEMPORARIES, _NAMED_TEMPORARIES = 6, 24  # the most for an element, in its own type
SCRATCH = 2 * _STRIP_BYTES


@dataclass(frozen=True)
class FunctionIndices:
    """A block of A, which holds the indices of some of the functions."""

    span: range

    nbytes = 0

    def part(self, region: Region) -> Self:
        return type(self)(self.span[region[-1].start : region[-1].stop])


@dataclass(frozen=True)
class Rows:
    """A block of B, or a sum. `expansions.py` says what the rows hold."""

    data: Array  # (row, *batch, N)
    numbers: range  # of the functions that they serve
    final: bool  # the sums are the functions' values as they stand

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def part(self, region: Region) -> Self:
        return replace(self, data=self.data[index((range(len(self.data)), *region))])


@dataclass(frozen=True, kw_only=True)
class SeriesModel(KernelModel):
    families: int
    polynomials: int

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        return (1 + self.families * side) * math.prod(shape) * self.itemsize

    def sum_bytes(self, shape: Shape) -> int:
        *batch, m, n = shape
        row = round_up(math.prod(batch) * n * self.itemsize, PANEL_BYTES)
        return (1 + 2 * self.families + min(m, self.polynomials)) * row


@dataclass(frozen=True)
class SeriesBackend:
    """The series back end on the CPU. A GPU's subclass replaces the methods that touch its memory."""

    expansions: Expansions
    dtype: DType  # of the result
    target: Target

    @property
    def space(self) -> Space | None:
        return None

    @functools.cached_property
    def model(self) -> KernelModel:
        lanes = self.target.vector_bytes // self.expansions.real.itemsize
        name = f"powers on {self.target.name}"
        return SeriesModel(
            name,
            **self._sizes(2 * lanes * self.target.clock),
            pack_rate=2e9,
            scratch=SCRATCH,
            finishing=SCRATCH,
        )

    def prepare(self) -> None:
        expansions = self.expansions
        if expansions.names:
            self._load(expansions.real, expansions.real)
        if len(expansions.table):
            self._load(expansions.working, expansions.table.dtype)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> FunctionIndices | Rows:
        if side is Side.A:
            [(_, numbers)] = pieces
            return FunctionIndices(range(numbers.flat[0], numbers.flat[-1] + 1))
        expansions, rows = self.expansions, 1 + len(self.expansions.families)
        final = not expansions.names

        def strips() -> Iterator[Piece]:
            nonlocal final
            for region, values in pieces:
                for strip in self._strips(region, rows):
                    arguments = expansions.arguments(values[index(within(strip, region))][..., 0])
                    final = final and expansions.out_of_range(arguments[0]) is None
                    yield (range(rows), *strip[:-1]), arguments

        data = self._padded((rows, *shape[:-1]), strips(), allocate)
        return Rows(data, range(len(expansions.functions)), final)

    def pack_both(self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate) -> Any:
        raise AssertionError("a series is not Hermitian")

    def multiply(
        self,
        a: FunctionIndices,
        b: Rows,
        total: Rows | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Rows:
        assert total is None, "K has one step"
        wanted, shape = self.expansions.subset(a.span), b.data.shape[1:]
        length = round_up(math.prod(shape), PANEL_BYTES // wanted.working.itemsize)
        padded = allocate((wanted.sum_rows, length), wanted.working)
        padded[:, math.prod(shape) :] = 0
        sums = padded[:, : math.prod(shape)].reshape(-1, *shape)  # a view
        sums[0] = b.data[0]
        for number, family in enumerate(wanted.families):
            sums[1 + 2 * number] = b.data[1 + self.expansions.families.index(family)]
            pair = padded.view(wanted.real)[1 + 2 * number : 3 + 2 * number]
            self.evaluate(family.table(wanted.real), pair[0], pair, cancellation)
        if count := len(wanted.table):
            self.evaluate(wanted.table, padded[0], padded[-count:], cancellation)
        return Rows(sums, a.span, b.final)

    def unpack(self, total: Rows, region: Region, room: Array | None = None) -> Iterator[Piece]:
        *batch, functions, columns = region
        sums = total.part((*batch, columns)).data
        for (rows, *outer, inner), values in (
            self._fetched(sums[1:][functions.start : functions.stop])
            if total.final
            else self._finished(sums, self.expansions.subset(total.numbers), functions)
        ):
            yield (*outer, rows, inner), np.moveaxis(values, 0, -2)

    def evaluate(self, table: Array, x: Array, sums: Array, cancellation: Cancellation) -> None:
        """Set sums = table · the powers of x. x has whole panels, and may be the first row of the sums."""
        real, kernel = self.expansions.real, polynomials.polynomial_kernel(x.dtype, table.dtype)
        kernel(in_groups(table, polynomials.ROWS), x.view(real), sums.view(real), cancellation.flag)

    def _load(self, x_type: DType, table_type: DType) -> None:
        polynomials.polynomial_kernel(x_type, table_type)

    def _padded(self, shape: Shape, strips: Iterable[Piece], allocate: Allocate) -> Array:
        data = allocate(shape, self.expansions.working)
        for region, values in strips:
            data[index(region)] = values
        return data

    def _fetched(self, sums: Array) -> Iterator[Piece]:
        yield whole(sums.shape), sums

    def _finished(self, sums: Array, held: Expansions, wanted: range) -> Iterator[Piece]:
        for strip in self._strips(whole(sums.shape[1:]), 2 * len(sums) + len(held.functions)):
            here = np.empty((len(sums), *shape_of(strip)), sums.dtype)
            for region, values in self._fetched(sums[index((range(len(sums)), *strip))]):
                here[index(region)] = values
            yield (range(len(wanted)), *strip), held.finished(here, self.dtype)[wanted.start : wanted.stop]

    def _strips(self, region: Region, rows: int) -> Iterator[Region]:
        temporaries = _NAMED_TEMPORARIES if self.expansions.names else _TEMPORARIES
        most = _STRIP_BYTES // ((rows + temporaries) * self.dtype.itemsize)
        return cells(region, leading(shape_of(region), most))

    def _sizes(self, multiply_add_rate: float) -> dict[str, Any]:
        """Give a model's sizes and rate. Flops count as if each function had the longest series."""
        expansions = self.expansions
        count, table, planes = (
            len(expansions.functions),
            expansions.table,
            1 + (expansions.working.kind == "c"),
        )
        tabled = table.view(expansions.real).size + sum(
            f.table(expansions.real).size for f in expansions.families
        )
        return {
            "tile": (count, 1),
            "itemsize": expansions.working.itemsize,
            "flop_rate": flops_per_term(self.dtype)
            * count
            * expansions.terms
            * multiply_add_rate
            / (planes * tabled),
            "families": len(expansions.families),
            "polynomials": len(table),
        }


def in_groups(table: Array, rows: int) -> Array:
    """Arrange a table of coefficients as (group, term, real row), in groups of `rows`.

    A complex row becomes two real ones. Copies of the last row fill its group.
    """
    rows //= 1 + (table.dtype.kind == "c")
    filled = np.pad(table, ((0, -len(table) % rows), (0, 0)), "edge")
    return np.ascontiguousarray(filled.reshape(-1, rows, table.shape[1]).mT).view(np.finfo(table.dtype).dtype)


def _offer(request: Request, target: Target) -> SeriesBackend | None:
    return SeriesBackend(request.expansions, request.dtype, target) if request.expansions else None


SERIES = Provider("series", "cpu", lambda _: host_target(), _offer)
