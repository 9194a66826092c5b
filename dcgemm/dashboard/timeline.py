"""How many tasks of each stream were running, over a job of any length."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array

BINS = 240


class Timeline:
    """When the bins are used up, neighbours merge. Times are in seconds since the job began."""

    def __init__(self) -> None:
        self._step = 0.125
        self._lanes: dict[str, Array] = defaultdict(lambda: np.zeros(BINS))

    def add(self, stream: str, start: float, stop: float, tasks: float) -> None:
        while stop > BINS * self._step:
            self._step *= 2
            for lane in self._lanes.values():
                lane[:] = np.pad(lane[::2] + lane[1::2], (0, BINS // 2))
        lane, step = self._lanes[stream], self._step
        for at in range(int(start / step), math.ceil(stop / step)):
            lane[at] += tasks * (min(stop, (at + 1) * step) - max(start, at * step))

    def to_dict(self, until: float, ended: bool) -> dict[str, Any]:
        """Until the end, only whole bins: some workers have told more of the last than others."""
        spans = np.minimum(until - self._step * np.arange(BINS), self._step)
        spans = spans[spans > 0 if ended else spans == self._step]
        lanes = {name: (lane[: len(spans)] / spans).round(2).tolist() for name, lane in self._lanes.items()}
        return {"step": self._step, "lanes": lanes}
