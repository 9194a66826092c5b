"""What happens to voltages before any product: the filter bank, delays, gains and flags, all as views."""

import functools
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from ..geometry import positions_of
from ..named import Array, Named
from ..steps import Steps
from ..weighting import described
from ..workflow import Workflow
from . import delays
from .band import Band, Settings, choice, recorded
from .filter_bank import FilterBank
from .gains import gain_factors
from .observation import Observation
from .voltages import Integrations, integrations


@dataclass(frozen=True)
class FrontEnd:
    cut: Integrations
    frequencies: Named | None
    rate: float | None  # of the input
    is_real: bool
    fine: int
    taps: int
    samples: int  # of the input
    observation: Observation
    positions: Array | None
    feeds: str
    call: dict[str, Any]  # what decides the result, beside the inputs

    @property
    def step(self) -> int:
        """The input samples from one integration to the next."""
        return self.cut.length * self.fine

    @property
    def spectrum_rate(self) -> float:
        """Spectra a second."""
        return (self.rate or np.nan) / self.fine

    @property
    def channel_width(self) -> float:
        """Real samples hold a band of half their rate."""
        return self.spectrum_rate / (2 if self.is_real and self.fine == 1 else 1)

    @property
    def seconds(self) -> Array:
        """From the first sample to the middle of each integration."""
        middles = (np.arange(self.cut.batch["time"]) + 0.5) * self.cut.length + (self.taps - 1) / 2
        return np.asarray(middles / self.spectrum_rate)

    def keep_coordinates(self, steps: Steps) -> None:
        starts = dcgemm.generated(
            functools.partial(np.multiply, self.step), self.cut.batch["time"], float, key=self.step
        )
        steps.coordinate("start", Named(starts, ("time",)), "samples", np.int64)
        if self.frequencies:
            steps.coordinate("frequency", self.frequencies, "Hz")
        if self.observation.start_time and self.rate:
            steps.coordinate("seconds", Named(self.seconds, ("time",)), "s")
            positions = None if self.positions is None else self.positions.tolist()
            steps.job.attrs["observation"] = {"format": 1, **vars(self.observation), "positions": positions}

    def summarise(self, workflow: Workflow) -> None:
        used = self.cut.batch["time"] * self.step + (self.taps - 1) * self.fine
        workflow.outcome.summary["samples_dropped"] = self.samples - used
        if self.rate and workflow.seconds:
            workflow.outcome.summary["times_real_time"] = float(f"{used / self.rate / workflow.seconds:.3g}")


def front_end(workflow: Workflow, data: Named, factors: Sequence[Named], given: Settings) -> FrontEnd:
    band, attrs, antennas = Band.of(workflow, data, given), recorded(data), data.sizes["antenna"]
    fine = 1 if given.channelise is None else checked("channelise", given.channelise, count)
    taps = 1 if given.taps is None else checked("taps", given.taps, count)
    if fine == 1 and (taps > 1 or given.window is not None):
        raise InputValueError("taps and window concern a filter bank. Give its length as channelise")
    observation = Observation.of(given.site, given.start_time or attrs.get("start_time"), given.phase_centre)
    positions = None if given.positions is None else positions_of(given.positions, antennas)
    table = _delays(workflow, data, band, given.delays, observation, positions)

    if table and band.is_real and fine == 1:
        raise InputValueError(
            "real samples can be delayed only in a filter bank. Give its length as channelise"
        )
    fine_axis, frequencies = "subchannel" if "channel" in data.axes else "channel", band.centres
    bank = FilterBank(fine, taps, given.window, table, band, fine_axis)
    if fine > 1 or table:
        frequencies = band.divided(fine, fine_axis, workflow.budget)
        x, flags, weights = bank.applied(data, factors)
    else:
        x, flags, weights = data, list(factors), None
    call: dict[str, Any] = {"axes": data.axes}
    x = Named(x.values.conj(), x.axes) if band.sign < 0 else x
    if given.gains is not None:
        reciprocals, dead = gain_factors(workflow, given.gains, given.gain_axes, x)
        x, flags = x.scaled(reciprocals), [*flags, *dead]
        call["gain_axes"] = reciprocals.axes
    cut = integrations(x, flags, weights, given.integrate, fine)

    call |= {"integrate": cut.length * fine, "frequency": frequencies and frequencies.values}
    call["weight_axes"] = described(factors)
    # What later releases added is left out at its default, so that the calls of earlier ones still match.
    added = {"taps": taps > 1 and taps, "sideband": band.sign < 0 and "lower"}
    added |= {"observation": bool(observation.start_time) and [*vars(observation).values(), band.rate]}
    call |= {name: value for name, value in added.items() if value}
    if given.window is not None:
        call["window"] = given.window if isinstance(given.window, str | tuple) else np.asarray(given.window)
    if table:
        call |= {"delays": table.values, "delay_times": table.seconds, "sample_rate": band.rate}
    if observation.start_time and positions is not None:
        call["positions"] = positions
    feeds = choice("feeds", given.feeds or attrs.get("feeds"), ("linear", "circular"))
    return FrontEnd(
        cut,
        frequencies,
        band.rate,
        band.is_real,
        fine,
        taps,
        data.sizes["time"],
        observation,
        positions,
        feeds,
        call,
    )


def _delays(
    workflow: Workflow, data: Named, band: Band, given: Any, observation: Observation, positions: Array | None
) -> delays.Delays | None:
    if given is None and not observation.phase_centre:
        return None
    if observation.phase_centre:
        observation.require(
            "phase_centre", positions=positions, frequency=band.centres, sample_rate=band.rate
        )
    elif not band.centres:
        warnings.warn("without frequency, delays do not stop the fringes. For baseband, give 0", stacklevel=1)
    duration, found = data.sizes["time"] / (rate := band.required_rate("delays")), []
    if given is not None:
        found.append(delays.tabled(given, data.sizes["antenna"], duration, workflow.budget))
    if observation.phase_centre and positions is not None:
        highest = abs(band.carriers.values).max() + rate
        found.append(delays.geometric(observation, positions, duration, highest, workflow.budget))
    return functools.reduce(operator.add, found)
