"""Measures where a worker's time goes. Its readings travel in receipts, and in Dask's own heartbeats."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

import psutil

from dcgemm.io.storage.retry import retries

_MEMORY_INTERVAL = 20_000_000  # nanoseconds between looks at the resident memory


class Meter:
    """Every figure only grows, so readings may arrive twice or out of order. Times are in nanoseconds.

    | `pad`, and so on | processor time of the stream's tasks that have ended             |
    | `running pad`    | wall time of all its tasks                                       |
    | `computing`      | wall time of all tasks that only compute                         |
    | `moving`         | time during which any other task, which works on storage, ran    |
    | `clock`          | time since the first task began, when the kernels had loaded     |
    | `memory`         | the most that the resident memory was seen to have grown since   |
    """

    def __init__(self, arithmetic: str | None) -> None:
        """`arithmetic` is the stream that does not touch storage."""
        self._arithmetic, self._process = arithmetic, psutil.Process()
        self._totals, self._taken, self._running = Counter[str](), Counter[str](), Counter[str]()
        self._until = self._resident = self._looked = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def timing(self, stream: str) -> Iterator[None]:
        resident = self._resident or self._process.memory_info().rss
        with self._lock:
            if not self._until:
                self._until, self._resident = time.monotonic_ns(), resident
            self._catch_up()
            self._running[stream] += 1
        start, retried = time.thread_time_ns(), retries.get()
        try:
            yield
        finally:
            with self._lock:
                self._catch_up()
                self._running[stream] -= 1
                self._totals[stream] += time.thread_time_ns() - start
                self._totals["retries"] += retries.get() - retried

    def add(self, counts: Counter[str]) -> None:
        with self._lock:
            self._totals.update(counts)

    def read(self) -> dict[str, int]:
        self._look_at_memory()
        with self._lock:
            return dict(self._reading())

    def take(self) -> Counter[str]:
        """What has been added since the last time."""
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
