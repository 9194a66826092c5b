"""What a run tells its listeners. The report, the progress bar, the logs and the dashboard all read these."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from dcgemm.core.region import Region
from dcgemm.runtime.plan import Plan


@dataclass(frozen=True)
class Planned:
    plan: Plan


@dataclass(frozen=True)
class Resumed:
    """Work that earlier runs have done. What is left of the plan comes next."""

    share: float
    flops: int
    kept: Mapping[Region, tuple[range, ...]] = field(default_factory=dict)  # ranges of K, by write unit


@dataclass(frozen=True)
class StageBegan:
    name: str


@dataclass(frozen=True)
class WorkerJoined:
    """For one phase."""

    worker: str
    slots: int


@dataclass(frozen=True)
class WorkerLeft:
    """Before the phase's end. Another worker will do the work that it had in hand."""

    worker: str
    flops_lost: int


@dataclass(frozen=True)
class WorkTaken:
    worker: str
    work: Hashable


@dataclass(frozen=True)
class WorkDone:
    worker: str
    work: Hashable


@dataclass(frozen=True)
class TaskEnded:
    worker: str
    stream: str  # such as "pad", "product" or "combine"
    flops: int
    work: Hashable
    block: Region | None  # of the output, if its flops went to less than all of the work's patch


@dataclass(frozen=True)
class Counted:
    """A worker's counters since its last such event: bytes, absent chunks, and nanoseconds per stream."""

    counts: Counter[str]


@dataclass(frozen=True)
class Metered:
    """A reading of a worker's `Meter` in this phase. It may be older than the last."""

    worker: str
    reading: Counter[str]


@dataclass(frozen=True)
class Verified:
    ok: bool
    verdict: str


@dataclass(frozen=True)
class RollCalled:
    """About twice a second, even while nothing else happens."""


Event = (
    Planned
    | Resumed
    | StageBegan
    | WorkerJoined
    | WorkerLeft
    | WorkTaken
    | WorkDone
    | TaskEnded
    | Counted
    | Metered
    | Verified
    | RollCalled
)
Listener = Callable[[Event], None]
