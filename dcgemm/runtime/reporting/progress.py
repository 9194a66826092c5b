"""How far a job has come, and the bar that shows it."""

import sys
from typing import Any

from tqdm import tqdm

from dcgemm.runtime.reporting.events import (
    Event,
    Resumed,
    StageBegan,
    StepBegan,
    StepsPlanned,
    TaskEnded,
    WorkerLeft,
)

_STYLE = "{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {elapsed} gone, {remaining} left"
_STYLE_OF_STEPS = "{percentage:3.0f}%|{bar}| {desc}, {elapsed} gone, {remaining} left"


class Progress:
    """Follows a job's events. Its steps are weighed by their estimated times."""

    def __init__(self) -> None:
        self.step = ""
        self.total, self.unit = 0, ""  # of the present step's work
        self.done = 0.0  # of that total, by this run and earlier ones
        self._weights: dict[str, float] = {}
        self._ended: set[str] = set()

    def __call__(self, event: Event) -> None:
        match event:
            case StepsPlanned(seconds):
                self._weights.update(seconds)
            case StepBegan(name, _, plan) if plan:
                self._ended.add(self.step)
                self._weights.setdefault(name, plan.seconds)
                self.step, self.done, (self.total, self.unit) = name, 0, plan.amount
            case Resumed(share):
                self.done = share * self.total
            case TaskEnded(amount=amount):
                self.done += amount
            case WorkerLeft(amount_lost=amount):
                self.done -= amount

    @property
    def share(self) -> float | None:
        """The share of the whole job that is done, or None if it has no plan."""
        return self.share_with(self._present) if self._weights else None

    def share_with(self, present: float) -> float:
        """Give the share of the whole job, if this much of the present step is done."""
        shares = dict.fromkeys(self._ended, 1.0) | {self.step: present}
        weights = {name: max(seconds, 1e-3) for name, seconds in self._weights.items()}
        return sum(weight * shares.get(name, 0) for name, weight in weights.items()) / sum(weights.values())

    def steps(self, finished: bool) -> dict[str, float]:
        """Give the share that is done of each named step."""
        shares = dict.fromkeys(self._ended, 1.0) | {self.step: self._present}
        return {name: 1.0 if finished else shares.get(name, 0) for name in self._weights if name}

    @property
    def _present(self) -> float:
        return min(1.0, self.done / (self.total or 1))


class ProgressBar:
    """One bar for a whole job. By default it shows on a terminal only, and only after half a second."""

    def __init__(self, shown: bool | None) -> None:
        self._shown, self._progress = shown, Progress()
        self._bar: tqdm[Any] | None = None

    def __call__(self, event: Event) -> None:
        progress = self._progress
        progress(event)
        if isinstance(event, StageBegan) and event.planned and self._bar is None:
            self._bar = self._open()
        if self._bar is not None and not self._bar.disable:
            self._bar.set_description_str(progress.step, refresh=False)
            self._bar.update(self._position() - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _position(self) -> float:
        return (self._progress.share or 0) if self._progress.step else self._progress.done

    def _open(self) -> "tqdm[Any]":
        progress = self._progress
        return tqdm(
            total=1 if progress.step else progress.total,
            initial=self._position(),
            unit=progress.unit,
            unit_scale=True,
            smoothing=0,  # products end in bursts, so a moving average would jump about
            bar_format=_STYLE_OF_STEPS if progress.step else _STYLE,
            disable=None if self._shown is None else not self._shown,
            delay=0 if self._shown else 0.5,
            file=sys.stderr,
        )
