"""What a run tells its listeners. The report and the progress bar are both made from these."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TaskEnded:
    worker: str
    stream: str  # "pad", "product" or "combine"
    flops: int


@dataclass(frozen=True)
class Counted:
    """A worker's counters since its last such event: bytes, absent chunks, and nanoseconds per stream."""

    counts: Counter[str]


@dataclass(frozen=True)
class WorkerJoined:
    worker: str
    slots: int


@dataclass(frozen=True)
class WorkerLeft:
    worker: str
    flops_lost: int  # which another worker will do again


@dataclass(frozen=True)
class Resumed:
    """Work that earlier runs have done."""

    share: float
    flops: int


Event = Resumed | TaskEnded | Counted | WorkerJoined | WorkerLeft
Listener = Callable[[Event], None]
