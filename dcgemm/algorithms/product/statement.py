"""A product as an operation states it: checked, with its operands open."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

from dcgemm.algorithms.product.epilogues.protocol import Epilogue
from dcgemm.algorithms.product.epilogues.scale import Scale
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.structure import Structure
from dcgemm.backends.model import Side
from dcgemm.backends.provider import Request, Streamed, Triangle
from dcgemm.backends.series.expansions import Expansions
from dcgemm.core.arrays import DType
from dcgemm.core.layout import Axes
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.samples import exact_type, holds_bytes
from dcgemm.core.units import Units
from dcgemm.io.formats.csr import Csr
from dcgemm.io.labels import Labels
from dcgemm.io.operand import Operand
from dcgemm.io.views.base import stored_region

_MOST_VECTORS, _LEAST_ROWS = 64, 256  # of a thin product: with more vectors, packing is a small part of it
_LEAST_BYTES = 16 << 20  # of its large factor: less would not repay compiling another kernel


@dataclass(frozen=True)
class Product:
    """alpha·A·B + beta·C."""

    a: Operand  # viewed as (*batch, M, K)
    b: Operand  # viewed as (*batch, N, K)
    c: Operand | None  # viewed as (*batch, M, N)
    alpha: complex
    beta: complex
    dtype: DType
    shape: Shape  # (*batch, M, N)
    labels: Labels  # of those axes
    out_axes: Axes  # None for an M or N that the result lacks, because an operand is a vector
    parameters: dict[str, Any]  # as JSON
    structure: Structure = field(default_factory=Structure)
    epilogue: Epilogue = field(default_factory=Scale)
    expansions: Expansions | None = None  # if it is a series, as `backends/series/backend.py` states one
    triangle: Triangle | None = None  # if a factor is the mirrored view of one
    units: Units = ()  # of the result

    @property
    def inputs(self) -> list[Operand]:
        return _distinct(self.a, self.b, self.c)

    @property
    def depth(self) -> int:
        return self.a.source.layout.shape[-1] if self.alpha else 0

    @property
    def factors(self) -> list[Operand]:
        """A and B, unless they are not read."""
        return [self.a, self.b] if self.depth else []

    @property
    def addend(self) -> Operand | None:
        return self.c if self.beta else None

    @property
    def read(self) -> list[Operand]:
        return _distinct(*self.factors, self.addend)

    @property
    def is_exact(self) -> bool:
        """Whether it stores sums of products of small integers, which need no rounding until the end."""
        plain = isinstance(self.epilogue, Scale) and not self.expansions and not self.triangle
        dense = not any(isinstance(factor.stored, Csr) for factor in self.factors)
        return bool(plain and dense and self.factors) and all(
            holds_bytes(x.for_pads[0].dtype) for x in self.factors
        )

    @functools.cached_property
    def sum_type(self) -> DType | None:
        """The type in which its sums are added, if that is wider than the result's."""
        wide = exact_type(self.dtype, self.depth)
        return wide if wide != self.dtype and self.is_exact else None

    @property
    def problem(self) -> Problem:
        addend = self.addend.source.layout if self.addend else None
        a, b = (factor.for_pads[0].layout for factor in (self.a, self.b))
        terms = self.expansions.terms if self.expansions else 1
        sizes, names = (self.dtype, self.shape, self.depth), (self.a.name, self.b.name)
        return Problem(*sizes, a, b, self.epilogue, addend, self.structure, terms, names, self.sum_type)

    def request(self, options: Options) -> Request:
        """Say what it asks of a back end."""
        given = [factor.for_pads[0] for factor in self.factors]
        # Samples that a view has widened, to weigh them, come in chunks too large to pack for both sides.
        bulky = self.structure.shares_pads(0, 0) and any(0 < x.layout.stored_ratio < 1 for x in given)
        types, fast = tuple(x.dtype for x in given), options.precision == "fast"
        sizes = self.dtype, self.shape, self.depth
        request = Request(
            *sizes, types, options.method, fast, bulky, expansions=self.expansions, exact=self.is_exact
        )
        return self.epilogue.request(request)

    def streamed(self, remote: bool) -> Streamed | None:
        """Find a factor that the products could read for themselves, since only one needs each part of it."""
        if not self.factors or self.structure != Structure() or self.sum_type:
            return None
        side = Side(self.shape[-1] > self.shape[-2])
        source, conjugate = self.factors[side].for_pads
        layout, count = source.layout, self.shape[-1 - side]
        at_hand = not layout.latency and not (remote and layout.resident)  # so that no slot waits for it
        is_thin = 0 < count <= _MOST_VECTORS and layout.shape[-2] >= _LEAST_ROWS
        is_thin &= math.prod(layout.shape) * layout.itemsize >= _LEAST_BYTES
        return (
            Streamed(side, conjugate)
            if at_hand and is_thin and layout.shape[:-2] == self.shape[:-2]
            else None
        )

    def stored(self, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keep the items for those axes that the result has."""
        return stored_region(per_axis, self.out_axes)


def _distinct(*operands: Operand | None) -> list[Operand]:
    return list({operand.name: operand for operand in operands if operand}.values())
