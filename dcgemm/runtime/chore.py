"""An errand made from a function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from dcgemm.io.context import IOContext
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source
from dcgemm.runtime.map import Item, Value

Stop = Callable[[], None]
"""Raises if the job has left this worker."""


@dataclass(frozen=True)
class Chore(Generic[Item, Value]):
    stream: str
    perform: Callable[[Item, IOContext, Stop], Value]
    scratch: int
    stores: tuple[Source | Sink, ...]  # all that it reads or writes

    @property
    def resident(self) -> bool:
        return any(store.layout.resident for store in self.stores)

    def check(self) -> None:
        for store in self.stores:
            store.check()

    def __call__(self, item: Item, context: IOContext, stop_if_closed: Stop) -> Value:
        return self.perform(item, context, stop_if_closed)
