"""Keeps track of stored partial sums, and says when some can be added up."""

from dataclasses import dataclass, field

from dcgemm.core.region import Region
from dcgemm.io.sink import Partial


@dataclass(frozen=True)
class Fold:
    """Add up a patch's first partial sums, into a longer one or into the result."""

    patch: Region
    partials: tuple[range, ...]
    into: Partial


@dataclass
class _Stored:
    """The partial sums of one patch, by where they start in K."""

    partials: dict[int, range] = field(default_factory=dict)
    folding: bool = False


class Folds:
    """Only ever from the start of K on, so that the order of the sum is fixed."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._stored: dict[Region, _Stored] = {}

    def after_share(self, patch: Region, depth: range) -> Fold | None:
        if len(depth) == self._depth:
            return None
        stored = self._stored.setdefault(patch, _Stored())
        stored.partials[depth.start] = depth
        return None if stored.folding else self._next(patch, stored)

    def after_fold(self, fold: Fold) -> Fold | None:
        if fold.into is None:
            del self._stored[fold.patch]
            return None
        self._stored[fold.patch].folding = False
        return self.after_share(fold.patch, fold.into)

    def _next(self, patch: Region, stored: _Stored) -> Fold | None:
        stop, run = 0, []
        while stop in stored.partials:
            run.append(stored.partials[stop])
            stop = run[-1].stop
        if len(run) < 2:
            return None
        for partial in run:
            del stored.partials[partial.start]
        stored.folding = True
        return Fold(patch, tuple(run), None if stop == self._depth else range(stop))
