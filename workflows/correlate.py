"""An FX correlator: antenna voltages to visibilities.

For each integration and channel, with weights w (0 where a sample is flagged, and otherwise 1):

    vis[i, j] = Σₜ wᵢ·wⱼ·xᵢ·conj(xⱼ) / weight[i, j],    weight[i, j] = Σₜ wᵢ·wⱼ

The second antenna is conjugated. A signal that reaches antenna i a time τ later than antenna j gives
vis[i, j] the phase −2πfτ. x is a channel of the filter bank, without its delay and its gain.
"""

from typing import Any

import numpy as np

from . import simulation
from .named import Array, Axes
from .outcome import Outcome
from .radio import earlier_runs
from .radio import uvh5 as uvh5_files
from .radio.band import Settings
from .radio.export import beside
from .radio.fringes import review
from .radio.front_end import front_end
from .radio.voltages import BASELINE, Integrations, open_voltages, products
from .steps import Steps
from .weighting import factors_of
from .workflow import Workflow


def run(
    voltages: Any = None,
    out: Any = None,
    *,
    axes: Axes = None,
    integrate: int | None = None,
    channelise: int | None = None,
    frequency: Any = None,
    channel_width: float | str | None = None,
    taps: int = 1,
    window: Any = None,
    sample_rate: float | str | None = None,
    sideband: str | None = None,
    delays: Any = None,
    gains: Any = None,
    gain_axes: Axes = None,
    site: Any = None,
    start_time: Any = None,
    phase_centre: Any = None,
    feeds: str | None = None,
    positions: Any = None,
    uvh5: Any = None,
    flags: Any = None,
    weights: Any = None,
    weight_axes: Axes = None,
    exclude: Any = None,
    input_samples: str | None = None,
    input_slice: Any = None,
    simulate: bool | int | str = False,
    plot: Any = None,
    **options: Any,
) -> Outcome:
    """Write `vis` and its `weight`, for each `integrate` samples. See docs/workflows/correlate.md."""
    workflow, lateness = Workflow("correlate", beside(out, uvh5), plot, options), None
    voltages = workflow.viewed(voltages, input_samples, input_slice)
    if simulate:
        simulation.refuse(voltages=voltages, axes=axes, frequency=frequency, channel_width=channel_width)
        voltages, frequency, channel_width, lateness = simulation.delayed_source(workflow, simulate)
        integrate = integrate or min(simulation.INTEGRATION, voltages.shape[0])
    reserved = "subchannel", "polarisation_2", "vis", "weight"
    data = open_voltages(workflow, voltages, axes, reserved)
    factors = factors_of(workflow, data, flags, weights, weight_axes, exclude)
    given = Settings(
        *(integrate, channelise, taps, window, frequency, channel_width, sample_rate, sideband),
        *(delays, gains, gain_axes, positions, site, start_time, phase_centre, feeds),
    )
    front, dtype = front_end(workflow, data, factors, given), workflow.complex_type(data)
    export = None if uvh5 is None else uvh5_files.prepare(workflow, uvh5, front)
    earlier = earlier_runs.is_earlier(workflow.begun(), data)

    def compute(steps: Steps) -> None:
        if earlier:
            earlier_runs.correlate(steps, data, factors, front, dtype)
        else:
            _correlate(steps, front.cut, dtype)
        front.keep_coordinates(steps)

    if workflow.carry_out(compute, **front.call, channelise=front.fine, dtype=dtype):
        front.summarise(workflow)
        if export:
            uvh5_files.write(export, workflow, front)
        review(workflow, front.frequencies, front.cut.length, lateness)
    return workflow.outcome


def _correlate(steps: Steps, cut: Integrations, dtype: Any) -> None:
    crossed, length = "polarisation" in cut.batch, cut.length
    sums = cut.weight_sums(steps, list(cut.batch), crossed)
    name = "work/inputs" if crossed else "work/means" if sums else "vis"
    means = products(steps, name, cut.samples, list(cut.batch), crossed, alpha=1 / length, dtype=dtype)
    if name == "vis":
        return

    def normalised(mean: Array, weight: Any = length) -> Array:
        return mean / np.where(weight == 0, np.inf, weight / length)

    last = *["polarisation_2"] * crossed, *BASELINE
    sizes = means.others(*last) | {axis: means.sizes[axis] for axis in last}
    if sums:  # first, so that nobody finds the visibilities without their weights
        steps.map("weight", np.float32, [sums], sizes, np.float32)
    steps.map("vis", normalised, [means, *filter(None, [sums])], sizes, dtype)
