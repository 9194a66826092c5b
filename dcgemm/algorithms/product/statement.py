"""A product as an operation states it: checked, with its operands open."""

from dataclasses import dataclass
from typing import Any

from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.series.expansions import Expansions
from dcgemm.core.arrays import DType
from dcgemm.core.layout import Axes
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Shape
from dcgemm.io.labels import Labels
from dcgemm.io.operand import Operand
from dcgemm.io.views.base import stored_region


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
    uplo: str | None = None  # if B is Aᴴ: the triangle that is written, "L" or "U", or "full"
    reduction: Reduction | None = None
    expansions: Expansions | None = None  # if it is a series, as `kernels/series.py` states one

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
    def problem(self) -> Problem:
        addend = self.addend.source.layout if self.addend else None
        a, b = (factor.for_pads[0].layout for factor in (self.a, self.b))
        terms = self.expansions.terms if self.expansions else 1
        return Problem(
            self.dtype, self.shape, self.depth, a, b, addend, bool(self.uplo), self.reduction, terms
        )

    def stored(self, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        return stored_region(per_axis, self.out_axes)


def _distinct(*operands: Operand | None) -> list[Operand]:
    return list({operand.name: operand for operand in operands if operand}.values())
