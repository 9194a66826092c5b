"""A sky image by direct Fourier transform, exact over the whole sky and for antennas at any height.

A source of power S in the unit direction s = (l, m, n), east, north and up, adds S·gᵢ·conj(gⱼ)·aᵢ·conj(aⱼ)
to V[i, j], where g are the gains and a = exp(+2πi·s·r/λ). That is what `correlate` writes. The image is

    I(l, m) = Re Σᵢⱼ wᵢⱼ·conj(aᵢ)·aⱼ·V[i, j] / (gᵢ·conj(gⱼ)) / Σᵢⱼ wᵢⱼ

summed also over the parallel polarisations, and without the autocorrelations. So the source's peak is S.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import zarr
from numpy.lib.stride_tricks import sliding_window_view

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from . import lofar, simulation
from .geometry import frequencies_of, positions_of, steering
from .job import Job
from .named import Array, Axes, Block, Named, named
from .outcome import Outcome
from .steps import Steps
from .voltages import BASELINE
from .weighting import described, factors_of

_HANDS = "polarisation", "polarisation_2"
_USUAL = BASELINE, ("channel", *BASELINE), ("time", "channel", *BASELINE)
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
    axes: Axes = None,
    flags: Any = None,
    weights: Any = None,
    weight_axes: Axes = None,
    exclude: Any = None,
    simulate: bool | int | str = False,
    plot: Any = None,
    **options: Any,
) -> Outcome:
    """Write an `image` of each matrix, from −`extent` to `extent` in l and m. See docs/workflows/image.md."""
    job = Job("image", out, plot, options)
    pixels, extent = checked("pixels", pixels, count), checked("extent", extent, float)
    if not 0 < extent <= 1 or not 1 < pixels <= 1 << 16:
        raise InputValueError("expected an extent above 0 and at most 1, and 2 to 65,536 pixels")
    if simulate:
        simulation.refuse(visibilities=visibilities, axes=axes, frequency=frequency, positions=positions)
        visibilities, frequency, positions = simulation.sky(job, simulate)
    if lofar.is_station_file(visibilities):
        data, factors = lofar.open_xst(job, visibilities, len(positions_of(positions))), list[Named]()
        if frequency is None:
            frequency = lofar.frequency_of(lofar.subband_of(visibilities, subband), rcu_mode, gains)
    else:
        data, factors, own_frequency = _open(job, visibilities, axes)
        frequency = own_frequency if frequency is None else frequency
    antennas, dtype = data.sizes["antenna"], job.complex_type(data)
    positions = positions_of(positions, antennas)
    frequencies = frequencies_of(frequency, channel_width, data.sizes)
    factors += factors_of(job, data, flags, weights, weight_axes, exclude)
    if lofar.is_station_file(gains):
        gains = lofar.open_gains(job, gains, lofar.subband_of(visibilities, subband), antennas)
    elif gains is not None:
        gains = named("gains", job.open("gains", gains), gain_axes, "gain_axes", *_USUAL_GAINS)
    if gains:
        gains.require_fit("gains", data.others("antenna_2", "polarisation_2"))
    grid = np.linspace(-extent, extent, pixels)
    sky = dcgemm.generated(functools.partial(_direction, grid), (pixels**2, 3), float, key=[pixels, extent])
    vectors = steering(sky, positions, frequencies, "pixel", dtype)

    def compute(steps: Steps) -> None:
        _image(steps, _calibrated(steps, data, gains, factors, dtype), vectors, grid, dtype)
        steps.coordinate("frequency", frequencies, "Hz")
        for axis in "lm":
            steps.coordinate(axis, Named(grid, (axis,)), "1")

    call = {"axes": data.axes, "pixels": pixels, "extent": extent, "dtype": dtype, "positions": positions}
    call |= {"frequency": frequencies.values, "weight_axes": described(factors)}
    call |= {"gain_axes": gains and gains.axes}
    if job.carry_out(compute, **call):
        _review(job, grid, frequencies.values)
        if simulate:
            job.outcome.summary["simulated_sources"] = simulation.SOURCES
    return job.outcome


def _open(job: Job, given: Any, axes: Axes) -> tuple[Named, list[Named], Array | None]:
    """An output of `correlate` brings its weights and frequencies along."""
    group = job.group_at(given) if isinstance(given, str | os.PathLike) else given
    group = group.group if isinstance(group, Outcome) else group
    members = dict(group.arrays()) if isinstance(group, zarr.Group) and "vis" in group else {"vis": given}
    data = named("visibilities", job.open("visibilities", members["vis"]), axes, "axes", *_USUAL)
    data.require("visibilities", BASELINE, ("l", "m", "pixel", "image"))
    if not data.sizes["antenna"] == data.sizes["antenna_2"] > 1:
        raise InputValueError(f"visibilities has the axes {data.sizes}. Expected square matrices")
    weights = [Named(job.open("weight", members["weight"]), data.axes)] if "weight" in members else []
    return data, weights, np.asarray(dcgemm.open(members["frequency"])) if "frequency" in members else None


def _direction(grid: Array, pixel: Array, part: Array) -> Array:
    north, east = grid[pixel // len(grid)], grid[pixel % len(grid)]
    return np.choose(part, [east, north, np.sqrt(np.maximum(1 - east**2 - north**2, 0))])


def _calibrated(
    steps: Steps, data: Named, gains: Named | None, factors: Sequence[Named], dtype: Any
) -> Named:
    """One matrix for each image: calibrated, weighted, summed over the polarisations and normalised."""
    hands = _HANDS if "polarisation_2" in data.axes else ()
    batch, antennas = data.others(*hands, *BASELINE), data.sizes["antenna"]
    axes = *batch, *(hands or ("hand", "hand_2")), *BASELINE
    data, gains = steps.readable("visibilities", data, axes), gains and steps.readable("gains", gains, axes)
    factors = [steps.readable(f"weights_{i}", factor, axes) for i, factor in enumerate(factors)]
    second = {"antenna": "antenna_2"} | ({"polarisation": "polarisation_2"} if hands else {})
    # A factor for each antenna counts at both ends of a baseline.
    ends = [f.renamed(**second) for f in factors if "antenna" in f.axes and "antenna_2" not in f.axes]
    counted = np.eye(*data.along(*axes).shape[-4:-2])[..., None, None] * (1 - np.eye(antennas, dtype=bool))

    def calibrate(block: Block) -> Array:
        values = data.read(axes, block)
        weight = math.prod((factor.read(axes, block) for factor in (*factors, *ends)), start=counted)
        with np.errstate(all="ignore"):
            if gains:
                values = values / gains.read(axes, block) / gains.renamed(**second).read(axes, block).conj()
            # Dead receivers, gains of zero, and a triangle that was not stored.
            weight = np.where(np.isfinite(values) & (values != 0), weight, 0)
            total = (weight * np.where(weight != 0, values, 0)).sum(axis=(-4, -3))
            return np.asarray(total / weight.sum(axis=(-4, -3, -2, -1))[..., None, None])

    sizes = batch | dict.fromkeys(BASELINE, antennas)
    return steps.derive("work/calibrated", sizes, dtype, calibrate, 2, 16 * counted.size)


def _image(steps: Steps, matrices: Named, vectors: Named, grid: Array, dtype: Any) -> None:
    batch = matrices.others(*BASELINE)
    rows, sizes = vectors.along(*batch, "pixel", "antenna").conj(), batch | {"pixel": len(grid) ** 2}
    raw = steps.product("work/sky", sizes, dcgemm.quadform, rows, matrices.values, dtype=dtype)
    square = raw.split("pixel", len(grid), "l").renamed(pixel="m")

    def above_horizon(block: Block) -> Array:
        visible = grid[block[-2], None] ** 2 + grid[block[-1]] ** 2 <= 1
        return np.where(visible, square.read(square.axes, block).real, np.nan)

    steps.derive("image", square.sizes, np.finfo(dtype).dtype, above_horizon)


def _review(job: Job, grid: Array, frequencies: Array) -> None:
    """Of the first time, averaged over the channels."""
    image, step = job.result("image"), -(-len(grid) // 512)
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
    job.outcome.summary["peaks"] = peaks
    job.draw(sky, grid, peaks, frequencies)
