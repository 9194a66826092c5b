"""What the planner and the graph builder ask of an epilogue. The defaults are those of storing the sum."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from dask.typing import Key

from dcgemm.backends.model import KernelModel
from dcgemm.backends.provider import Request
from dcgemm.core.arrays import DType
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Instruction

if TYPE_CHECKING:
    from dcgemm.algorithms.product.graph import ProductBuilder
    from dcgemm.algorithms.product.plan.tiling import Tiling
    from dcgemm.algorithms.product.problem import Problem

Cell = tuple[Region, Region]
"""The region of a block's pads, and the block."""


class Finishing(NamedTuple):
    """The memory that an epilogue takes on a worker."""

    result: int  # bytes of what one patch gives the output
    held: int = 0  # bytes of finished values, which lie on the host
    pads: int = 0  # bytes of further pads
    strips: int = 1  # of the planner's patches in one write unit
    keeps_sums: bool = True  # a block's last product leaves a sum as large as the block


class Finisher(ABC):
    """Makes the tasks that finish one share."""

    def __init__(self, builder: "ProductBuilder", share: Share) -> None:
        self.builder, self.share = builder, share

    def in_order(self, cells: Sequence[Cell]) -> Sequence[Cell]:
        """Order a strip's blocks, which come row by row. None may precede one above it or to its left."""
        return cells

    @abstractmethod
    def begin(self, cells: Sequence[Cell]) -> Iterator[Instruction]:
        """Come before the products of a strip of blocks."""

    def detach(self) -> Iterator[Instruction]:
        """Have the builder detach whatever is carried from strip to strip."""
        return iter(())

    def last_product(
        self, cell: Cell, wanted: int, k: range, total: Key | None
    ) -> Generator[Instruction, None, Key]:
        """Make the product that ends a block's sum."""
        return self.builder.product(cell, wanted, k, total)

    @abstractmethod
    def add(self, block: Region, sums: Sequence[Key]) -> Iterator[Instruction]:
        """Follow a block's last products, one for each split of K."""

    @abstractmethod
    def end(self) -> Iterator[Instruction]:
        """Follow all of the share's products."""


class Epilogue(ABC):
    # Whether the output can hold a partial sum, so that K may be cut between shares and between slots.
    cuts_depth: ClassVar[bool] = True
    # The bytes per second at which a plan is taken to touch fresh memory.
    fresh_rate: ClassVar[float] = 3e9
    # Why its result cannot be verified, if it cannot.
    unverifiable: ClassVar[str | None] = None

    def result(self, shape: Shape, arithmetic: DType) -> tuple[Shape, DType]:
        """Give the shape and the type of what is stored of a product."""
        return shape, arithmetic

    def product_region(self, region: Region) -> Region:
        """Give the region of the product that decides a region of the result."""
        return region

    def product_layout(self, result: Layout) -> Layout:
        """Give the result's layout as if it had the product's shape."""
        return result

    def request(self, request: Request) -> Request:
        """Add what it needs of a back end."""
        return request

    def strip_widths(self, problem: "Problem", out: Layout) -> list[int]:
        """List the widths, less than a write unit's, in which a unit's columns may be computed in turn."""
        return []

    @abstractmethod
    def chunks(self, problem: "Problem", memory: int, large: bool) -> Shape:
        """Propose the chunks of a new output. A GPU is served by `large` ones."""

    @abstractmethod
    def memory(self, problem: "Problem", out: Layout, kernel: KernelModel, tiling: "Tiling") -> Finishing: ...

    @abstractmethod
    def finisher(self, builder: "ProductBuilder", share: Share) -> Finisher: ...
