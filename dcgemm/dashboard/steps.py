"""What is shown of the step that a job has come to: its plan, its map, and how much of it is kept."""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from dcgemm.core.region import Region
from dcgemm.dashboard.blocks import BlockMap
from dcgemm.runtime.plan import Plan, Share
from dcgemm.runtime.reporting.events import TaskEnded


class Step:
    def __init__(self, operands: Mapping[str, str | None] | None = None, plan: Plan | None = None) -> None:
        self.operands, self._plan = operands or {}, plan
        self.plan_text, self._figures = (repr(plan), plan.to_dict()) if plan else ("", {})
        self.on_gpus, self._total = bool(plan and plan.device == "cuda"), plan.amount[0] if plan else 0
        self.resumes = self.ended = False
        self.forgotten = 0.0  # the share of its work that was found wrong
        self.checking: tuple[int, int] | None = None  # the bytes read before its check, and those that takes
        self.map: BlockMap | None = None
        self._in_hand: Counter[Hashable] = Counter()  # the amount that each piece of work has done
        self.draw(0, {})

    @functools.cached_property
    def advice(self) -> list[str]:
        return self._plan.advice() if self._plan else []

    def draw(self, share: float, kept: Mapping[Region, Sequence[range]]) -> None:
        """Begin the map, with what earlier runs have kept."""
        if self._plan and (grid := self._plan.grid()) and grid.shape and all(grid.shape):
            self.map = BlockMap(grid, self._total, share, kept, self._plan.blocks)

    def flops_of(self, amount: int) -> int:
        return round(amount * self._plan.flops / (self._total or 1)) if self._plan else 0

    def take(self, work: Hashable, share: Share | None, worker: int) -> None:
        self._in_hand[work] = 0
        if self.map and share:
            self.map.take(work, share, worker)

    def advance(self, event: TaskEnded) -> None:
        if event.work in self._in_hand:
            self._in_hand[event.work] += event.amount
            if self.map:
                self.map.advance(event.work, event.block, event.amount, event.stored)

    def release(self, work: Hashable, stored: bool) -> None:
        if self._in_hand.pop(work, None) is not None and self.map:
            self.map.release(work, stored)

    def stop(self, done: float) -> float:
        """Drop the work in hand, of which only what was stored stays. Returns the share that is kept."""
        stored = self.map.stop() if self.map else 0
        kept = (done - self._in_hand.total()) / (self._total or 1) + stored - self.forgotten
        return max(0, min(kept, 1)) if self.resumes else 0

    def checked(self, bytes_read: int) -> float | None:
        """Estimate how far its check has come, if one is running."""
        return self.checking and min((bytes_read - self.checking[0]) / max(self.checking[1], 1), 0.99)

    def needed_rate(self, peak: float) -> float | None:
        """Give the bytes per second that storage must read and write, to keep up with this arithmetic."""
        if not (self._plan and self._plan.flops and peak):
            return None
        return float(self._figures["bytes_read"] + self._figures["bytes_written"]) * peak / self._plan.flops
