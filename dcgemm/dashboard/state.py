"""All that is shown of one job, in bounded space. docs/monitoring.md describes its JSON."""

import secrets
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from dcgemm.dashboard.limit import Limit, find_limit, held_up, occupancy, slow_worker, streams
from dcgemm.dashboard.steps import Step
from dcgemm.dashboard.timeline import Timeline
from dcgemm.dashboard.workers import Worker, WorkerTable
from dcgemm.runtime.reporting import events
from dcgemm.runtime.reporting.progress import Progress
from dcgemm.runtime.reporting.report import Report

_RECENT = 120  # polls, or about a minute
_SILENCE = 3.0  # seconds without a new reading, after which a worker may be frozen
_LEAST_SEEN = 0.5e9  # nanoseconds of a running job, from which its limit can be told
_LONGEST_TEXT, _MOST_STEPS = 1000, 64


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
        self._step, self._stage, self._progress = Step(), events.StageBegan("", False), Progress()
        self._waiting: str | None = None  # for what, while no worker takes part
        self._verified: events.Verified | None = None
        self._reports: list[Report] = []
        self._timeline, self._workers = Timeline(), WorkerTable()
        self._sums = Counter[str]()  # of the steps' flops, blocks and resumed flops
        # The meters' readings in all stages, those in the planned stages, and what the reports count.
        self._totals, self._planned, self._counted = Counter[str](), Counter[str](), Counter[str]()
        self._history: deque[tuple[float, float, Counter[str]]] = deque([(0, 0, Counter())], _RECENT)
        self.computed = False  # some of its own work has begun

    def emptied(self) -> "JobState":
        """Give the state of the same job, with none of its events."""
        state = JobState(self._title, self._started)
        state._id, state.computed = self._id, True
        return state

    def apply(self, event: events.Event, now: float) -> None:
        self._progress(event)
        match event:
            case events.Connecting():
                self._waiting = "workers"
            case events.Connected(budget):
                self._budget, self._waiting = budget, None
            case events.Waiting(cause):
                self._waiting = cause
            case events.StepsPlanned():
                pass
            case events.StepBegan(_, operands, plan):
                self._step = Step(operands, plan)
                self._sums.update({"flops": plan.flops, "blocks": plan.blocks} if plan else {})
            case events.Keeping(resumes, lost):
                self._step.resumes, self._step.forgotten = resumes, lost
            case events.Resumed(share, flops, kept):
                self._sums["flops_resumed"] += flops
                self._step.draw(share, kept)
                self._restart_history(now)  # or the kept work would count as this run's pace
            case events.StageBegan(name, planned):
                if name != self._stage.name:
                    self._restart_history(now)
                self._stage, self.computed = event, self.computed or planned
                for worker in self._workers.values():
                    worker.present = False
            case events.StageEnded():
                self._waiting = None
                for worker in self._workers.values():
                    worker.stop_clock(now)
            case events.Polled():
                self._note_history(now)
            case events.CheckBegan(nbytes):
                self._step.checking = self._totals["bytes_read"], nbytes
            case events.Verified():
                self._verified, self._step.checking = event, None
                self._stage = events.StageBegan("", False)
            case events.Counted(counts):
                self._counted += counts
            case events.StepEnded(report):
                self._reports.append(report)
                self._step.ended = True
            case _:
                self._apply_to(self._workers[event.worker], event, now)

    def _restart_history(self, now: float) -> None:
        self._history.clear()
        self._note_history(now)

    def _note_history(self, now: float) -> None:
        self._history.append((now, self._progress.share or 0, self._totals.copy()))

    def _apply_to(self, worker: Worker, event: events.Event, now: float) -> None:
        step, planned = self._step, self._stage.planned
        match event:
            case events.WorkerJoined(_, slots):
                self._waiting = None
                worker.join(slots, now, planned)
            case events.WorkTaken(_, work, share):
                worker.in_hand.add(work)
                if planned:
                    step.take(work, share, worker.number)
            case events.TaskEnded(_, _, amount, work):
                self._totals.update(tasks=1, flops=(flops := step.flops_of(amount)))
                worker.totals.update(flops=flops, amount=amount, advances=bool(amount))
                step.advance(event)
            case events.WorkDone(_, work):
                worker.in_hand.discard(work)
                step.release(work, stored=True)
            case events.WorkerLeft():
                self._totals.update(given_again=len(worker.in_hand))
                while worker.in_hand:
                    step.release(worker.in_hand.pop(), stored=False)
                worker.stop_clock(now)
                worker.present, worker.lost = False, True
            case events.Metered(_, reading):
                new, start, stop = worker.read(reading, now, planned)
                self._totals += new
                self._planned.update(new if planned else {})
                for stream in streams(new) if start < stop and new["clock"] else ():
                    self._timeline.add(stream, start, stop, new[f"running {stream}"] / new["clock"])

    def to_dict(
        self, now: float, state: str = "running", error: str | None = None, advise: bool = False
    ) -> dict[str, Any]:
        """While it runs, the rates are those of the last minute. Then they are the reports'."""
        running, stopped = state == "running", state in ("failed", "interrupted")
        totals, title, step, present = self._totals, self._title, self._step, self._workers.present()
        since, share_then, before = self._history[0] if running else (0, 0, Counter())
        recent, seconds = totals - before, max(now - since, 1e-3)
        progress = 1 if state == "finished" else self._progress.share
        if stopped and self._progress.share is not None and not step.ended:
            progress = self._progress.share_with(step.stop(self._progress.done))
        pace = (progress - share_then) / seconds if running and progress else 0
        heard = [worker.heard_until for worker in present if worker.in_hand and worker.heard_until]
        # A result in the caller's memory is written there, where no worker's meter sees it.
        moved = self._planned | self._counted
        limit = self._limit(recent, now) if running else find_limit(totals)
        advice = step.advice if advise and limit and limit.cause == "storage" else []
        peak = sum(x.peak * (1 if step.on_gpus else x.slots) for x in present)
        figures = {
            "id": self._id,
            "operation": title.operation,
            "operands": {name: _text(place) for name, place in step.operands.items()},
            "out": _text(title.out),
            "run_id": _text(title.run_id),
            "state": "failed" if self._verified and not self._verified.ok else state,
            "error": _text(error),
            "resumes": step.resumes,
            "verification": self._verified and self._verified.verdict,
            "step": _text(self._progress.step or None) if running else None,
            "steps": [
                {"name": _text(name), "progress": share}
                for name, share in [*self._progress.steps(finished=state == "finished").items()][:_MOST_STEPS]
            ],
            "phase": (self._stage.name or None) if running else None,
            "started": self._started,
            "seconds": now,
            "progress": progress,
            "check_progress": step.checked(totals["bytes_read"]) if running else None,
            "seconds_left": (1 - progress) / pace if progress and progress < 1 and pace > 0 else None,
            "flops": self._sums["flops"],
            "flops_resumed": self._sums["flops_resumed"],
            "flops_computed": totals["flops"],
            "flops_per_second": recent["flops"] / seconds,
            "peak_flops_per_second": peak or None,
            "occupancy": occupancy(recent) if running else self._workers.occupancy(now),
            "bytes_read": moved["bytes_read"],
            "bytes_written": moved["bytes_written"],
            "bytes_read_per_second": (recent if running else moved)["bytes_read"] / seconds,
            "bytes_written_per_second": (recent if running else moved)["bytes_written"] / seconds,
            "bytes_needed_per_second": step.needed_rate(peak),
            "memory": max((worker.memory for worker in self._workers.values()), default=0),
            "memory_budget": self._budget,
            "storage_retries": totals["retries"],
            "work_retries": totals["given_again"],
            "blocks": self._sums["blocks"],
            "tasks": totals["tasks"],
            "workers": len(present),
            "stream_seconds": {stream: totals[stream] / 1e9 for stream in streams(totals)},
            "limit": limit and limit._asdict(),
            "advice": [*slow_worker(present), *advice],
            "detail": {
                "map": step.map and step.map.to_dict(),
                "timeline": self._timeline.to_dict(min(heard, default=now) if running else now, not running),
                "workers": self._workers.to_list(now),
                "plan": step.plan_text,
            },
        }
        return figures | (_of_reports(self._reports) if state == "finished" and self._reports else {})

    def _limit(self, recent: Counter[str], now: float) -> Limit | None:
        if self._waiting:
            return held_up(self._waiting)
        active = [worker for worker in self._workers.present() if worker.in_hand]
        if active and all(now - worker.last_news > _SILENCE for worker in active):
            return held_up("silence")
        if any(worker.loading for worker in active):
            return held_up("compiling")
        recent["loading"] = 0  # that is over
        return find_limit(recent) if recent["clock"] > _LEAST_SEEN else None


def _of_reports(reports: list[Report]) -> dict[str, Any]:
    """Give the figures that depend on when the clock is read, as the call itself returns them."""
    seconds = sum(report.seconds for report in reports)
    figures = {
        "flops_per_second": sum(report.flops - report.flops_resumed for report in reports) / seconds,
        "workers": max(report.workers for report in reports),
    }
    if len(reports) == 1:
        figures |= {"seconds": seconds, "occupancy": reports[0].occupancy}
    return figures


def _text(text: str | None) -> str | None:
    """A path need not be Unicode, and one such label would spoil all of the scheduler's metrics."""
    return text and text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
