"""What the plans of all algorithms have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dcgemm.core.display import html_table
from dcgemm.core.region import Region, Shape, ceil_div, cut, size_of


@dataclass(frozen=True)
class Share:
    """A patch of the result and a range of K: what a worker takes at one time, and loses if it dies.

    In an operation that is no product, the range counts whatever else is summed or repeated.
    """

    patch: Region
    depth: range

    @classmethod
    def of(cls, region: Region) -> "Share":
        """Make the share of one pass over a region."""
        return cls(region, range(1))


@dataclass(frozen=True)
class BlockGrid:
    """How a plan cuts up its result, for the map on the live page."""

    shape: Shape
    counts: Shape  # of blocks along each axis
    blocks: Callable[[int], Iterable[range]]  # along an axis
    depth: int = 1  # the range that a share's `depth` is part of
    filled: Callable[[Region], Iterable[Region]] = lambda region: (region,)  # by computing a region
    work: Callable[[Region], int] = size_of  # how many of a region's elements are computed
    of: str = "blocks"  # or "tasks", where those have no place in the result

    @classmethod
    def regular(cls, shape: Shape, block: Shape, depth: int = 1) -> "BlockGrid":
        counts = tuple(map(ceil_div, shape, block))
        return cls(shape, counts, lambda axis: cut(range(shape[axis]), block[axis]), depth)


class Plan(ABC):
    """How an operation will run. It prints for people, and `to_dict()` is JSON. The rest is not public."""

    if TYPE_CHECKING:  # a subclass gives each as a field or as a property

        @property
        def chunks(self) -> Shape:
            """The chunks that it proposes for a new output."""

        @property
        def flops(self) -> int: ...

        @property
        def blocks(self) -> int: ...

        @property
        def device(self) -> str: ...

        @property
        def seconds(self) -> float:
            """An estimate of its time."""

    @property
    def sums(self) -> str:
        """What the range of a stored partial sum stands for. Sums of two kinds do not add up."""
        return "K"

    @property
    def kernel_name(self) -> str | None:
        """What does the arithmetic of a dense product."""
        return None

    @property
    @abstractmethod
    def amount(self) -> tuple[int, str]:
        """The total in which its tasks count their progress, and the unit of that."""

    def grid(self) -> BlockGrid | None:
        return None

    def advice(self) -> list[str]:
        """Say in sentences what would make it faster, and by how much."""
        return []

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Give its figures, with at least `tasks`, `peak_memory`, `occupancy` and the bytes moved."""

    @abstractmethod
    def _rows(self) -> Mapping[str, object]: ...

    def __repr__(self) -> str:
        return "\n".join(f"{name:<13}{text}" for name, text in self._rows().items() if text)

    def _repr_html_(self) -> str:
        return html_table("dcgemm plan", self._rows())


def by(*extents: int) -> str:
    """Write extents as "2 × 1,024"."""
    return " × ".join(f"{extent:,}" for extent in extents)
