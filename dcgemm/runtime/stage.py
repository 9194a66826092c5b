"""A stage, which is what the executor runs: a backlog of work, and how each piece becomes tasks."""

import itertools
import secrets
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dcgemm.backends.protocol import Space
from dcgemm.backends.registry import Requirement
from dcgemm.core.region import Region
from dcgemm.io.source import Source
from dcgemm.runtime.memory import Footprint
from dcgemm.runtime.plan import Share

W = TypeVar("W", bound=Hashable)

_LOOK_AHEAD = 1024  # pieces of work


class StageSpec(Protocol):
    """All that a stage's tasks need to know. It is sent to each worker once."""

    def portable(self) -> Self:
        """Leave out what lives in the caller's process, for a worker in another."""

    def check(self) -> None:
        """Raise unless this process sees the stores that the caller sees."""

    def prepare(self) -> float | None:
        """Load the kernels, which would otherwise hold up the first task. Returns a slot's peak flop rate."""


@dataclass(frozen=True)
class Needs:
    """What a stage takes of each worker."""

    memory: Footprint
    contexts: dict[str, int]  # by stream: how many of its tasks may work on storage at once
    in_hand: int  # pieces of work that a worker holds at most
    products: int = 1  # unfinished ones, at which a worker wants no more work
    demand: int = 0  # tasks of half a second that an adaptive cluster should grow for
    hardware: Requirement | None = None  # that its back end was chosen for
    space: Space | None = None  # of its buffers, if they are on a GPU


@dataclass(frozen=True)
class Receipt:
    """What the last tasks of a piece of work send back."""

    counts: Counter[str]
    value: Any = None


@dataclass(frozen=True)
class Submit:
    """The instruction to run a task."""

    task: Task
    stream: str
    nbytes: int = 0  # of its result
    amount: int = 0  # of the plan's work that it does
    succeeds: Key | None = None  # a partial sum that it carries on, and whose bytes it takes over
    block: Region | None = None  # of the result, to which its work goes
    waits: bool = False  # for all earlier tasks, though it does not depend on them
    stores: Share | None = None  # what is kept once it has ended, even if the rest of its work is lost

    @property
    def sends_receipt(self) -> bool:
        """Whether its result goes to the caller. Those of pads and products stay on the worker."""
        return self.stream not in ("pad", "product")


@dataclass(frozen=True)
class Send:
    """The instruction to copy a block from the caller's memory to the worker."""

    key: Key
    source: Source
    region: Region
    nbytes: int


@dataclass(frozen=True)
class Release:
    """The instruction that no later task uses this value."""

    key: Key


Instruction = Submit | Send | Release


def workspace_key(token: str) -> Key:
    return f"workspace-{token}", 0


class Builder(ABC, Generic[W]):
    """Turns pieces of work into the tasks of one worker."""

    def __init__(self) -> None:
        # Fresh each time, since Dask returns the old result for a key that it knows.
        # The leading digit keeps the token out of the stream's name.
        self.token, self._serial = f"0{secrets.token_hex(8)}", itertools.count()

    @abstractmethod
    def instructions(self, work: W) -> Iterator[Instruction]:
        """Yield them lazily, in the order in which the tasks should run."""

    def task(self, stream: str, function: Callable[..., Any], *arguments: Any) -> Task:
        """Make a task that calls `function(workspace, *arguments)`."""
        key = f"{stream}-{self.token}", next(self._serial)
        return Task(key, function, TaskRef(workspace_key(self.token)), *arguments)


class Stage(ABC, Generic[W]):
    """The work that no worker has finished yet. `planned` says whether it counts as the plan's progress."""

    affinity: dict[Hashable, str] | None = None  # the worker that has cached each piece's operands

    def __init__(self, name: str, spec: StageSpec, needs: Needs, work: Iterable[W], planned: bool) -> None:
        self.name, self.spec, self.needs, self.planned = name, spec, needs, planned
        self._later = iter(work)
        self._next = next(self._later, None)
        self._urgent: deque[W] = deque()  # what others wait for, and what was lost with a worker
        self._taken = 0

    @abstractmethod
    def builder(self, local: bool) -> Builder[W]:
        """Make one for a worker that joins, in the caller's process or another."""

    @abstractmethod
    def receive(self, work: W, receipt: Receipt) -> Counter[str]:
        """Take a task's receipt, and return what the report should count of it."""

    @abstractmethod
    def share_of(self, work: W) -> Share | None:
        """Say which part of the result a piece of work computes, if any."""

    def counted(self, counts: Counter[str]) -> Counter[str]:
        """Select what the report should count of a worker's figures."""
        return counts

    @property
    def has_work(self) -> bool:
        return bool(self._urgent) or self._next is not None

    @property
    def finished(self) -> bool:
        return not self.has_work and not self._taken

    def take(self, worker: str) -> W:
        self._taken += 1
        if self.affinity is not None:
            return self._take_own(worker, self.affinity)
        return self._urgent.popleft() if self._urgent else self._advance()

    def give_back(self, work: W) -> None:
        self._taken -= 1
        self._urgent.append(work)

    def finish(self, work: W) -> Counter[str]:
        """Note that all of a piece's tasks have ended. Returns what the report should count of that."""
        self._taken -= 1
        return Counter()

    def _take_own(self, worker: str, affinity: dict[Hashable, str]) -> W:
        """Give a worker another's work only if it would otherwise stand idle."""
        while self._next is not None and len(self._urgent) < _LOOK_AHEAD:
            self._urgent.append(self._advance())
        work = next((work for work in self._urgent if affinity.get(work, worker) == worker), self._urgent[-1])
        self._urgent.remove(work)
        affinity.setdefault(work, worker)
        return work

    def _advance(self) -> W:
        assert self._next is not None
        work, self._next = self._next, next(self._later, None)
        return work
