"""The inputs of `image` that bring their own description: an output of `correlate`, and UVH5."""

import math
import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import zarr

import dcgemm
from dcgemm.errors import InputValueError

from ..named import Array, Axes, Named, named
from ..outcome import Outcome
from ..workflow import Workflow
from .observation import Observation, local_axes
from .voltages import BASELINE

_USUAL = BASELINE, ("channel", *BASELINE), ("time", "channel", *BASELINE)
_AXES = "time", "channel", "polarisation", "polarisation_2", *BASELINE
_PARALLEL = (-5, -6), (-1, -2), (1,)  # the codes of xx and yy, of rr and ll, and of Stokes I
_UNIX_DAY = 2440587.5


@dataclass(frozen=True)
class Visibilities:
    data: Named
    weights: list[Named] = field(default_factory=list)
    frequency: Any = None
    positions: Any = None
    observation: Observation = field(default_factory=Observation)
    seconds: Any = None  # of each time, since the observation's start


def is_uvh5(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and os.fspath(given).lower().endswith(".uvh5")


def open_visibilities(workflow: Workflow, given: Any, axes: Axes) -> Visibilities:
    found = (
        _of_uvh5(workflow, os.path.realpath(given)) if is_uvh5(given) else _of_arrays(workflow, given, axes)
    )
    found.data.require("visibilities", BASELINE, ("l", "m", "pixel", "image"))
    if not found.data.sizes["antenna"] == found.data.sizes["antenna_2"] > 1:
        raise InputValueError(f"visibilities has the axes {found.data.sizes}. Expected square matrices")
    return found


def _of_arrays(workflow: Workflow, given: Any, axes: Axes) -> Visibilities:
    group = workflow.group_at(given) if isinstance(given, str | os.PathLike) else given
    group = group.group if isinstance(group, Outcome) else group
    attrs: Any = group.attrs if isinstance(group, zarr.Group) else {}
    if isinstance(record := attrs.get("dcgemm_workflow"), dict) and not record.get("finished"):
        raise InputValueError(f"visibilities: {given} was never finished. Repeat the call that began it")
    members: Any = (
        dict(group.arrays()) if isinstance(group, zarr.Group) and "vis" in group else {"vis": given}
    )
    data = named("visibilities", workflow.open("visibilities", members["vis"]), axes, "axes", *_USUAL)
    weights = [Named(workflow.open("weight", members["weight"]), data.axes)] if "weight" in members else []
    if not record or not (known := attrs.get("observation")):
        return Visibilities(data, weights, members.get("frequency"))
    observation = Observation.of(known["site"], known["start_time"], known["phase_centre"])
    return Visibilities(
        data, weights, members.get("frequency"), known["positions"], observation, members["seconds"][...]
    )


def _of_uvh5(workflow: Workflow, path: str) -> Visibilities:
    try:
        import h5py

        with h5py.File(path, "r") as file:
            return _described(workflow, path, file["Header"])
    except ImportError:
        raise InputValueError("UVH5 needs h5py. Install dcgemm's extra `astro`") from None
    except (OSError, KeyError, ValueError) as error:
        raise InputValueError(f"visibilities: {path} cannot be read as UVH5: {error}") from None


def _described(workflow: Workflow, path: str, header: Any) -> Visibilities:
    codes = header["polarization_array"][()].tolist()
    hands = next(
        filter(None, ([codes.index(code) for code in pair if code in codes] for pair in _PARALLEL)), None
    )
    if not hands or "flex_spw_polarization_array" in header:
        raise ValueError(f"its polarization_array {codes} has no xx, yy, rr, ll or I for all channels")
    days, time = np.unique(header["time_array"][()], return_inverse=True)
    numbers, ends = np.unique([header[f"ant_{end}_array"][()] for end in (1, 2)], return_inverse=True)
    order, frequency = np.argsort(time, kind="stable"), header["freq_array"][()].ravel()
    rows = _Rows(path, hands, order, time[order].searchsorted(np.arange(len(days) + 1)), ends.reshape(2, -1))

    shape, status = (len(days), len(frequency), *[len(hands)] * 2, *[len(numbers)] * 2), os.stat(path)
    key = [path, status.st_size, status.st_mtime_ns]
    data, weight = (
        Named(
            workflow.open(name, dcgemm.generated(partial(rows.block, name), shape, dtype, key=[name, *key])),
            _AXES,
        )
        for name, dtype in (("visibilities", np.complex64), ("weight", np.float32))
    )
    site = [float(header[name][()]) for name in ("latitude", "longitude", "altitude")]
    listed = header["antenna_numbers"][()].tolist()
    positions = header["antenna_positions"][()][[*map(listed.index, numbers)]] @ local_axes(*site[:2]).T
    start = np.datetime64(round((days[0] - _UNIX_DAY) * 86400e6), "us")
    observation = Observation.of(site, str(start), _phase_centre(header))
    return Visibilities(data, [weight], frequency, positions, observation, (days - days[0]) * 86400)


def _phase_centre(header: Any) -> list[float] | None:
    if "phase_center_catalog" not in header:
        if header["phase_type"][()] == b"drift":
            return None
        raise ValueError("it is phased, and older than version 1.1. Rewrite it with pyuvdata")
    if len(used := np.unique(header["phase_center_id_array"][()])) > 1:
        raise ValueError(f"it has {len(used)} phase centres. Select one with pyuvdata")
    if not hasattr(entry := header[f"phase_center_catalog/{used[0]}"], "keys"):
        raise ValueError("its phase_center_catalog is older than version 1.1. Rewrite it with pyuvdata")
    if (kind := entry["cat_type"][()]) == b"unprojected":
        return None
    frame = entry["cat_frame"][()]
    if kind != b"sidereal" or (frame != b"icrs" and (frame, entry["cat_epoch"][()]) != (b"fk5", 2000)):
        raise ValueError(
            f"its phase centre is {kind.decode()} in {frame.decode()}, and not fixed in ICRS or J2000"
        )
    return [math.degrees(entry[name][()]) for name in ("cat_lon", "cat_lat")]


@dataclass(frozen=True)
class _Rows:
    """Where each time's baselines are in a UVH5 file."""

    path: str
    hands: list[int]
    order: Array  # of the rows, by time
    starts: Array  # of each time in that
    ends: Array  # the two antennas of each row

    def block(self, name: str, *indices: Array) -> Array:
        """Read the visibilities or their weights, as Hermitian matrices. What is flagged or absent is 0."""
        import h5py

        times, channels, hand, other, *antennas = (index.ravel() for index in indices)
        found = np.zeros(
            [*map(len, (times, channels, hand, other, *antennas))], complex if name != "weight" else float
        )
        with h5py.File(self.path, "r") as file:
            for matrices, time in zip(found, times, strict=True):
                rows, band = (
                    self.order[self.starts[time] : self.starts[time + 1]],
                    slice(channels[0], channels[-1] + 1),
                )
                key = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
                stored, flags = (
                    file["Data"][x][key, ..., band, :]
                    for x in ("nsamples" if name == "weight" else "visdata", "flags")
                )
                stored = stored["r"] + 1j * stored["i"] if stored.dtype.names else stored
                values = np.where(flags, 0, stored).reshape(len(rows), len(channels), -1)[..., self.hands]
                values = np.moveaxis(values[..., hand, None] * (hand[:, None] == other), 0, -1)
                for (first, second), own in (
                    (self.ends[:, rows], values.conj()),
                    (self.ends[::-1, rows], values),
                ):
                    inside = np.isin(first, antennas[0]) & np.isin(second, antennas[1])
                    matrices[..., first[inside] - antennas[0][0], second[inside] - antennas[1][0]] = own[
                        ..., inside
                    ]
        return found
