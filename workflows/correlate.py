"""An FX correlator: antenna voltages to visibilities.

For each integration and channel, with weights w (0 where a sample is flagged, and otherwise 1):

    vis[i, j] = Σₜ wᵢ·wⱼ·xᵢ·conj(xⱼ) / weight[i, j],    weight[i, j] = Σₜ wᵢ·wⱼ

The second antenna is conjugated. A signal that reaches antenna i a time τ later than antenna j gives
vis[i, j] the phase −2πfτ. Channelising applies exp(−2πi·kn/F)/√F to each F samples, so noise keeps its power.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from . import simulation
from .fringes import review
from .geometry import frequencies_of, hertz, require_room_for_frequencies
from .named import Array, Axes, Named
from .outcome import Outcome
from .steps import Steps
from .voltages import Integrations, integrations, open_voltages, products
from .weighting import described, factors_of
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
    workflow, delays = Workflow("correlate", out, plot, options), None
    voltages = workflow.viewed(voltages, input_samples, input_slice)
    if simulate:
        simulation.refuse(voltages=voltages, axes=axes, frequency=frequency, channel_width=channel_width)
        voltages, frequency, channel_width, delays = simulation.delayed_source(workflow, simulate)
        integrate = integrate or min(simulation.INTEGRATION, voltages.shape[0])
    reserved = "subchannel", "polarisation_2", "vis", "weight"
    data = open_voltages(workflow, voltages, axes, reserved)
    factors = factors_of(workflow, data, flags, weights, weight_axes, exclude)
    fine = 1 if channelise is None else checked("channelise", channelise, count)
    cut, dtype = integrations(data, factors, integrate, fine), workflow.complex_type(data)
    fine_axis = "subchannel" if "channel" in data.axes else "channel"
    frequencies = (
        None if frequency is None else frequencies_of(frequency, channel_width, data.sizes, workflow.budget)
    )
    if frequencies and fine > 1:
        if channel_width is None:
            raise InputValueError(
                "the new channels' frequencies need channel_width, which is the sample rate"
            )
        require_room_for_frequencies(frequencies.values.size * fine, workflow.budget)
        # The order of the channels says nothing of the spectrum inside each.
        offsets = (np.arange(fine) - fine // 2) / fine * abs(hertz("channel_width", channel_width))
        frequencies = Named(frequencies.values[..., None] + offsets, (*frequencies.axes, fine_axis))

    def compute(steps: Steps) -> None:
        x = _channelised(steps, cut.samples, fine, fine_axis, dtype) if fine > 1 else cut.samples
        _correlate(steps, x, cut, fine, dtype)
        cut.keep_times(steps)
        if frequencies:
            steps.coordinate("frequency", frequencies, "Hz")

    call = {"axes": data.axes, "integrate": cut.length, "channelise": fine, "dtype": dtype}
    call |= {"frequency": frequencies and frequencies.values, "weight_axes": described(factors)}
    if workflow.carry_out(compute, **call):
        workflow.outcome.summary["samples_dropped"] = cut.dropped
        review(workflow, frequencies, cut.length // fine, delays)
    return workflow.outcome


def _channelised(steps: Steps, x: Named, fine: int, axis: str, dtype: Any) -> Named:
    x = x.split("sample", fine, axis)
    axes = *x.others(axis, "sample"), axis, "sample"
    transform = dcgemm.fourier(fine, centred=True, dtype=dtype)
    return steps.product("work/spectra", axes, dcgemm.Job.gemm, transform, x.along(*axes), dtype=dtype)


def _correlate(steps: Steps, x: Named, cut: Integrations, fine: int, dtype: Any) -> None:
    crossed, length = "polarisation" in x.axes, cut.length
    batch = [*x.others("antenna", "sample"), *["polarisation_2"] * crossed]
    sums = cut.weight_sums(steps, batch, crossed)
    name = "work/means" if sums or crossed else "vis"
    means = products(steps, name, x, batch, crossed, alpha=1 / (length // fine), dtype=dtype)
    if name == "vis":
        return

    def normalised(mean: Array, antenna: Array, polarisation: Array, weight: Any = length) -> Array:
        # Crossed polarisations come from a general product, which rounds an autocorrelation's imaginary part.
        return np.where(antenna & polarisation, mean.real, mean) / np.where(
            weight == 0, np.inf, weight / length
        )

    # In this order, so that nobody finds the visibilities without their weights.
    if sums:
        steps.map("weight", lambda weight: weight / fine, [sums], means.sizes, np.float32)
    same = [_identity(axis, means.sizes) for axis in ("antenna", "polarisation")]
    steps.map("vis", normalised, [means, *same, *filter(None, [sums])], means.sizes, dtype)


def _identity(axis: str, sizes: Mapping[str, int]) -> Named:
    """Make the mask of where the two ends of a baseline are the same along an axis."""
    if axis not in sizes:
        return Named(np.array(True), ())
    return Named(dcgemm.generated(np.equal, [sizes[axis]] * 2, bool, key="equal"), (axis, f"{axis}_2"))
