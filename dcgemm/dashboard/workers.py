"""What each worker has done for a job."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dcgemm.dashboard.limit import occupancy

MOST_LISTED = 64


@dataclass(eq=False)
class Worker:
    address: str
    number: int
    slots: int = 0
    present: bool = False
    lost: bool = False
    memory: int = 0
    peak: int = 0  # flops per second of a slot
    last_news: float = 0  # when a reading last had any
    totals: Counter[str] = field(default_factory=Counter)  # over all phases
    heard_until: float = 0  # the time of its latest reading in this phase, by the job's clock
    in_hand: set[Hashable] = field(default_factory=set)
    _reading: Counter[str] = field(default_factory=Counter)  # of this phase's meter
    _started: float = math.inf  # that meter's start, likewise

    _planned: Counter[str] = field(default_factory=Counter)  # its totals in the phases that a report counts
    _seconds: float = 0  # that it has spent in those
    _since: float | None = None  # when it joined one that has not ended

    @property
    def loading(self) -> bool:
        return bool(self._reading["loading"] and not self._reading["clock"])

    def join(self, slots: int, now: float, planned: bool) -> None:
        self.slots, self.present, self.lost = slots, True, False
        self.last_news, self._since = now, now if planned else None
        self._reading, self._started, self.heard_until = Counter(), math.inf, 0

    def stop_clock(self, now: float) -> None:
        self._seconds, self._since = self._present_for(now), None

    def use(self, now: float) -> Counter[str]:
        """Give its figures in the planned phases, with its time in them as a report counts that."""
        clock = round(1e9 * self._present_for(now))
        return Counter({**self._planned, "clock": clock, "slots": self.slots * clock})

    def _present_for(self, now: float) -> float:
        return self._seconds + (0 if self._since is None else now - self._since)

    def read(self, reading: Counter[str], now: float, planned: bool) -> tuple[Counter[str], float, float]:
        """Returns what is new in a reading of its meter, and from when until when that happened."""
        new = reading - self._reading
        self._reading += new
        self.memory, self.peak = max(self.memory, reading["memory"]), reading["peak"] or self.peak
        self.last_news = now if new else self.last_news
        if not reading["clock"]:  # its first task has not begun
            self.totals += new
            return new, 0, 0
        # The reading that was quickest to arrive places the meter best. Clocks need not agree.
        self._started = min(self._started, now - reading["clock"] / 1e9)
        new["slots"] = self.slots * new["clock"]
        self.totals += new
        self._planned.update(new if planned else {})
        start = max(self.heard_until, self._started, 0)
        self.heard_until = max(start, self._started + self._reading["clock"] / 1e9)
        return new, start, self.heard_until

    def to_dict(self, now: float) -> dict[str, Any]:
        return {
            "number": self.number,
            "address": self.address,
            "slots": self.slots,
            "lost": self.lost,
            "occupancy": occupancy(self.use(now)),
            "memory": self.memory,
            "flops": self.totals["flops"],
            **{name: self._planned[name] for name in ("bytes_read", "bytes_written")},
        }


class WorkerTable(dict[str, Worker]):
    """By address, and numbered from 1 as they come. Of those that have gone, the latest are remembered."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)

    def __missing__(self, address: str) -> Worker:
        for gone in [worker for worker in self.values() if worker.lost][:-MOST_LISTED]:
            del self[gone.address]
        return self.setdefault(address, Worker(address, next(self._numbers)))

    def present(self) -> list[Worker]:
        return [worker for worker in self.values() if worker.present]

    def occupancy(self, now: float) -> float:
        return occupancy(sum((worker.use(now) for worker in self.values()), Counter()))

    def to_list(self, now: float) -> list[dict[str, Any]]:
        return [worker.to_dict(now) for worker in sorted(self.values(), key=lambda w: w.lost)[:MOST_LISTED]]
