"""The delays that a correlator's visibilities show, where they show a source at all."""

import numpy as np

from ..named import Array, Named
from ..workflow import Workflow
from .voltages import BASELINE

_SPECTRAL = "channel", "subchannel"
_REVIEWED = 1 << 17  # visibilities in the search for delays, and lags in each search
_SHOWN = 512  # antennas in the picture of a matrix
_FALSE_ALARM = 1e-4  # the chance that noise alone gives any antenna a delay


def review(workflow: Workflow, frequencies: Named | None, samples: int, true_delays: Array | None) -> None:
    """Look at the first integration and polarisation. Each visibility is a mean of so many `samples`."""
    vis = workflow.result("vis")
    axes = *vis.others(*_SPECTRAL, *BASELINE), *_SPECTRAL, *BASELINE
    corner = (0,) * (len(axes) - 4)
    values = vis.along(*axes)[corner]
    coarse, fine, antennas, _ = values.shape
    middle = values[coarse // 2, fine // 2]
    squares = (middle[at : at + _SHOWN, at : at + _SHOWN] for at in range(0, antennas, _SHOWN))
    powers = np.concatenate([np.nan_to_num(abs(np.diagonal(np.asarray(square)))) for square in squares])
    reference = int(np.argmax(powers > 0))

    fine = min(fine, max(1, _REVIEWED // antennas))
    band = slice(max(1, _REVIEWED // (antennas * fine))), slice(fine)
    baselines = *band, slice(None), reference
    fringes, in_hertz, delays = np.asarray(values[baselines]).reshape(-1, antennas), None, None
    if frequencies:
        counts = np.full(fringes.shape, samples, np.float32)
        if "weight" in workflow.outcome.group:
            counts = np.asarray(workflow.result("weight").along(*axes)[corner][baselines]).reshape(
                -1, antennas
            )
        order = np.argsort(in_hertz := frequencies.read(_SPECTRAL, band).ravel())
        in_hertz, fringes, counts = in_hertz[order], fringes[order], counts[order]
        delays = _delays(
            fringes, in_hertz, _noise(fringes[:, reference], powers / (powers[reference] or 1), counts)
        )

    summary = workflow.outcome.summary
    if delays is not None:
        found = np.isfinite(np.delete(delays, reference)).any()
        delays[reference], summary["reference_antenna"] = 0 if found else np.nan, reference
        if not found:
            summary["source"] = "none found above the noise"
        summary["delays_ns"] = [None if np.isnan(x) else round(1e9 * x, 3) for x in delays.tolist()]
        if true_delays is not None:
            true_delays = true_delays - true_delays[reference]
            summary["simulated_delays_ns"] = (1e9 * true_delays).round(3).tolist()
    if workflow.plot:
        step = -(-antennas // _SHOWN)
        matrix = np.asarray(middle[::step, ::step])
        workflow.draw(matrix, antennas, fringes, reference, in_hertz, delays, true_delays)


def _noise(bandpass: Array, gains: Array, counts: Array) -> Array:
    """Estimate the variance that noise gives each antenna's sum over the channels: Σ Pᵢ·P_reference / N."""
    squares = np.nan_to_num(abs(bandpass).astype(float), posinf=0)[:, None] ** 2
    return np.asarray(
        np.where(gains > 0, gains, 1) * (squares / np.where(counts > 0, counts, np.inf)).sum(axis=0)
    )


def _delays(fringes: Array, frequencies: Array, noise: Array) -> Array | None:
    """Find the peak of each antenna's lag spectrum, or NaN if noise explains it. Channels must be even."""
    steps = np.diff(frequencies)
    if not len(steps) or not steps[0] or not np.allclose(steps, steps[0], rtol=1e-3, atol=0):
        return None
    lags = np.fft.fftfreq(min(128 * len(frequencies), max(_REVIEWED, 4 * len(frequencies))), steps.mean())
    # A lag's power is exponential under noise, and about four lags for each channel are independent.
    least = noise * np.log(4 * fringes.size / _FALSE_ALARM)
    delays = np.full(len(noise), np.nan)
    for antenna, fringe in enumerate(np.nan_to_num(fringes, posinf=0, neginf=0).T):
        spectrum = abs(np.fft.ifft(fringe, len(lags), norm="forward"))
        if float(spectrum.max()) ** 2 > least[antenna]:
            delays[antenna] = lags[spectrum.argmax()]
    return delays
