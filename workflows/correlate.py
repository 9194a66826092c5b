"""An FX correlator: antenna voltages to visibilities.

For each integration and channel, with weights w (0 where a sample is flagged, and otherwise 1):

    vis[i, j] = Σₜ wᵢ·wⱼ·xᵢ·conj(xⱼ) / weight[i, j],    weight[i, j] = Σₜ wᵢ·wⱼ

The second antenna is conjugated. A signal that reaches antenna i a time τ later than antenna j gives
vis[i, j] the phase −2πfτ. Channelising applies exp(−2πi·kn/F)/√F to each F samples, so noise keeps its power.
"""

from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from . import simulation
from .geometry import frequencies_of, hertz
from .named import Array, Axes, Named
from .outcome import Outcome
from .steps import Steps
from .voltages import BASELINE, Integrations, integrations, open_voltages, products
from .weighting import described, factors_of
from .workflow import Workflow

_SPECTRAL = "channel", "subchannel"
_REVIEWED = 1 << 18  # visibilities in the search for delays, and lags in each search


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
    simulate: bool | int | str = False,
    plot: Any = None,
    **options: Any,
) -> Outcome:
    """Write `vis` and its `weight`, for each `integrate` samples. See docs/workflows/correlate.md."""
    workflow, delays = Workflow("correlate", out, plot, options), None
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
    frequencies = None if frequency is None else frequencies_of(frequency, channel_width, data.sizes)
    if frequencies and fine > 1:
        if channel_width is None:
            raise InputValueError(
                "the new channels' frequencies need channel_width, which is the sample rate"
            )
        offsets = (np.arange(fine) - fine // 2) / fine * hertz("channel_width", channel_width)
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
        _review(workflow, frequencies, delays)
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
    means = products(
        steps, "work/means" if sums else "vis", x, batch, crossed, alpha=1 / (length // fine), dtype=dtype
    )
    if sums is None:
        return

    def normalised(mean: Array, weight: Array) -> Array:
        return mean / np.where(weight == 0, np.inf, weight / length)

    # In this order, so that nobody finds the visibilities without their weights.
    steps.map("weight", lambda weight: weight / fine, [sums], means.sizes, np.float32)
    steps.map("vis", normalised, [means, sums], means.sizes, dtype)


def _review(workflow: Workflow, frequencies: Named | None, true_delays: Array | None) -> None:
    """Of the first integration and polarisation."""
    vis = workflow.result("vis")
    axes = *vis.others(*_SPECTRAL, *BASELINE), *_SPECTRAL, *BASELINE
    values = vis.along(*axes)[(0,) * (len(axes) - 4)]
    coarse, fine, antennas, _ = values.shape
    step = -(-antennas // 512)
    matrix = np.asarray(values[coarse // 2, fine // 2, ::step, ::step])
    reference = step * int(np.argmax(abs(matrix.diagonal()) > 0))
    fine = min(fine, max(1, _REVIEWED // antennas))
    band = slice(max(1, _REVIEWED // (antennas * fine))), slice(fine)
    fringes = np.asarray(values[(*band, slice(None), reference)]).reshape(-1, antennas)
    in_hertz = frequencies.read(_SPECTRAL, band).ravel() if frequencies else None
    delays = None if in_hertz is None else _delays(fringes, in_hertz)
    summary = workflow.outcome.summary
    if delays is not None:
        summary["reference_antenna"] = reference
        summary["delays_ns"] = [
            None if np.isnan(delay) else round(1e9 * delay, 3) for delay in delays.tolist()
        ]
        if true_delays is not None:
            true_delays = true_delays - true_delays[reference]
            summary["simulated_delays_ns"] = (1e9 * true_delays).round(3).tolist()
    workflow.draw(matrix, antennas, fringes, reference, in_hertz, delays, true_delays)


def _delays(fringes: Array, frequencies: Array) -> Array | None:
    """The peak of each antenna's lag spectrum, if the channels are evenly spaced."""
    steps = np.diff(frequencies)
    if not len(steps) or not steps[0] or not np.allclose(steps, steps[0], rtol=1e-3, atol=0):
        return None
    lags = np.fft.fftfreq(min(128 * len(frequencies), max(_REVIEWED, 4 * len(frequencies))), steps.mean())
    fringes = np.nan_to_num(fringes, posinf=0, neginf=0)
    return np.array([lags[abs(np.fft.ifft(f, len(lags))).argmax()] if f.any() else np.nan for f in fringes.T])
