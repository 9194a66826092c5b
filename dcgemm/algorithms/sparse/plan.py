"""What the plans of the sparse operations have in common."""

from dataclasses import dataclass, replace
from typing import Any

from dcgemm.core.layout import Layout
from dcgemm.core.resources import Resources
from dcgemm.runtime.map import MapPlan
from dcgemm.runtime.memory import scratch_allowed
from dcgemm.runtime.plan import BlockGrid

_BLOCK_BYTES = 96  # for each entry of a block: its indices and value, and what is made from them
_BLOCK_RANGE = 1 << 10, 1 << 16


@dataclass(frozen=True, repr=False, kw_only=True)
class SparsePlan(MapPlan):
    entries: int

    @property
    def sums(self) -> str:
        return "entries"

    def grid(self) -> BlockGrid:
        return replace(BlockGrid.regular((self.blocks,), (1,)), of="tasks")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"entries": self.entries}

    def _rows(self) -> dict[str, object]:
        return super()._rows() | {"result": f"{self.shape} from {self.entries:,} entries"}


def block_length(memory: int) -> int:
    """The entries that are read and handled at a time."""
    least, most = _BLOCK_RANGE
    return max(least, min(memory // (32 * _BLOCK_BYTES), most))


def reader_bytes(matrix: Layout, memory: int) -> int:
    return matrix.scratch + block_length(memory) * _BLOCK_BYTES


def room(resources: Resources, held: int, at_once: int) -> int:
    """Find the most scratch that each of so many tasks can have, beside what the caller holds."""
    return scratch_allowed(resources.memory - (0 if resources.remote else held), at_once)
