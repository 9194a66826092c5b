"""The tasks that are submitted to one worker, and the account of their memory that limits them.

A worker runs whatever it is given, and would read all of A before the first product ended. So tasks are given
to it in order, each only when its result fits in the plan's window beside the values that are still needed.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from dcgemm.io.context import IOContext
from dcgemm.io.source import read_whole
from dcgemm.runtime.cluster import Link
from dcgemm.runtime.stage import Builder, Instruction, Needs, Release, Send, Submit, workspace_key

_AHEAD_OF_PRODUCTS = 1 << 40


@dataclass
class _Value:
    nbytes: int
    pins: int = 1  # one for the builder, and one for each unfinished task that makes or uses it
    released: bool = False


@dataclass
class InHand:
    """A piece of work that a worker has taken."""

    work: Hashable
    unfinished: int = 1  # tasks, and one until all have been submitted
    amount: int = 0  # done so far


class Window:
    def __init__(self, address: str, builder: Builder[Any], needs: Needs, link: Link) -> None:
        self.address, self.builder, self.link, self._needs = address, builder, link, needs
        self.in_hand: list[InHand] = []
        self.received: Counter[str] = Counter()  # the sum of its receipts
        self.heard: Counter[str] = Counter()  # the latest reading of its meter that came without one
        self._bytes = self._products = 0
        self._values: dict[Key, _Value] = {workspace_key(builder.token): _Value(0)}
        self._unfinished: dict[Key, tuple[Submit, InHand]] = {}
        self._pending: Iterator[Instruction] | None = None
        self._held_back: Instruction | None = None
        self._unsent: list[tuple[Submit, int]] = []
        self._droppable: list[Key] = []
        self._serial = itertools.count()

    @property
    def wants_work(self) -> bool:
        return (
            self._pending is None
            and self._products < self._needs.products
            and len(self.in_hand) < self._needs.in_hand
        )

    def take(self, work: Hashable) -> None:
        self.in_hand.append(InHand(work))
        self._pending = self.builder.instructions(work)
        self.advance()

    def advance(self) -> None:
        """Follow the builder's instructions for as long as they fit."""
        if self._pending is None:
            return
        piece = self.in_hand[-1]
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
                self._submit(instruction, piece)
        self._pending = None
        piece.unfinished -= 1

    def flush(self) -> None:
        """Hand the new tasks to the worker, all at once."""
        unsent, droppable, self._unsent, self._droppable = self._unsent, self._droppable, [], []
        if unsent:
            self.link.submit(unsent)
        # Only now, since the worker must hear of a value's users before it is told to let go of it.
        self.link.release(droppable)

    def work_of(self, key: Key) -> Hashable:
        return self._unfinished[key][1].work

    def finish(self, key: Key) -> Submit:
        """Account for a task that has ended."""
        submit, piece = self._unfinished.pop(key)
        piece.unfinished -= 1
        piece.amount += submit.amount
        self._products -= submit.stream == "product"
        if self._values[key].released:
            self._droppable.append(key)
        for used in (key, *submit.task.dependencies):
            self._unpin(used)
        return submit

    def completed(self) -> list[Hashable]:
        """Hand over the work whose tasks have all ended."""
        done = [piece.work for piece in self.in_hand if not piece.unfinished]
        self.in_hand = [piece for piece in self.in_hand if piece.unfinished]
        return done

    def _fits(self, instruction: Submit | Send) -> bool:
        if not self._unfinished:  # nothing would ever make room
            return True
        if isinstance(instruction, Submit) and instruction.waits:
            return False
        room = not instruction.nbytes or self._bytes + instruction.nbytes <= self._needs.memory.window
        return room and self._products < 2 * self._needs.products

    def _submit(self, submit: Submit, piece: InHand) -> None:
        key = submit.task.key
        self._values[key] = value = _Value(submit.nbytes)
        self._bytes += submit.nbytes
        if submit.succeeds:
            earlier = self._values[submit.succeeds]
            value.nbytes, earlier.nbytes = earlier.nbytes, 0
        is_product = submit.stream == "product"
        self._products += is_product
        # Pads and combines leave their slot at once, so they go first. Otherwise the oldest does.
        self._unsent.append((submit, _AHEAD_OF_PRODUCTS * (not is_product) - next(self._serial)))
        self._unfinished[key] = submit, piece
        piece.unfinished += 1
        for used in (key, *submit.task.dependencies):
            self._values[used].pins += 1

    def _send(self, send: Send) -> None:
        self.link.send(send.key, read_whole(send.source, send.region, IOContext()))
        self._values[send.key] = _Value(send.nbytes)
        self._bytes += send.nbytes

    def _release(self, key: Key) -> None:
        self._values[key].released = True
        if key not in self._unfinished:
            self._droppable.append(key)
        self._unpin(key)

    def _unpin(self, key: Key) -> None:
        value = self._values[key]
        value.pins -= 1
        if not value.pins:
            self._bytes -= self._values.pop(key).nbytes
