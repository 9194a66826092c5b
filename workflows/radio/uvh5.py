"""Writes visibilities as UVH5, version 1.2.

There a baseline is antenna 2 minus antenna 1, and a source in the direction s has the phase +2π·s·baseline/λ.
That makes it the conjugate of `vis[antenna 1, antenna 2]`.
"""

import importlib.util
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

import dcgemm
from dcgemm.errors import InputValueError

from ..named import Array, Named, block_shape
from ..workflow import Workflow
from .export import Export
from .front_end import FrontEnd
from .observation import local_axes, offline
from .voltages import BASELINE

_HANDS, _SPECTRAL = ("polarisation", "polarisation_2"), ("channel", "subchannel")
_FIRST_CODE = {"linear": -5, "circular": -1}  # of AIPS, whose order is then xx, yy, xy, yx
_PRODUCTS = (0, 0), (1, 1), (0, 1), (1, 0)
_MOST_ROWS = 1 << 14  # of baselines and times, in memory at once


def prepare(workflow: Workflow, given: Any, front: FrontEnd) -> Export:
    """Refuse what the file cannot hold, and ask for what it needs."""
    front.observation.require(
        "uvh5", positions=front.positions, frequency=front.frequencies, sample_rate=front.rate
    )
    if not importlib.util.find_spec("h5py"):
        raise InputValueError("uvh5 needs h5py. Install dcgemm's extra `astro`")
    sizes = front.cut.batch
    if others := sizes.keys() - {"time", "polarisation", *_SPECTRAL}:
        raise InputValueError(
            f"uvh5 has no place for the axis {min(others)!r}. Rename it with axes, or slice it"
        )
    if sizes.get("polarisation", 1) > 2:
        raise InputValueError(f"uvh5 takes one or two polarisations, not {sizes['polarisation']}")
    if front.frequencies and front.frequencies.values.min() <= 0:
        raise InputValueError("uvh5 needs frequencies on the sky, but some are not positive. Check frequency")
    return Export.checked(workflow, "uvh5", given, _mark_in)


def _mark_in(path: Path) -> Any:
    import h5py

    with h5py.File(path, "r") as file:
        return file.attrs["dcgemm"]


def write(export: Export, workflow: Workflow, front: FrontEnd) -> None:
    import h5py

    vis = workflow.result("vis")
    weight = workflow.result("weight") if "weight" in workflow.outcome.group else None
    with export.writing() as path, h5py.File(path, "w") as file:
        file.attrs["dcgemm"] = export.mark
        header, products = file.create_group("Header"), _PRODUCTS[: vis.sizes.get("polarisation", 1) ** 2]
        _fill(header, _fields(front, len(products)))
        _write_times(header, front)
        _write_data(file.create_group("Data"), vis, weight, front.cut.length, products)


def _fill(group: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _fill(group.create_group(name), value)
        else:
            group[name] = np.bytes_(value) if isinstance(value, str) else value


def _fields(front: FrontEnd, products: int) -> dict[str, Any]:
    assert front.positions is not None
    assert front.frequencies
    (latitude, longitude, height), antennas = front.observation.site or (), len(front.positions)
    frequencies, times = front.frequencies.read(_SPECTRAL).ravel(), front.cut.batch["time"]
    baselines = math.comb(antennas + 1, 2)
    centre: dict[str, Any] = {"cat_name": "zenith", "cat_type": "unprojected"}
    centre |= {"cat_frame": "altaz", "cat_lon": 0.0, "cat_lat": math.pi / 2}
    if front.observation.phase_centre:
        ra, dec = np.radians(front.observation.phase_centre)
        centre = {"cat_name": "phase centre", "cat_type": "sidereal", "cat_frame": "icrs"}
        centre |= {"cat_lon": ra % math.tau, "cat_lat": dec, "cat_epoch": 2000.0}
    return {
        "version": "1.2",
        "history": f"Correlated by dcgemm {dcgemm.__version__}.",
        "telescope_name": "unknown",
        "instrument": "dcgemm",
        "telescope_frame": "itrs",
        "latitude": latitude,
        "longitude": (longitude + 180) % 360 - 180,
        "altitude": height,
        "Nants_data": antennas,
        "Nants_telescope": antennas,
        "antenna_numbers": np.arange(antennas),
        "antenna_names": np.arange(antennas).astype("S"),
        "antenna_positions": front.positions @ local_axes(latitude, longitude),
        "Nbls": baselines,
        "Ntimes": times,
        "Nblts": baselines * times,
        "Nfreqs": len(frequencies),
        "freq_array": frequencies,
        "channel_width": np.full(len(frequencies), front.channel_width),
        "Nspws": 1,
        "spw_array": [0],
        "flex_spw_id_array": np.zeros(len(frequencies), int),
        "Npols": products,
        "polarization_array": _FIRST_CODE[front.feeds] - np.arange(products),
        "vis_units": "uncalib",
        "Nphase": 1,
        "phase_center_catalog": {"0": centre},
    }


def _write_times(header: Any, front: FrontEnd) -> None:
    """Write all that has a value for each time and baseline."""
    assert front.positions is not None
    first, second = np.triu_indices(len(front.positions))
    baselines, seconds, step = (
        front.positions[second] - front.positions[first],
        front.seconds,
        max(1, _MOST_ROWS // len(first)),
    )
    for start in range(0, len(seconds), step):
        axes, of_times = _pointing(front, some := seconds[start : start + step])
        of_times |= {"integration_time": front.cut.length / front.spectrum_rate, "phase_center_id_array": 0}
        found = {name: np.broadcast_to(x, len(some)).repeat(len(first)) for name, x in of_times.items()}
        found |= {"ant_1_array": np.tile(first, len(some)), "ant_2_array": np.tile(second, len(some))}
        found["uvw_array"] = (baselines @ axes.mT).reshape(-1, 3)
        for name, values in found.items():
            dataset = header.require_dataset(
                name, (len(seconds) * len(first), *values.shape[1:]), values.dtype
            )
            dataset[start * len(first) : start * len(first) + len(values)] = values


def _pointing(front: FrontEnd, seconds: Array) -> tuple[Array, dict[str, Any]]:
    """Give the axes of uvw at some times, and what the file says of each."""
    observation = front.observation
    with offline():
        times = observation.times(seconds)
        days, sidereal = times.utc.jd, times.sidereal_time("apparent").rad
    axes = observation.axes(seconds) if observation.phase_centre else np.tile(np.eye(3), (len(seconds), 1, 1))
    latitude = math.radians((observation.site or ())[0])
    pole, meridian = np.array(
        [[0, math.cos(latitude), math.sin(latitude)], [0, -math.sin(latitude), math.cos(latitude)]]
    )
    u, v, w = axes.swapaxes(0, 1)
    return axes, {
        "time_array": days,
        "lst_array": sidereal,
        "phase_center_app_ra": (sidereal + np.arctan2(w[:, 0], w @ meridian)) % math.tau,
        "phase_center_app_dec": np.arcsin(w @ pole),
        "phase_center_frame_pa": np.arctan2(-u @ pole, v @ pole),  # between the two norths
    }


def _write_data(data: Any, vis: Named, weight: Named | None, length: int, products: Any) -> None:
    axes, sizes = ("time", *_SPECTRAL, *BASELINE, *_HANDS), vis.sizes
    times, coarse, fine, antennas = extents = [sizes.get(axis, 1) for axis in axes[:4]]
    baselines, (left, right) = math.comb(antennas + 1, 2), np.transpose(products)
    block = block_shape(extents, antennas * len(products) * 8)
    shape = times * baselines, coarse * fine, len(products)
    chunks = min(baselines, block[3] * antennas) * block[0], block[1] * block[2], len(products)
    types = {"visdata": vis.values.dtype, "flags": bool, "nsamples": np.float32}
    datasets = [data.create_dataset(name, shape, dtype, chunks=chunks) for name, dtype in types.items()]
    for corner in itertools.product(*map(range, [0] * 4, extents, block)):
        part = tuple(slice(start, start + extent) for start, extent in zip(corner, block, strict=True))
        values = vis.read(axes, part)
        rows, columns = np.triu_indices(values.shape[3], corner[3], antennas)

        def ordered(x: Array, rows: Array = rows, columns: Array = columns) -> Array:
            picked = x[:, :, :, rows, columns][..., left, right]
            return picked.transpose(0, 3, 1, 2, 4).reshape(len(x) * len(rows), -1, len(left))

        shares = ordered(weight.read(axes, part)) / length if weight else np.ones_like(ordered(values.real))
        row = corner[0] * baselines + baselines - math.comb(antennas - corner[3] + 1, 2)
        channel = corner[1] * fine + corner[2]
        values = ordered(values).conj()
        for dataset, found in zip(
            datasets, (values, (shares == 0) | ~np.isfinite(values), shares), strict=True
        ):
            dataset[row : row + len(found), channel : channel + found.shape[1]] = found
