"""A product, stated by its sizes alone."""

from dataclasses import dataclass, field

from dcgemm.algorithms.product.epilogues.protocol import Epilogue
from dcgemm.algorithms.product.structure import Structure
from dcgemm.backends.model import Side
from dcgemm.core.arrays import DType, flops_per_term
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, whole


@dataclass(frozen=True)
class Problem:
    """out = A·B (+ C). All have the same number of axes; batch axes of length 1 broadcast."""

    dtype: DType
    shape: Shape  # (*batch, M, N)
    depth: int  # K; 0 when A and B are not read
    a: Layout  # (*batch, M, K)
    b: Layout  # (*batch, N, K)
    epilogue: Epilogue
    c: Layout | None = None
    structure: Structure = field(default_factory=Structure)
    terms: int = 1  # that each step of K stands for
    names: tuple[str, str] = "a", "b"  # of A and B, in the call
    sum_type: DType | None = None  # in which its sums are added, if that is wider than `dtype`

    @property
    def step_flops(self) -> int:
        """Of one element, for one step of K."""
        return flops_per_term(self.dtype) * self.terms

    @property
    def flops(self) -> int:
        return self.step_flops * self.computed(whole(self.shape)) * self.depth

    def computed(self, region: Region) -> int:
        return self.structure.computed(region)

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
