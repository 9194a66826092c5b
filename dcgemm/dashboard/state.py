"""All that is shown of one job, in bounded space. docs/monitoring.md describes its JSON."""

import secrets
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.dashboard.blocks import BlockMap, map_of
from dcgemm.dashboard.limit import find_limit, occupancy, streams
from dcgemm.dashboard.timeline import Timeline
from dcgemm.dashboard.workers import Worker, Workers
from dcgemm.runtime import events
from dcgemm.runtime.plan import Plan

_RECENT = 120  # roll calls, or about a minute
_LONGEST_TEXT = 1000
_CHORES = "recheck", "verify", "copy"  # phases that do none of the plan's work


@dataclass(frozen=True)
class Title:
    """What a job is called. Places are free of credentials, and None stands for the caller's memory."""

    operation: str
    operands: Mapping[str, str | None]
    out: str | None
    run_id: str | None


class JobState:
    """Times are in seconds since the job began."""

    def __init__(self, title: Title, budget: int, started: float) -> None:
        self._title, self._budget, self._started, self._id = title, budget, started, secrets.token_hex(6)
        self._plan: Plan | None = None
        self._pieces, self._flops_a_piece, self._begun = 0, 0, False  # of the plan's own work
        self._plan_text, self._phase, self._resumed = "", "", events.Resumed(0, 0)
        self._map: BlockMap | None = None
        self._verified: events.Verified | None = None
        self._timeline, self._workers = Timeline(), Workers()
        self._totals, self._counted = Counter[str](), Counter[str]()
        self._history: deque[tuple[float, Counter[str]]] = deque([(0, Counter())], _RECENT)

    def apply(self, event: events.Event, now: float) -> None:
        match event:
            case events.Planned(plan):
                self._plan, self._plan_text, self._map = plan, repr(plan), map_of(plan)
                if isinstance(plan, ProductPlan):
                    self._pieces = plan.patches
                else:  # its tasks do not say their flops
                    self._pieces, self._flops_a_piece = plan.blocks, plan.flops // max(plan.blocks, 1)
            case events.Resumed(share, _, kept):
                self._resumed, self._begun = events.Resumed(share, event.flops), True
                if self._map:
                    self._map.resume(share, kept)
            case events.StageBegan(name):
                if name != self._phase:
                    self._phase, self._history = name, deque([(now, self._totals.copy())], _RECENT)
                for worker in self._workers.values():
                    worker.present = False
            case events.RollCalled():
                self._history.append((now, self._totals.copy()))
            case events.Verified():
                self._verified = event
            case events.Counted(counts):
                self._counted += counts
            case _:
                self._apply_to(self._workers[event.worker], event, now)

    def _apply_to(self, worker: Worker, event: events.Event, now: float) -> None:
        planned = self._begun and self._phase not in _CHORES
        blocks = self._map if planned else None
        match event:
            case events.WorkerJoined(_, slots):
                worker.join(slots)
            case events.WorkTaken(_, work):
                worker.in_hand.add(work)
                if blocks:
                    blocks.take(work, worker.number)
            case events.TaskEnded(_, _, flops, work, block):
                self._totals.update(tasks=1, flops=flops)
                worker.totals["flops"] += flops
                if blocks:
                    blocks.advance(work, block, flops)
            case events.WorkDone(_, work):
                worker.in_hand.discard(work)
                for totals in (self._totals, worker.totals) if planned else ():
                    totals.update(pieces=1, flops=self._flops_a_piece)
                if blocks:
                    blocks.release(work, stored=True)
            case events.WorkerLeft(_, flops_lost):
                self._totals.update(flops_lost=flops_lost, given_again=len(worker.in_hand))
                while worker.in_hand:
                    work = worker.in_hand.pop()
                    if blocks:
                        blocks.release(work, stored=False)
                worker.present, worker.lost = False, True
            case events.Metered(_, reading):
                new, start, stop = worker.read(reading, now)
                self._totals += new
                for stream in streams(new) if start < stop and new["clock"] else ():
                    self._timeline.add(stream, start, stop, new[f"running {stream}"] / new["clock"])

    def to_dict(self, now: float, state: str = "running", error: str | None = None) -> dict[str, Any]:
        """While it runs, the rates are those of the last minute. Then they are the whole job's."""
        running, totals, title = state == "running", self._totals, self._title
        since, before = self._history[0] if running else (0, Counter())
        recent, seconds = totals - before, max(now - since, 1e-3)
        progress = 1 if state == "finished" else self._progress(totals)
        pace = (progress - (self._progress(before) or 0)) / seconds if running and progress else 0
        limit, present = find_limit(recent), self._workers.present()
        heard = [worker.heard_until for worker in present if worker.in_hand and worker.heard_until]
        # A result in the caller's memory is written there, where no worker's meter sees it.
        moved = totals | self._counted
        return {
            "id": self._id,
            "operation": title.operation,
            "operands": {name: _text(place) for name, place in title.operands.items()},
            "out": _text(title.out),
            "run_id": _text(title.run_id),
            "state": "failed" if self._verified and not self._verified.ok else state,
            "error": _text(error),
            "verification": self._verified and self._verified.verdict,
            "phase": self._phase if running else None,
            "started": self._started,
            "seconds": now,
            "progress": progress,
            "seconds_left": (1 - progress) / pace if progress and progress < 1 and pace > 0 else None,
            "flops": self._plan.flops if self._plan else 0,
            "flops_resumed": self._resumed.flops,
            "flops_computed": totals["flops"],
            "flops_per_second": recent["flops"] / seconds,
            "occupancy": occupancy(recent),
            "bytes_read": moved["bytes_read"],
            "bytes_written": moved["bytes_written"],
            "bytes_read_per_second": recent["bytes_read"] / seconds,
            "bytes_written_per_second": recent["bytes_written"] / seconds,
            "memory": max((worker.memory for worker in self._workers.values()), default=0),
            "memory_budget": self._budget,
            "storage_retries": totals["retries"],
            "work_retries": totals["given_again"],
            "blocks": self._plan.blocks if self._plan else 0,
            "tasks": totals["tasks"],
            "workers": len(present),
            "stream_seconds": {stream: totals[stream] / 1e9 for stream in streams(totals)},
            "limit": limit and limit._asdict(),
            "detail": {
                "map": self._map and self._map.to_dict(),
                "timeline": self._timeline.to_dict(min(heard, default=now) if running else now, not running),
                "workers": self._workers.to_list(),
                "plan": self._plan_text,
            },
        }

    def _progress(self, totals: Counter[str]) -> float | None:
        if self._plan and self._plan.flops:
            return min(1.0, (self._resumed.flops + totals["flops"] - totals["flops_lost"]) / self._plan.flops)
        return min(1.0, self._resumed.share + totals["pieces"] / self._pieces) if self._pieces else None


def _text(text: str | None) -> str | None:
    """A path need not be Unicode, and one such label would spoil all of the scheduler's metrics."""
    return text and text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
