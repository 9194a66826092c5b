"""What a job tells its listeners. The report, the progress bar, the logs and the live page all read these."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dcgemm.core.region import Region
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.plan import Plan, Share

if TYPE_CHECKING:
    from dcgemm.runtime.reporting.report import Report


@dataclass(frozen=True)
class Connecting:
    """The job looks for its workers, and may have to wait for them."""

    cluster: Cluster


@dataclass(frozen=True)
class Connected:
    """It has found them."""

    budget: int  # bytes on each worker


@dataclass(frozen=True)
class Waiting:
    """No worker takes part in this stage."""

    cause: str  # there are no "workers", or another job has their "memory"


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
class StepEnded:
    report: "Report"


@dataclass(frozen=True)
class Keeping:
    """Says whether the same call would resume from what the step stores, and how much of that is void."""

    resumes: bool
    lost: float = 0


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
class StageEnded:
    """Its workers have stopped, whether or not it is finished."""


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
    stored: Share | None = None  # what it has put in the output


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
class CheckBegan:
    nbytes: int  # that the verification will read, roughly


@dataclass(frozen=True)
class Verified:
    ok: bool
    verdict: str


@dataclass(frozen=True)
class Polled:
    """The workers' health has been checked. That happens about twice a second, whatever else does."""


Event = (
    Connecting
    | Connected
    | Waiting
    | StepsPlanned
    | StepBegan
    | StepEnded
    | Keeping
    | Resumed
    | StageBegan
    | StageEnded
    | WorkerJoined
    | WorkerLeft
    | WorkTaken
    | WorkDone
    | TaskEnded
    | Counted
    | Metered
    | CheckBegan
    | Verified
    | Polled
)
Listener = Callable[[Event], None]
