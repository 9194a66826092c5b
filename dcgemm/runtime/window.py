"""The tasks that are submitted to one worker, and the account of their memory that limits them.

Dask runs whatever it is given, and would read all of A before the first product ended. So tasks are given
to it in order, each only when its result fits in the plan's window beside the values that are still needed.
"""

import concurrent.futures
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key
from distributed import Future

from dcgemm.io.context import IOContext
from dcgemm.io.source import read_whole
from dcgemm.runtime.dask.client import in_background
from dcgemm.runtime.dask.health import Roster
from dcgemm.runtime.dask.opaque import opaque
from dcgemm.runtime.stage import Builder, Instruction, Needs, Receipt, Release, Send, Submit
from dcgemm.runtime.workspace import WorkerUnavailableError

_AHEAD_OF_PRODUCTS = 1 << 40
FAILED = "error", "cancelled"

Outcome = Future[Any] | concurrent.futures.Future[Receipt]


@dataclass
class _Value:
    nbytes: int
    pins: int = 1  # one for the builder, and one for each unfinished task that makes or uses it
    future: Future[Any] | None = None
    released: bool = False


@dataclass
class Progress:
    work: Hashable
    unfinished: int = 1  # tasks, and one until all have been submitted
    flops: int = 0  # done so far


async def _receipt(client: Any, key: Key) -> Receipt:
    """`Client.gather` puts many keys in one request, so one frozen worker would hold up the others'."""
    answer = await client.scheduler.gather(keys=[key])
    if answer["status"] != "OK":
        raise WorkerUnavailableError("it has left with the receipt")
    receipt: Receipt = answer["data"][key]
    return receipt


class Window:
    def __init__(
        self,
        roster: Roster,
        address: str,
        builder: Builder[Any],
        needs: Needs,
        opening: Task,
        notify: Callable[[tuple["Window", Key, Outcome]], None],
    ) -> None:
        self.roster, self.client, self.address, self.builder = roster, roster.client, address, builder
        self.in_hand: list[Progress] = []
        self.received: Counter[str] = Counter()  # the sum of its receipts
        self._needs, self._notify = needs, notify
        self._bytes = self._products = 0
        self._values: dict[Key, _Value] = {opening.key: _Value(0)}
        self._watched: dict[Key, tuple[Submit, Progress, list[Key]]] = {}
        self._pending: Iterator[Instruction] | None = None
        self._held_back: Instruction | None = None
        self._unsent: list[tuple[Task, int]] = [(opening, 2 * _AHEAD_OF_PRODUCTS)]
        self._droppable: list[_Value] = []
        self._serial = itertools.count()

    @property
    def wants_work(self) -> bool:
        return (
            self._pending is None
            and self._products < self._needs.products
            and len(self.in_hand) < self._needs.in_hand
        )

    def take(self, work: Hashable) -> None:
        self.in_hand.append(Progress(work))
        self._pending = self.builder.instructions(work)
        self.advance()

    def advance(self) -> None:
        """Follow the builder's instructions for as long as they fit."""
        if self._pending is None:
            return
        progress = self.in_hand[-1]
        while instruction := self._held_back or next(self._pending, None):
            self._held_back = None
            if isinstance(instruction, Release):
                self._release(instruction.key)
            elif not self._fits(instruction):
                self._held_back = instruction
                return
            elif isinstance(instruction, Send):
                self._send(instruction)
            else:
                self._submit(instruction, progress)
        self._pending = None
        progress.unfinished -= 1

    def flush(self) -> None:
        """Send the new tasks to the scheduler in one graph."""
        if self._unsent and self.in_hand:
            graph = {task.key: task if self.roster.embedded else opaque(task) for task, _ in self._unsent}
            priorities = {task.key: priority for task, priority in self._unsent}
            layer = MaterializedLayer(graph, annotations={"priority": priorities.get})
            futures = self.client.get(
                HighLevelGraph({"dcgemm": layer}, {"dcgemm": set()}),
                list(graph),
                workers=[self.address],
                sync=False,
            )
            self._unsent = []
            for future in futures:
                self._values[future.key].future = future
                if future.key in self._watched:
                    self._watch(future)
        # Only now, since the scheduler must hear of a value's users before it is told to let go of it.
        for value in self._droppable:
            if value.future:
                value.future.release()
        self._droppable = []

    def work_of(self, key: Key) -> Hashable:
        return self._watched[key][1].work

    def finish(self, key: Key) -> Submit:
        """Account for a task that has ended."""
        submit, progress, pinned = self._watched.pop(key)
        progress.unfinished -= 1
        progress.flops += submit.flops
        self._products -= submit.stream == "product"
        if self._values[key].released:
            self._droppable.append(self._values[key])
        for used in pinned:
            self._unpin(used)
        return submit

    def completed(self) -> list[Hashable]:
        """Hand over the work whose tasks have all ended."""
        done = [progress.work for progress in self.in_hand if not progress.unfinished]
        self.in_hand = [progress for progress in self.in_hand if progress.unfinished]
        return done

    def close(self) -> None:
        for value in (*self._values.values(), *self._droppable):
            if value.future:
                value.future.release()

    def _watch(self, future: Future[Any]) -> None:
        def ended(outcome: Outcome) -> None:
            self._notify((self, future.key, outcome))

        def fetch(_: Outcome) -> None:
            if future.status in FAILED:
                ended(future)
            elif self.client.status == "running":
                in_background(self.client, partial(_receipt, self.client, future.key)).add_done_callback(
                    ended
                )

        stays_on_worker = self._watched[future.key][0].stream in ("pad", "product")
        future.add_done_callback(ended if stays_on_worker else fetch)

    def _fits(self, instruction: Submit | Send) -> bool:
        if not self._watched:  # nothing would ever make room
            return True
        room = not instruction.nbytes or self._bytes + instruction.nbytes <= self._needs.memory.window
        return room and self._products < 2 * self._needs.products

    def _submit(self, submit: Submit, progress: Progress) -> None:
        key = submit.task.key
        self._values[key] = value = _Value(submit.nbytes)
        self._bytes += submit.nbytes
        if submit.succeeds:
            earlier = self._values[submit.succeeds]
            value.nbytes, earlier.nbytes = earlier.nbytes, 0
        is_product = submit.stream == "product"
        self._products += is_product
        # Pads and combines leave their slot at once, so they go first. Otherwise the oldest does.
        self._unsent.append((submit.task, _AHEAD_OF_PRODUCTS * (not is_product) - next(self._serial)))
        self._watched[key] = submit, progress, [key, *submit.task.dependencies]
        progress.unfinished += 1
        for used in self._watched[key][2]:
            self._values[used].pins += 1

    def _send(self, send: Send) -> None:
        block = read_whole(send.source, send.region, IOContext())
        scatter = partial(self.client.scatter, {send.key: block}, workers=[self.address], timeout=1)
        futures = self.roster.from_worker(self.address, in_background(self.client, scatter))
        self._values[send.key] = _Value(send.nbytes, future=futures[send.key])
        self._bytes += send.nbytes

    def _release(self, key: Key) -> None:
        value = self._values[key]
        value.released = True
        if key not in self._watched:
            self._droppable.append(value)
        self._unpin(key)

    def _unpin(self, key: Key) -> None:
        value = self._values[key]
        value.pins -= 1
        if not value.pins:
            self._bytes -= self._values.pop(key).nbytes
