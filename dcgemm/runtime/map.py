"""A phase of independent tasks that read or write storage, and send back something small."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from dcgemm.core.resources import Resources
from dcgemm.io.context import IOContext
from dcgemm.runtime.events import Counted, Listener
from dcgemm.runtime.memory import Footprint, budget_error
from dcgemm.runtime.stage import Builder, Instruction, Needs, Receipt, Release, Stage, Submit
from dcgemm.runtime.workspace import Workspace

Item = TypeVar("Item", bound=Hashable)
Item_contra = TypeVar("Item_contra", bound=Hashable, contravariant=True)
Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)


class Errand(Protocol[Item_contra, Value_co]):
    """A function that may run twice on an item. It is pickled once for each worker."""

    @property
    def stream(self) -> str:
        """The name of its tasks."""

    @property
    def scratch(self) -> int:
        """Bytes that one call needs, its context's buffers and its value included."""

    @property
    def resident(self) -> bool:
        """Whether it uses something that lives in the caller's process, and so must run there."""

    def check(self) -> None:
        """Raise unless this process sees the stores that the caller sees."""

    def __call__(
        self, item: Item_contra, context: IOContext, stop_if_closed: Callable[[], None]
    ) -> Value_co: ...


@dataclass(frozen=True)
class _Briefing:
    errand: Errand[Any, Any]

    def portable(self) -> Self:
        return self

    def check(self) -> None:
        self.errand.check()

    def prepare(self) -> None:
        """There are no kernels to load."""


def run_errand(workspace: Workspace[_Briefing], item: Hashable) -> Receipt:
    errand = workspace.job.errand
    with workspace.moving(errand.stream) as context:
        value = errand(item, context, workspace.stop_if_closed)
    return Receipt(workspace.take_counts(), value)


class _Builder(Builder[Item]):
    def __init__(self, stream: str) -> None:
        super().__init__()
        self._stream = stream

    def instructions(self, work: Item) -> Iterator[Instruction]:
        task = self._task(self._stream, run_errand, work)
        yield Submit(task, self._stream)
        yield Release(task.key)


class Errands(Stage[Item], Generic[Item, Value]):
    """`deliver` gets each item's value exactly once, in any order.

    If they are the operation itself, its report counts their bytes, and their time as stream `counts_as`.
    """

    def __init__(
        self,
        errand: Errand[Item, Value],
        items: Iterable[Item],
        deliver: Callable[[Item, Value], object],
        resources: Resources,
        emit: Listener,
        counts_as: str | None = None,
    ) -> None:
        def footprint(at_once: int) -> Footprint:
            return Footprint(0, 0, at_once * errand.scratch)

        at_once = sum(footprint(count + 1).total <= resources.memory for count in range(max(resources.slots)))
        if not at_once:
            raise budget_error(resources.memory, footprint(1).total, f"one {errand.stream} task does not fit")
        needs = Needs(footprint(at_once), {errand.stream: at_once}, in_hand=at_once + 1)
        super().__init__(_Briefing(errand), needs, iter(items))
        self.counts: Counter[str] = Counter()
        self._stream, self._deliver, self._emit, self._counts_as = errand.stream, deliver, emit, counts_as

    def builder(self, local: bool) -> Builder[Item]:
        return _Builder(self._stream)

    def receive(self, work: Item, receipt: Receipt) -> None:
        # The report's bytes are the operation's own, so that they can be compared with its plan.
        own = Counter(receipt.counts if self._counts_as else ())
        own[self._counts_as or self._stream] = receipt.counts[self._stream]
        self._emit(Counted(own))
        self.counts.update(receipt.counts)
        self._deliver(work, receipt.value)
