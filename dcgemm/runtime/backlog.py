"""The work that no worker has finished yet."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from dcgemm.plan.assignment import Share
from dcgemm.spec.region import Region
from dcgemm.store.sink import Partial


@dataclass(frozen=True)
class Fold:
    """Add up a patch's first partial sums, into a longer one or into the result."""

    patch: Region
    partials: tuple[range, ...]
    into: Partial


Work = Share | Fold


@dataclass
class _Stored:
    """The partial sums of one patch, by where they start in K."""

    partials: dict[int, range] = field(default_factory=dict)
    folding: bool = False


class Backlog:
    def __init__(self, shares: Iterator[Share], depth: int) -> None:
        self._shares, self._depth = shares, depth
        self._next = next(shares, None)
        self._urgent: deque[Work] = deque()  # folds, and what was lost with a worker
        self._stored: dict[Region, _Stored] = {}
        self._taken = 0

    @property
    def has_work(self) -> bool:
        return bool(self._urgent or self._next)

    @property
    def finished(self) -> bool:
        return not self.has_work and not self._taken

    def take(self) -> Work:
        self._taken += 1
        if self._urgent:
            return self._urgent.popleft()
        assert self._next
        share, self._next = self._next, next(self._shares, None)
        return share

    def give_back(self, work: Work) -> None:
        self._taken -= 1
        self._urgent.append(work)

    def finish(self, work: Work) -> None:
        self._taken -= 1
        covered = work.depth if isinstance(work, Share) else work.into
        if covered is None or len(covered) == self._depth:
            self._stored.pop(work.patch, None)
            return
        stored = self._stored.setdefault(work.patch, _Stored())
        if isinstance(work, Fold):
            stored.folding = False
        stored.partials[covered.start] = covered
        if not stored.folding:
            self._fold(work.patch, stored)

    def _fold(self, patch: Region, stored: _Stored) -> None:
        """Only ever from the start of K on, so that the order of the sum is fixed."""
        stop, run = 0, []
        while stop in stored.partials:
            run.append(stored.partials[stop])
            stop = run[-1].stop
        if len(run) > 1:
            for partial in run:
                del stored.partials[partial.start]
            stored.folding = True
            self._urgent.append(Fold(patch, tuple(run), None if stop == self._depth else range(stop)))
