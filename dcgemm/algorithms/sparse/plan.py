"""What the plans of the sparse operations have in common."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from dask.utils import format_bytes

from dcgemm.core.display import PrintedPlan
from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError
from dcgemm.runtime.memory import Footprint, budget_error

_BLOCK_BYTES = 96  # for each entry of a block: its indices and value, and what is made from them
_BLOCK_RANGE = 1 << 10, 1 << 16
_BUDGETS_TRIED = 400  # each 5% larger than the last


@dataclass(frozen=True, repr=False, kw_only=True)
class SparsePlan(PrintedPlan):
    """It prints for people, and `to_dict()` is JSON. The fields are not public."""

    method: str
    shape: Shape  # of the result
    entries: int
    chunks: Shape  # proposed for the output
    resources: Resources
    at_once: int  # tasks on each worker
    scratch: int  # bytes that each of them needs
    held: int  # bytes in the caller's process beside those
    blocks: int  # tasks, but for those that check
    bytes_read: int
    bytes_written: int
    flops: int = 0
    device: str = "cpu"

    sums = "entries"

    @property
    def plan(self) -> "SparsePlan":
        return self

    @property
    def peak_memory(self) -> int:
        return Footprint(0, 0, self.at_once * self.scratch).total + (
            0 if self.resources.remote else self.held
        )

    def to_dict(self) -> dict[str, Any]:
        busy = sum(min(self.at_once, slots) for slots in self.resources.slots)
        named = "method", "entries", "flops", "device", "blocks", "peak_memory", "bytes_read", "bytes_written"
        return {name: getattr(self, name) for name in named} | {
            "shape": list(self.shape),
            "workers": len(self.resources.slots),
            "slots": sum(self.resources.slots),
            "tasks": self.blocks,
            "memory": self.resources.memory,
            "occupancy": self.blocks / max(ceil_div(self.blocks, busy), 1) / sum(self.resources.slots),
        }

    def _rows(self) -> dict[str, object]:
        workers = len(self.resources.slots)
        return {
            "result": f"{self.shape} from {self.entries:,} entries",
            "method": f"{self.method}, on the {'GPU' if self.device == 'cuda' else 'CPU'}",
            "tasks": f"{self.blocks:,}, {self.at_once} at once on each of {workers} workers",
            "memory": f"{format_bytes(self.peak_memory)} of {format_bytes(self.resources.memory)}",
            "traffic": f"read {format_bytes(self.bytes_read)}, write {format_bytes(self.bytes_written)}",
        }


P = TypeVar("P", bound=SparsePlan)


def block_length(memory: int) -> int:
    """The entries that are read and handled at a time."""
    least, most = _BLOCK_RANGE
    return max(least, min(memory // (32 * _BLOCK_BYTES), most))


def reader_bytes(matrix: Layout, memory: int) -> int:
    return matrix.scratch + block_length(memory) * _BLOCK_BYTES


def room(resources: Resources, held: int, at_once: int) -> int:
    """The most scratch that each of so many tasks can have."""
    reserve = Footprint(0, 0, 0).total
    left = resources.memory - (0 if resources.remote else held) - reserve
    return left * (1 << 20) // (Footprint(0, 0, at_once << 20).total - reserve + 1)


def within_budget(attempt: Callable[[Resources], P | None], resources: Resources, cause: str) -> P:
    if plan := attempt(resources):
        return plan
    for step in range(1, _BUDGETS_TRIED):
        least = math.ceil(max(resources.memory / 2**20, 4) * 1.05**step) << 20
        if attempt(replace(resources, memory=least)):
            raise budget_error(resources.memory, least, cause)
    raise InputValueError(
        f"no memory budget is enough: {cause}" + ". Raise device_memory" * bool(resources.device_memory)
    )
