"""What the executor asks of a place where tasks run: a Dask cluster, or threads of the caller's process."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Protocol

from dask.typing import Key

from dcgemm.core.arrays import Array
from dcgemm.errors import ClusterError
from dcgemm.io.source import Source
from dcgemm.runtime.stage import Receipt, StageSpec, Submit
from dcgemm.runtime.workers.info import Inquiry, WorkerInfo
from dcgemm.runtime.workers.workspace import Terms

Outcome = Callable[[], Receipt | None]
"""Gives the receipt of a task that has ended, if it sends one, or raises the task's error."""

Notify = Callable[[Key, Outcome], None]
"""Is told, in any thread, of each task that ends."""


class Link(Protocol):
    """Carries one stage's tasks to one worker. The first of them opens the stage's workspace there."""

    def submit(self, tasks: Sequence[tuple[Submit, int]]) -> None:
        """Run each task once its inputs are ready. The highest priority goes first."""

    def send(self, key: Key, block: Array) -> None: ...

    def release(self, keys: Iterable[Key]) -> None:
        """Drop these values once the tasks that were submitted have used them."""


class Cluster(Protocol):
    @property
    def interval(self) -> float:
        """The seconds between two looks at the workers' health."""

    @property
    def options(self) -> dict[str, Any]:
        """The options with which another call would run on it."""

    def wait_for_workers(
        self, sources: Sequence[Source], timeout: float, about: Inquiry = None
    ) -> list[WorkerInfo]:
        """Describe all workers that are in working order, and at least one. Each must see the sources."""

    def no_worker(self, timeout: float) -> ClusterError:
        """Make the error for a wait that has run out."""

    def working(self) -> set[str]:
        """Give the addresses of the workers that are in working order."""

    def describe(self, addresses: Set[str], about: Inquiry) -> list[WorkerInfo]:
        """Describe those of these workers that answer at once. The others may at the next call."""

    def reading(self, token: str) -> Mapping[str, int] | None:
        """Give a recent reading of a workspace's meter."""

    def ask_for_workers(self, tasks: int) -> None:
        """Tell an adaptive cluster of this many more tasks of half a second, or of none."""

    def connect(self, worker: WorkerInfo, terms: Terms, spec: StageSpec, notify: Notify) -> Link: ...

    def disconnect(self, links: Sequence[Any], patience: float) -> None:
        """Stop their tasks and drop their values. Waits up to `patience` seconds for running tasks."""

    def compute(self, collections: Sequence[Any]) -> None:
        """Compute Dask collections in one graph, for their effects."""

    def hold(self, address: str, make: Callable[[str], object]) -> object:
        """Keep `make(worker_id)` on a worker for as long as the handle that this returns is kept."""
