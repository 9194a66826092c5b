"""What each worker has done for a job."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dcgemm.dashboard.limit import occupancy

MOST_LISTED = 64


@dataclass
class Worker:
    address: str
    number: int
    slots: int = 0
    present: bool = False
    lost: bool = False
    memory: int = 0
    totals: Counter[str] = field(default_factory=Counter)  # over all phases
    heard_until: float = 0  # the time of its latest reading in this phase, by the job's clock
    in_hand: set[Hashable] = field(default_factory=set)
    _reading: Counter[str] = field(default_factory=Counter)  # of this phase's meter
    _started: float = math.inf  # that meter's start, likewise

    def join(self, slots: int) -> None:
        self.slots, self.present, self.lost = slots, True, False
        self._reading, self._started, self.heard_until = Counter(), math.inf, 0

    def read(self, reading: Counter[str], now: float) -> tuple[Counter[str], float, float]:
        """Returns what is new in a reading of its meter, and from when until when that happened."""
        new = reading - self._reading
        self._reading += new
        self.memory = max(self.memory, reading["memory"])
        # The reading that was quickest to arrive places the meter best. Clocks need not agree.
        self._started = min(self._started, now - reading["clock"] / 1e9)
        new["slots"] = self.slots * new["clock"]
        self.totals += new
        start = max(self.heard_until, self._started, 0)
        self.heard_until = max(start, self._started + self._reading["clock"] / 1e9)
        return new, start, self.heard_until

    def to_dict(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "address": self.address,
            "slots": self.slots,
            "lost": self.lost,
            "occupancy": occupancy(self.totals),
            "memory": self.memory,
            **{name: self.totals[name] for name in ("flops", "bytes_read", "bytes_written")},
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

    def to_list(self) -> list[dict[str, Any]]:
        return [worker.to_dict() for worker in sorted(self.values(), key=lambda w: w.lost)[:MOST_LISTED]]
