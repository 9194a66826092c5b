"""What a job tells its listeners. The report, the progress bar, the logs and the live page all read these."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from dcgemm.core.region import Region
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.plan import Plan, Share


@dataclass(frozen=True)
class Connected:
    """The job has found its workers."""

    cluster: Cluster
    budget: int  # bytes on each worker


@dataclass(frozen=True)
class StepsPlanned:
    """All the steps of the job are known before the first begins."""

    seconds: Mapping[str, float]  # an estimate for each, by name


@dataclass(frozen=True)
class StepBegan:
    """An operation has been planned. In a job of one operation, it has no name."""

    name: str
    operands: Mapping[str, str | None]  # where each is stored
    plan: Plan | None


@dataclass(frozen=True)
class Resumed:
    """Earlier runs have done this much of the step. What is left of its plan comes next."""

    share: float
    flops: int
    kept: Mapping[Region, tuple[range, ...]] = field(default_factory=dict)  # ranges of K, by write unit


@dataclass(frozen=True)
class StageBegan:
    name: str
    planned: bool  # it does the plan's own work, and is no check or copy


@dataclass(frozen=True)
class WorkerJoined:
    """A worker takes part in this stage."""

    worker: str
    slots: int


@dataclass(frozen=True)
class WorkerLeft:
    """A worker has dropped out of this stage. Another will do the work that it had in hand."""

    worker: str
    amount_lost: int


@dataclass(frozen=True)
class WorkTaken:
    worker: str
    work: Hashable
    share: Share | None


@dataclass(frozen=True)
class WorkDone:
    worker: str
    work: Hashable


@dataclass(frozen=True)
class TaskEnded:
    worker: str
    stream: str  # such as "pad", "product" or "combine"
    amount: int  # of the plan's work
    work: Hashable
    block: Region | None  # of the result, if its work went to less than all of the share's patch


@dataclass(frozen=True)
class Counted:
    """What the report counts of some tasks: bytes, absent chunks, and nanoseconds for each stream."""

    counts: Counter[str]


@dataclass(frozen=True)
class Metered:
    """A reading of a worker's `Meter` in this stage. It may be older than the last."""

    worker: str
    reading: Counter[str]


@dataclass(frozen=True)
class Verified:
    ok: bool
    verdict: str


@dataclass(frozen=True)
class Polled:
    """The workers' health has been checked. That happens about twice a second, whatever else does."""


Event = (
    Connected
    | StepsPlanned
    | StepBegan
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
    | Polled
)
Listener = Callable[[Event], None]
