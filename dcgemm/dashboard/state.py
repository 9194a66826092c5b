"""All that is shown of one job, in bounded space. docs/monitoring.md describes its JSON."""

import secrets
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dcgemm.core.region import Region
from dcgemm.dashboard.blocks import BlockMap
from dcgemm.dashboard.limit import find_limit, occupancy, streams
from dcgemm.dashboard.timeline import Timeline
from dcgemm.dashboard.workers import Worker, WorkerTable
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting import events
from dcgemm.runtime.reporting.progress import Progress

_RECENT = 120  # polls, or about a minute
_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class Title:
    """What a job is called. Places are free of credentials, and None stands for the caller's memory."""

    operation: str
    out: str | None
    run_id: str | None


class JobState:
    """Times are in seconds since the job began."""

    def __init__(self, title: Title, started: float) -> None:
        self._title, self._budget, self._started, self._id = title, 0, started, secrets.token_hex(6)
        self._operands: Mapping[str, str | None] = {}
        self._plans: dict[str, Plan] = {}  # by step
        self._plan_text, self._stage, self._progress = "", events.StageBegan("", False), Progress()
        self._flops_resumed, self._flops_an_amount = 0, 0.0
        self._map: BlockMap | None = None
        self._verified: events.Verified | None = None
        self._timeline, self._workers = Timeline(), WorkerTable()
        self._totals, self._counted = Counter[str](), Counter[str]()
        self._history: deque[tuple[float, float, Counter[str]]] = deque([(0, 0, Counter())], _RECENT)

    def apply(self, event: events.Event, now: float) -> None:
        self._progress(event)
        match event:
            case events.Connected(_, budget):
                self._budget = budget
            case events.StepsPlanned():
                pass
            case events.StepBegan(name, operands, plan):
                self._operands, self._map = operands, None
                if plan:
                    self._plans[name], self._plan_text = plan, repr(plan)
                    self._flops_an_amount = plan.flops / (plan.amount[0] or 1)
                    self._draw(plan, 0, {})
            case events.Resumed(share, flops, kept):
                self._flops_resumed += flops
                self._history.clear()  # or the kept work would count as this run's pace
                self._note_history(now)
                self._draw(self._plans[self._progress.step], share, kept)
            case events.StageBegan(name):
                if name != self._stage.name:
                    self._history.clear()
                    self._note_history(now)
                self._stage = event
                for worker in self._workers.values():
                    worker.present = False
            case events.Polled():
                self._note_history(now)
            case events.Verified():
                self._verified = event
            case events.Counted(counts):
                self._counted += counts
            case _:
                self._apply_to(self._workers[event.worker], event, now)

    def _draw(self, plan: Plan, share: float, kept: Mapping[Region, Sequence[range]]) -> None:
        if (grid := plan.grid()) and grid.shape and all(grid.shape):
            self._map = BlockMap(grid, plan.amount[0], share, kept)

    def _note_history(self, now: float) -> None:
        self._history.append((now, self._progress.share or 0, self._totals.copy()))

    def _apply_to(self, worker: Worker, event: events.Event, now: float) -> None:
        blocks = self._map if self._stage.planned else None
        match event:
            case events.WorkerJoined(_, slots):
                worker.join(slots)
            case events.WorkTaken(_, work, share):
                worker.in_hand.add(work)
                if blocks and share:
                    blocks.take(work, share, worker.number)
            case events.TaskEnded(_, _, amount, work, block):
                flops = round(amount * self._flops_an_amount)
                self._totals.update(tasks=1, flops=flops)
                worker.totals["flops"] += flops
                if blocks and block:
                    blocks.advance(work, block, amount)
            case events.WorkDone(_, work):
                worker.in_hand.discard(work)
                if blocks:
                    blocks.release(work, stored=True)
            case events.WorkerLeft():
                self._totals.update(given_again=len(worker.in_hand))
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
        since, share_then, before = self._history[0] if running else (0, 0, Counter())
        recent, seconds = totals - before, max(now - since, 1e-3)
        progress = 1 if state == "finished" else self._progress.share
        pace = (progress - share_then) / seconds if running and progress else 0
        limit, present = find_limit(recent), self._workers.present()
        heard = [worker.heard_until for worker in present if worker.in_hand and worker.heard_until]
        # A result in the caller's memory is written there, where no worker's meter sees it.
        moved = totals | self._counted
        return {
            "id": self._id,
            "operation": title.operation,
            "operands": {name: _text(place) for name, place in self._operands.items()},
            "out": _text(title.out),
            "run_id": _text(title.run_id),
            "state": "failed" if self._verified and not self._verified.ok else state,
            "error": _text(error),
            "verification": self._verified and self._verified.verdict,
            "step": _text(self._progress.step or None) if running else None,
            "phase": self._stage.name if running else None,
            "started": self._started,
            "seconds": now,
            "progress": progress,
            "seconds_left": (1 - progress) / pace if progress and progress < 1 and pace > 0 else None,
            "flops": sum(plan.flops for plan in self._plans.values()),
            "flops_resumed": self._flops_resumed,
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
            "blocks": sum(plan.blocks for plan in self._plans.values()),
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


def _text(text: str | None) -> str | None:
    """A path need not be Unicode, and one such label would spoil all of the scheduler's metrics."""
    return text and text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
