"""The map stage: independent tasks that each apply one function to an item, and may run twice.

It does all the work that is not a dense product: copies, checks, sparse kernels and the caller's functions.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from dask.utils import format_bytes

from dcgemm.core.region import Shape, ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import OverBudgetError
from dcgemm.io.tasks import MapTasks
from dcgemm.runtime.memory import Footprint, peak_memory, tasks_allowed
from dcgemm.runtime.plan import BlockGrid, Plan, Share
from dcgemm.runtime.stage import Builder, Instruction, Needs, Receipt, Release, Stage, Submit
from dcgemm.runtime.workers.workspace import Workspace

Item = TypeVar("Item", bound=Hashable)


@dataclass(frozen=True, repr=False, kw_only=True)
class MapPlan(Plan):
    """The plan of an operation that consists of map stages, whose tasks take about equally long."""

    method: str
    shape: Shape  # of the result
    chunks: Shape
    resources: Resources
    at_once: int  # tasks on each worker
    scratch: int  # bytes that each of them needs
    held: int = 0  # bytes in the caller's process beside those
    blocks: int  # tasks, but for those that check
    bytes_read: int
    bytes_written: int
    flops: int = 0
    device: str = "cpu"
    block: Shape | None = None  # of the result, that each task writes, if they form a grid

    @property
    def amount(self) -> tuple[int, str]:
        return self.blocks, "task"

    @property
    def seconds(self) -> float:
        return (self.bytes_read + self.bytes_written) * _BYTE_SECONDS / max(1, min(self.blocks, self._busy))

    @property
    def peak_memory(self) -> int:
        return peak_memory(self.at_once, self.scratch, 0 if self.resources.remote else self.held)

    def grid(self) -> BlockGrid | None:
        return BlockGrid.regular(self.shape, self.block) if self.block else None

    def to_dict(self) -> dict[str, Any]:
        slots = self.resources.slots
        named = "method", "flops", "device", "blocks", "peak_memory", "bytes_read", "bytes_written", "seconds"
        return {name: getattr(self, name) for name in named} | {
            "shape": list(self.shape),
            "workers": len(slots),
            "slots": sum(slots),
            "tasks": self.blocks,
            "memory": self.resources.memory,
            "occupancy": self.blocks / max(ceil_div(self.blocks, self._busy), 1) / sum(slots),
        }

    @property
    def _busy(self) -> int:
        return sum(min(self.at_once, slots) for slots in self.resources.slots)

    def _rows(self) -> dict[str, object]:
        workers = len(self.resources.slots)
        return {
            "result": self.shape,
            "method": f"{self.method}, on the {'GPU' if self.device == 'cuda' else 'CPU'}",
            "tasks": f"{self.blocks:,}, {self.at_once} at once on each of {workers} workers",
            "memory": f"{format_bytes(self.peak_memory)} of {format_bytes(self.resources.memory)}",
            "traffic": f"read {format_bytes(self.bytes_read)}, write {format_bytes(self.bytes_written)}",
        }


_BYTE_SECONDS = 2e-9  # a rough rate, which only weighs a step in its job's progress


@dataclass(frozen=True)
class PlannedWork:
    """Marks a map as its operation's own work, which the plan has sized and the report counts."""

    at_once: int  # tasks on each worker
    counts_as: str = "combine"  # the report's stream for their time
    amount: Callable[[Any], int] = lambda _: 1  # of the plan's work that an item is
    share: Callable[[Any], Share | None] = lambda _: None  # of the result that it is


@dataclass(frozen=True)
class _MapSpec:
    tasks: MapTasks[Any, Any]

    def portable(self) -> Self:
        return self

    def check(self) -> None:
        for store in self.tasks.stores:
            store.check()

    def prepare(self) -> None:
        """There are no kernels to load."""


def _apply(workspace: Workspace[_MapSpec], item: Hashable) -> Receipt:
    tasks = workspace.spec.tasks
    with workspace.moving(tasks.stream) as context:
        value = tasks.function(item, context)
    return Receipt(workspace.take_counts(), value)


class _MapBuilder(Builder[Item]):
    def __init__(self, stream: str, planned: PlannedWork | None) -> None:
        super().__init__()
        self._stream, self._planned = stream, planned

    def instructions(self, work: Item) -> Iterator[Instruction]:
        task = self.task(self._stream, _apply, work)
        yield Submit(task, self._stream, amount=self._planned.amount(work) if self._planned else 0)
        yield Release(task.key)


class MapStage(Stage[Item]):
    """Runs `tasks` for each item, as many at once as fit. Each value is delivered once, in any order."""

    def __init__(self, tasks: MapTasks[Item, Any], resources: Resources, planned: PlannedWork | None) -> None:
        slots = planned.at_once if planned else max(resources.slots)
        if not (at_once := tasks_allowed(resources.memory, tasks.scratch, slots)):
            cause = f"one {tasks.stream} task does not fit"
            raise OverBudgetError(resources.memory, peak_memory(1, tasks.scratch), cause)
        needs = Needs(Footprint(0, 0, at_once * tasks.scratch), {tasks.stream: at_once}, in_hand=at_once + 1)
        spec = _MapSpec(MapTasks(tasks.stream, tasks.function, (), tasks.stores, tasks.scratch))
        super().__init__(tasks.stream, spec, needs, tasks.items, planned is not None)
        self._deliver, self._planned = tasks.deliver, planned

    def builder(self, local: bool) -> Builder[Item]:
        return _MapBuilder(self.name, self._planned)

    def receive(self, work: Item, receipt: Receipt) -> Counter[str]:
        self._deliver(work, receipt.value)
        return self.counted(receipt.counts)

    def counted(self, counts: Counter[str]) -> Counter[str]:
        if not self._planned:  # the report's figures can then be compared with the plan's
            return Counter()
        spent = counts.pop(self.name, 0)
        return counts + Counter({self._planned.counts_as: spent})

    def share_of(self, work: Item) -> Share | None:
        return self._planned.share(work) if self._planned else None
