"""What the executor runs: a backlog of work, and the instructions that turn each piece into tasks."""

import itertools
import secrets
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.protocol import Space
from dcgemm.core.region import Region
from dcgemm.io.source import Source
from dcgemm.runtime.memory import Footprint

W = TypeVar("W", bound=Hashable)

_LOOK_AHEAD = 1024  # pieces of work


class Briefing(Protocol):
    """All that a worker needs to know about a phase. It is sent to each worker once."""

    def portable(self) -> Self:
        """For a worker in another process."""

    def check(self) -> None:
        """Raise unless this process sees the stores that the caller sees."""

    def prepare(self) -> None:
        """Do what would otherwise hold up the first task."""


@dataclass(frozen=True)
class Needs:
    """What a phase takes of each worker."""

    memory: Footprint
    contexts: dict[str, int]  # by stream: tasks that may work on storage at once
    in_hand: int  # pieces of work
    products: int = 1  # unfinished ones, at which a worker wants no more work
    demand: int = 0  # tasks of half a second that an adaptive cluster should grow for
    gpu: Gpu | None = None  # the kind that its kernels were chosen for
    space: Space | None = None  # of its buffers, if they are not on the host


@dataclass(frozen=True)
class Receipt:
    """What the last tasks of a piece of work send back."""

    counts: Counter[str]
    value: Any = None


@dataclass(frozen=True)
class Submit:
    task: Task
    stream: str
    nbytes: int = 0  # of its result
    flops: int = 0
    succeeds: Key | None = None  # a partial sum that it carries on, and whose bytes it takes over
    block: Region | None = None  # of the output, to which its flops go


@dataclass(frozen=True)
class Send:
    """Copy a block from the caller's memory to the worker."""

    key: Key
    source: Source
    region: Region
    nbytes: int


@dataclass(frozen=True)
class Release:
    """No later task uses this value."""

    key: Key


Instruction = Submit | Send | Release


class Builder(ABC, Generic[W]):
    """Makes one worker's tasks."""

    def __init__(self) -> None:
        # Fresh each time, since Dask returns the old result for a key that it knows.
        # The leading digit keeps the token out of the stream's name.
        self.token, self._serial = f"0{secrets.token_hex(8)}", itertools.count()
        self.workspace: Key = (f"workspace-{self.token}", 0)

    @abstractmethod
    def instructions(self, work: W) -> Iterator[Instruction]:
        """Lazily, in the order in which the tasks should run."""

    def _task(self, stream: str, function: Callable[..., Any], *arguments: Any) -> Task:
        return Task(
            (f"{stream}-{self.token}", next(self._serial)), function, TaskRef(self.workspace), *arguments
        )


class Stage(ABC, Generic[W]):
    """The work that no worker has finished yet."""

    homes: dict[Hashable, str] | None = None  # the worker that first did each piece, if it keeps the operands

    def __init__(self, job: Briefing, needs: Needs, work: Iterator[W]) -> None:
        self.job, self.needs = job, needs
        self._later, self._next = work, next(work, None)
        self._urgent: deque[W] = deque()  # what others wait for, and what was lost with a worker
        self._taken = 0

    @abstractmethod
    def builder(self, local: bool) -> Builder[W]:
        """For a worker that joins, in the caller's process or another."""

    @abstractmethod
    def receive(self, work: W, receipt: Receipt) -> None: ...

    @property
    def name(self) -> str:
        """That of its tasks, if they are of one kind."""
        streams = list(self.needs.contexts)
        return streams[0] if len(streams) == 1 else "multiply"

    @property
    def has_work(self) -> bool:
        return bool(self._urgent) or self._next is not None

    @property
    def finished(self) -> bool:
        return not self.has_work and not self._taken

    def take(self, worker: str) -> W:
        self._taken += 1
        if self.homes is not None:
            return self._take_own(worker, self.homes)
        return self._urgent.popleft() if self._urgent else self._advance()

    def _take_own(self, worker: str, homes: dict[Hashable, str]) -> W:
        """A worker takes another's work only if it would otherwise stand idle."""
        while self._next is not None and len(self._urgent) < _LOOK_AHEAD:
            self._urgent.append(self._advance())
        work = next((work for work in self._urgent if homes.get(work, worker) == worker), self._urgent[-1])
        self._urgent.remove(work)
        homes.setdefault(work, worker)
        return work

    def _advance(self) -> W:
        assert self._next is not None
        work, self._next = self._next, next(self._later, None)
        return work

    def give_back(self, work: W) -> None:
        self._taken -= 1
        self._urgent.append(work)

    def finish(self, work: W) -> None:
        self._taken -= 1
