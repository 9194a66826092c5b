"""All that a worker needs to know about a product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dcgemm.algorithms.product.structure import Structure
from dcgemm.backends.cpu.peak import core_peak
from dcgemm.backends.protocol import Backend
from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, shape_of
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial, Sink
from dcgemm.io.source import Source


@dataclass(frozen=True)
class Factor:
    source: Source | None  # None if it stays with the caller, who then sends each block that a task needs
    conjugate: bool = False

    def portable(self) -> "Factor":
        return replace(self, source=None) if self.source and self.source.layout.resident else self


@dataclass(frozen=True)
class Outbox:
    """Stands in on a distant worker for a sink that stays with the caller. What is written travels back."""

    layout: Layout
    dtype: DType
    sum_type: DType | None
    parcels: list[tuple[Region, Partial, Array]] = field(default_factory=list)

    def check(self) -> None:
        """There is nothing to see from here."""

    def filling(self, region: Region, partial: Partial, context: IOContext) -> Iterator[Piece]:
        yield region, (values := np.empty(shape_of(region), (partial and self.sum_type) or self.dtype))
        self.parcels.append((region, partial, values))

    def read_partial(self, unit: Region, partial: range, context: IOContext) -> Array:
        raise AssertionError("the caller folds the partial sums that it holds")

    def discard(self, regions: Sequence[Region], partials: Sequence[range]) -> None:
        raise AssertionError("the caller discards the partial sums that it holds")


def parcels_of(sink: Sink) -> list[tuple[Region, Partial, Array]] | None:
    """Give what a task must send back, since it could not write it."""
    return sink.parcels if isinstance(sink, Outbox) else None


@dataclass(frozen=True)
class ProductSpec:
    """sink = alpha·A·B + beta·C, or what the epilogue makes of that."""

    dtype: DType  # of what the sink takes
    backend: Backend[Any, Any]
    factors: tuple[Factor, ...]  # A and B as (*batch, M or N, K); none if they are not read
    addend: Factor | None
    sink: Sink
    alpha: complex = 1
    beta: complex = 0
    structure: Structure = field(default_factory=Structure)
    sum_type: DType | None = None  # in which its sums are added, if that is wider than `dtype`

    def portable(self) -> "ProductSpec":
        return replace(
            self,
            factors=tuple(factor.portable() for factor in self.factors),
            addend=self.addend and self.addend.portable(),
            sink=Outbox(self.sink.layout, self.dtype, self.sum_type)
            if self.sink.layout.resident
            else self.sink,
        )

    def sink_for_task(self) -> Sink:
        """Give the sink, or an outbox of the task's own."""
        return replace(self.sink, parcels=[]) if isinstance(self.sink, Outbox) else self.sink

    def check(self) -> None:
        for operand in (*self.factors, self.addend):
            if operand and operand.source:
                operand.source.check()
        self.sink.check()

    def prepare(self) -> float:
        self.backend.prepare()
        return self.backend.model.flop_rate if self.backend.space else core_peak(self.dtype)
