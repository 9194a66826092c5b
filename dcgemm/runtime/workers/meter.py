"""Measures where a worker's time goes. Its readings travel in receipts, and in Dask's own heartbeats."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import psutil

from dcgemm.core.arrays import Piece
from dcgemm.io.storage.retry import retries

_MEMORY_INTERVAL = 20_000_000  # nanoseconds between looks at the resident memory
_MOVED = "bytes_read", "bytes_written"
_process = cache(psutil.Process)


@dataclass(eq=False)
class _Task:
    """A running task, and how much of its work is in the totals already."""

    stream: str
    counts: Counter[str]
    began: int  # by its thread's processor time
    clock: Callable[[], int]  # reads that from any thread
    told: Counter[str] = field(default_factory=Counter)

    def news(self, counts: dict[str, int]) -> Counter[str]:
        self.told += (new := Counter(counts) - self.told)
        return new


class Meter:
    """Every figure only grows, so readings may arrive twice or out of order. Times are in nanoseconds.

    | `pad`, and so on | processor time of the stream's tasks                             |
    | `running pad`    | their wall time                                                  |
    | `computing`      | wall time of all tasks that only compute, or between their reads |
    | `streaming`      | processor time in which products read a factor for themselves    |
    | `moving`         | time during which any other task, which works on storage, ran    |
    | `loading`        | time spent loading or compiling kernels                          |
    | `clock`          | time since the first task began, after that                      |
    | `shared`         | time during which another job had tasks on the worker            |
    | `memory`         | the most that the resident memory was seen to have grown since   |
    | `peak`           | the flops per second of one slot, if the stage computes any      |
    """

    def __init__(self, arithmetic: str | None) -> None:
        """`arithmetic` is the stream that does not touch storage."""
        self._arithmetic, self._process = arithmetic, _process(os.getpid())
        self._totals, self._taken, self._running = Counter[str](), Counter[str](), Counter[str]()
        self._tasks: set[_Task] = set()
        self._until = self._resident = self._looked = self._read_at = self._loading_since = 0
        self._lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def load(self, prepare: Callable[[], float | None]) -> None:
        """Time the loading of kernels, which gives a slot's peak."""
        self._loading_since = time.monotonic_ns()
        peak = prepare()
        with self._lock:
            self._totals.update(loading=time.monotonic_ns() - self._loading_since, peak=round(peak or 0))
            self._loading_since = 0

    @contextlib.contextmanager
    def timing(self, stream: str, counts: Counter[str]) -> Iterator[None]:
        """Time a task, and add what it puts in `counts`."""
        resident = self._resident or self._process.memory_info().rss
        task, retried = _Task(stream, counts, time.thread_time_ns(), _thread_clock()), retries.get()
        with self._lock:
            if not self._until:
                self._until = self._looked = time.monotonic_ns()
                self._resident = resident
            self._catch_up()
            self._running[stream] += 1
            self._tasks.add(task)
        try:
            yield
        finally:
            with self._lock:
                self._catch_up()
                self._running[stream] -= 1
                self._tasks.remove(task)
                counts.update(
                    {stream: time.thread_time_ns() - task.began, "retries": retries.get() - retried}
                )
                self._totals.update(task.news(counts) if task.told else counts)

    def read(self, shared: bool = False) -> dict[str, int]:
        """Give all figures, with those of running tasks. `shared` says that another job is running too."""
        self._look_at_memory()
        with self._lock:
            for task in self._tasks:
                moved = {name: task.counts[name] for name in _MOVED}
                self._totals.update(task.news(moved | {task.stream: task.clock() - task.began}))
            reading = self._reading()
            reading["shared"] += shared * (reading["clock"] - self._read_at)
            self._read_at = reading["clock"]
            since = self._loading_since
            return dict(reading) | ({"loading": time.monotonic_ns() - since} if since else {})

    def take(self) -> Counter[str]:
        """Give what has been added since the last time."""
        self._look_at_memory()
        with self._lock:
            counts = self._reading() - self._taken
            self._taken += counts
        return counts

    def _reading(self) -> Counter[str]:
        if self._until:
            self._catch_up()
        return self._totals

    def _look_at_memory(self) -> None:
        """Not under the lock: the system call gives up the GIL, and every task would queue behind it."""
        if self._until and (now := time.monotonic_ns()) - self._looked > _MEMORY_INTERVAL:
            self._looked, grown = now, self._process.memory_info().rss - self._resident
            with self._lock:
                self._totals["memory"] = max(self._totals["memory"], grown)

    def _catch_up(self) -> None:
        passed = time.monotonic_ns() - self._until
        self._until += passed
        for stream, tasks in self._running.items():
            self._totals[f"running {stream}"] += tasks * passed
        computing = self._running[self._arithmetic] if self._arithmetic else 0
        self._totals["computing"] += computing * passed
        self._totals["moving"] += passed * (self._running.total() > computing)
        self._totals["clock"] += passed


def multiplied(pieces: Iterator[Piece], counts: Counter[str]) -> Iterator[Piece]:
    """Pass on the pieces that a product reads, and count the reading apart from what it does with each."""
    began = time.thread_time_ns()
    for piece in pieces:
        counts["streaming"] += time.thread_time_ns() - began
        given = time.monotonic_ns()
        yield piece
        counts["computing"] += time.monotonic_ns() - given
        began = time.thread_time_ns()


def _thread_clock() -> Callable[[], int]:
    """Give a way for other threads to read this one's processor time. Only some systems have one."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return int
    return partial(time.clock_gettime_ns, time.pthread_getcpuclockid(threading.get_ident()))
