"""A sky image by direct Fourier transform, exact over the whole sky and for antennas at any height.

A source of power S in the unit direction s = (l, m, n), east, north and up, adds S·gᵢ·conj(gⱼ)·aᵢ·conj(aⱼ)
to V[i, j], where g are the gains and a = exp(+2πi·s·r/λ). That is what `correlate` writes. The image is

    I(l, m) = Re Σᵢⱼ wᵢⱼ·conj(aᵢ)·aⱼ·V[i, j] / (gᵢ·conj(gⱼ)) / Σᵢⱼ wᵢⱼ

summed also over the parallel polarisations, and without the autocorrelations. So the source's peak is S.
Of visibilities that follow a phase centre, l and m count from there, east and north in ICRS.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from . import simulation
from .geometry import frequencies_of, positions_of, steering, tracking
from .named import Array, Axes, Named, named
from .outcome import Outcome
from .radio import fits as fits_files
from .radio import lofar
from .radio.export import beside
from .radio.observation import Observation
from .radio.visibilities import Visibilities, is_uvh5, open_visibilities
from .radio.voltages import BASELINE
from .steps import Steps
from .weighting import described, factors_of
from .workflow import Workflow

_HANDS = "polarisation", "polarisation_2"
_USUAL_GAINS = ("antenna",), ("channel", "antenna")
_PEAKS = 3


def run(
    visibilities: Any = None,
    out: Any = None,
    *,
    positions: Any = None,
    frequency: Any = None,
    channel_width: float | str | None = None,
    gains: Any = None,
    gain_axes: Axes = None,
    subband: int | None = None,
    rcu_mode: int | None = None,
    pixels: int = 201,
    extent: float = 1.0,
    fits: Any = None,
    site: Any = None,
    start_time: Any = None,
    axes: Axes = None,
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
    """Write an `image` of each matrix, from −`extent` to `extent` in l and m. See docs/workflows/image.md."""
    workflow = Workflow("image", beside(out, fits), plot, options)
    pixels, extent = checked("pixels", pixels, count), checked("extent", extent, float)
    if not 0 < extent <= 1 or not 1 < pixels <= 1 << 16:
        raise InputValueError("expected an extent above 0 and at most 1, and 2 to 65,536 pixels")
    visibilities = workflow.viewed(visibilities, input_samples, input_slice)
    if simulate:
        simulation.refuse(visibilities=visibilities, axes=axes, frequency=frequency, positions=positions)
        visibilities, frequency, positions = simulation.sky(workflow, simulate)
    if lofar.is_station_file(visibilities):
        found = Visibilities(lofar.open_xst(workflow, visibilities, len(positions_of(positions))))
        if frequency is None:
            frequency = lofar.frequency_of(lofar.subband_of(visibilities, subband), rcu_mode, gains)
    else:
        found = open_visibilities(workflow, visibilities, axes)
    data, factors, known = found.data, list(found.weights), found.observation
    frequency = found.frequency if frequency is None else frequency
    antennas, dtype = data.sizes["antenna"], workflow.complex_type(data)
    positions = positions_of(found.positions if positions is None else positions, antennas)
    observation = Observation.of(
        known.site if site is None else site, start_time or known.start_time, known.phase_centre
    )
    seconds = np.zeros(1) if found.seconds is None else found.seconds
    frequencies = frequencies_of(frequency, channel_width, data.sizes, workflow.budget)
    factors += factors_of(workflow, data, flags, weights, weight_axes, exclude)
    if lofar.is_station_file(gains):
        gains = lofar.open_gains(workflow, gains, lofar.subband_of(visibilities, subband), antennas)
    elif gains is not None:
        gains = named("gains", workflow.open("gains", gains), gain_axes, "gain_axes", *_USUAL_GAINS)
    if gains:
        gains.require_fit("gains", data.others("antenna_2", "polarisation_2"))
    grid = np.linspace(-extent, extent, pixels)
    centre = observation.phase_centre
    key = [pixels, extent, *["offsets"] * bool(centre)]
    sky = dcgemm.generated(functools.partial(_direction, grid, bool(centre)), (pixels**2, 3), float, key=key)
    if centre:
        observation.require("an image around a phase centre")
        vectors = tracking(sky, positions, observation.axes(seconds), frequencies, "pixel", dtype)
    else:
        vectors = steering(sky, positions, frequencies, "pixel", dtype)
    sizes, read = data.others(*_HANDS, *BASELINE), [visibilities] * is_uvh5(visibilities)
    export = (
        None
        if fits is None
        else fits_files.prepare(workflow, fits, observation, seconds, sizes, frequencies, *read)
    )

    def compute(steps: Steps) -> None:
        _image(steps, _calibrated(steps, data, gains, factors, dtype), vectors, grid, dtype)
        steps.coordinate("frequency", frequencies, "Hz")
        for axis in "lm":
            steps.coordinate(axis, Named(grid, (axis,)), "1")

    call = {"axes": data.axes, "pixels": pixels, "extent": extent, "dtype": dtype, "positions": positions}
    call |= {"frequency": frequencies.values, "weight_axes": described(factors)}
    call |= {"gain_axes": gains and gains.axes}
    call |= {"observation": [*vars(observation).values()]} if centre else {}
    if workflow.carry_out(compute, **call):
        if export:
            fits_files.write(export, workflow.result("image"), observation, seconds, grid, frequencies)
        _review(workflow, grid, frequencies.values)
        if simulate:
            workflow.outcome.summary["simulated_sources"] = simulation.SOURCES
    return workflow.outcome


def _direction(grid: Array, is_phased: bool, pixel: Array, part: Array) -> Array:
    """Give (l, m, n), less the direction of the phase centre if there is one."""
    north, east = grid[pixel // len(grid)], grid[pixel % len(grid)]
    return np.choose(part, [east, north, np.sqrt(np.maximum(1 - east**2 - north**2, 0)) - is_phased])


def _calibrated(
    steps: Steps, data: Named, gains: Named | None, factors: Sequence[Named], dtype: Any
) -> Named:
    """Store one matrix for each image: calibrated, weighted, summed over the polarisations and normalised."""
    hands = _HANDS if "polarisation_2" in data.axes else ()
    second = {"antenna": "antenna_2"} | ({"polarisation": "polarisation_2"} if hands else {})
    gains = gains or Named(np.ones((), np.float32), ())
    # A factor for each antenna counts at both ends of a baseline.
    ends = [f.renamed(**second) for f in factors if "antenna" in f.axes and "antenna_2" not in f.axes]
    operands = dict.fromkeys(
        [data, gains, gains.renamed(**second), *factors, *ends], (*(hands or ("hand", "hand_2")), *BASELINE)
    )
    sizes = data.others(*hands, *BASELINE) | dict.fromkeys(BASELINE, data.sizes["antenna"])
    return steps.map("work/calibrated", _calibrate, operands, sizes, dtype, BASELINE)


@np.errstate(all="ignore")
def _calibrate(values: Array, first_gain: Array, second_gain: Array, *factors: Array) -> Array:
    counted = np.eye(*values.shape[-4:-2])[..., None, None] * ~np.eye(values.shape[-1], dtype=bool)
    values = values / first_gain / second_gain.conj()
    # Dead receivers, gains of zero, and a triangle that was not stored.
    weight = np.where(np.isfinite(values) & (values != 0), math.prod(factors, start=counted), 0)
    total = (weight * np.where(weight != 0, values, 0)).sum(axis=(-4, -3))
    return np.asarray(total / weight.sum(axis=(-4, -3, -2, -1))[..., None, None])


def _image(steps: Steps, matrices: Named, vectors: Named, grid: Array, dtype: Any) -> None:
    axes = *matrices.others(*BASELINE), "pixel"
    rows = vectors.along(*axes, "antenna").conj()
    raw = steps.product("work/sky", axes, dcgemm.Job.quadform, rows, matrices.values, dtype=dtype)
    square = raw.split("pixel", len(grid), "l").renamed(pixel="m")
    operands = [square, Named(grid, ("l",)), Named(grid, ("m",))]
    steps.map("image", _above_horizon, operands, square.sizes, np.finfo(dtype).dtype)


def _above_horizon(sky: Array, east: Array, north: Array) -> Array:
    return np.where(east**2 + north**2 <= 1, sky.real, np.nan)


def _review(workflow: Workflow, grid: Array, frequencies: Array) -> None:
    """Of the first time, averaged over the channels."""
    image, step = workflow.result("image"), -(-len(grid) // 512)
    axes = *image.others("channel", "subchannel", "m", "l"), "channel", "subchannel", "m", "l"
    planes = image.along(*axes)[(0,) * (len(axes) - 4)][..., ::step, ::step]
    total, seen = np.zeros((2, *planes.shape[2:]))
    for channel in np.ndindex(planes.shape[:2]):
        plane = np.asarray(planes[channel])
        total, seen = total + np.nan_to_num(plane), seen + np.isfinite(plane)
    sky, grid = total / np.where(seen, seen, np.nan), grid[::step]
    levels = np.pad(np.nan_to_num(sky, nan=-np.inf), 3, constant_values=-np.inf)
    north, east = np.nonzero(sky == sliding_window_view(levels, (7, 7)).max(axis=(2, 3)))
    peaks = [
        {"l": round(grid[east[i]].item(), 6), "m": round(grid[north[i]].item(), 6), "power": float(level)}
        for level, i in sorted(zip(sky[north, east], range(len(east)), strict=True), reverse=True)[:_PEAKS]
    ]
    workflow.outcome.summary["peaks"] = peaks
    workflow.draw(sky, grid, peaks, frequencies)
