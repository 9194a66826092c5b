"""Each antenna's delay over time: from a table, from the geometry of a phase centre, or from both."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError

from ..columns import Columns
from ..geometry import SPEED_OF_LIGHT, numbers_of
from ..named import Array
from .observation import Observation

_SECONDS = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6}
_SECONDS |= {"ns": 1e-9, "ps": 1e-12}
_DELAY = "delay delays tau"
_OVER_TIME = Columns(("time t", "antenna ant", _DELAY), _SECONDS)
_CONSTANT = Columns((_DELAY,), _SECONDS, unless=_OVER_TIME)
_EARTH_RATE = 7.3e-5  # radians a second
_PHASE_ERROR = 1e-4  # turns, by which a straight line between two times may miss a geometric delay


@dataclass(frozen=True)
class Delays:
    seconds: Array  # since the first sample
    values: Array  # (time, antenna), which are linear in between

    def at(self, seconds: Array) -> Array:
        """Interpolate, or go on along the first or last line."""
        if len(self.seconds) == 1:
            return np.repeat(self.values, len(seconds), 0)
        before = np.clip(self.seconds.searchsorted(seconds) - 1, 0, len(self.seconds) - 2)
        slopes = np.diff(self.values, axis=0) / np.diff(self.seconds)[:, None]
        return np.asarray(self.values[before] + (seconds - self.seconds[before])[:, None] * slopes[before])

    def __add__(self, other: "Delays") -> "Delays":
        seconds = np.union1d(self.seconds, other.seconds)
        return Delays(seconds, self.at(seconds) + other.at(seconds))


def tabled(given: Any, antennas: int, duration: float, budget: int) -> Delays:
    """Read a delay for each antenna, rows of (time, antenna, delay), or a pair of times and delays."""
    values: Array
    if isinstance(given, tuple) and len(given) == 2 and np.ndim(given[1]) == 2:
        seconds = numbers_of("the times of delays", given[0], [_CONSTANT], budget)[:, 0]
        flat = given[1].ravel() if hasattr(given[1], "ravel") else np.ravel(given[1])
        values = numbers_of("delays", flat, [_CONSTANT], budget).reshape(np.shape(given[1]))
    elif (rows := numbers_of("delays", given, [_CONSTANT, _OVER_TIME], budget)).shape[1] == 1:
        seconds, values = np.zeros(1), rows.T
    else:
        seconds, rows = np.unique(rows[:, 0]), rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        if not np.array_equal(
            rows[:, :2], np.stack(np.meshgrid(seconds, range(antennas), indexing="ij"), -1).reshape(-1, 2)
        ):
            raise InputValueError(
                "delays has rows of time, antenna and delay, but not each of the antennas 0 to "
                f"{antennas - 1} "
                "once at each time. An array of (time, antenna) goes in a pair, as (times, delays)"
            )
        values = rows[:, 2].reshape(-1, antennas)
    if values.shape != (len(seconds), antennas) or (np.diff(seconds) <= 0).any():
        raise InputValueError(
            f"delays has the shape {values.shape}. Expected {antennas} antennas, at times that rise"
        )
    if abs(values).max() >= duration:
        raise InputValueError(
            f"delays reach {abs(values).max():g} s, but the data last {duration:g} s. Is their unit missing?"
        )
    if len(seconds) == 1:
        return Delays(np.zeros(1), values)
    if 2 * seconds[0] - seconds[1] > 0 or 2 * seconds[-1] - seconds[-2] < duration * (1 - 1e-9):
        raise InputValueError(
            f"delays cover {seconds[0]:g} to {seconds[-1]:g} s after the first sample, but the data last "
            f"{duration:g} s"
        )
    covering = np.union1d(seconds[(seconds > 0) & (seconds < duration)], [0, duration])
    return Delays(covering, Delays(seconds, values).at(covering))


def geometric(
    observation: Observation, positions: Array, duration: float, frequency: float, budget: int
) -> Delays:
    """Find how much later than the site each antenna sees the phase centre."""
    curvature = np.linalg.norm(positions, axis=1).max() / SPEED_OF_LIGHT * _EARTH_RATE**2
    count = 2 + int(duration * math.sqrt(curvature * frequency / (8 * _PHASE_ERROR)))
    if count * (len(positions) + 64) * 64 > budget:
        raise InputValueError(
            f"tracking needs delays at {count:,} times. Raise memory, or take a slice of the time"
        )
    seconds = np.linspace(0, duration, count)
    toward = observation.axes(seconds)[:, 2]
    if (toward[:, 2] < 0).all():
        warnings.warn(
            "phase_centre is below the horizon throughout. Check it, site and start_time", stacklevel=1
        )
    return Delays(seconds, -toward @ positions.T / SPEED_OF_LIGHT)
