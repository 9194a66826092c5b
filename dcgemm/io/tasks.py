"""Describes work on stores that can be shared out. The runtime's map stage runs it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dcgemm.io.context import IOContext
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source

Item = TypeVar("Item", bound=Hashable)
Value = TypeVar("Value")


def _discard(item: object, value: object) -> None:
    pass


@dataclass(frozen=True)
class MapTasks(Generic[Item, Value]):
    """One call of `function` for each item. A call may run twice, and returns something small."""

    stream: str  # the name of the tasks
    function: Callable[[Item, IOContext], Value]  # pickled once for each worker
    items: Iterable[Item]
    stores: Sequence[Source | Sink]  # all that it reads or writes
    scratch: int  # bytes that one call needs, with its context's buffers and its value
    deliver: Callable[[Item, Value], object] = _discard  # called in the caller's process

    @property
    def resident(self) -> bool:
        """Whether they use something that lives in the caller's process, and so must run there."""
        return any(store.layout.resident for store in self.stores)


Mapper = Callable[[MapTasks[Any, Any]], object]
"""Runs such tasks, wherever the job has workers."""
