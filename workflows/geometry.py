"""Where the antennas stand, where they look, and at what frequency. Inside, all is in SI units."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked
from dcgemm.errors import InputValueError

from .named import Array, Named
from .tables import Columns, read_table

SPEED_OF_LIGHT = 299_792_458.0

_METRES = dict.fromkeys(["", "m", "metres", "meters"], 1.0) | {"km": 1e3, "cm": 1e-2, "mm": 1e-3}
_RADIANS = dict.fromkeys(["", "°", "deg", "degrees"], math.pi / 180) | {"rad": 1.0, "radians": 1.0}
_HERTZ = {"": 1.0, "hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}
_ENU = "east easting e x", "north northing n y", "up height u z"

_POSITIONS = Columns(_ENU, _METRES)
_ANGLES = Columns(("azimuth az", "elevation el elev altitude alt"), _RADIANS)
_COSINES = Columns(("l", "m"), {"": 1.0})
_VECTORS = Columns(_ENU, {"": 1.0})
_FREQUENCIES = Columns(("frequency freq f",), _HERTZ)


def positions_of(given: Any, antennas: int | None = None) -> Array:
    """Metres east, north and up, with a row for each antenna."""
    _, positions, _ = _table("positions", given, [_POSITIONS])
    if antennas not in (None, len(positions)):
        raise InputValueError(f"positions has {len(positions)} rows, but the data has {antennas} antennas")
    if 6.35e6 < np.linalg.norm(positions.mean(axis=0)) < 6.39e6:
        raise InputValueError(
            "positions lie an Earth's radius from their origin, as geocentric (ITRF) ones do. "
            "Give metres east, north and up from a point near the array"
        )
    return positions


def directions_of(given: Any) -> Array:
    """Unit vectors (east, north, up) toward the sources."""
    kind, values, certain = _table("directions", given, [_ANGLES, _COSINES, _VECTORS])
    if kind is _ANGLES:
        if not certain and 0 < abs(values).max() <= math.radians(1):
            raise InputValueError(
                "directions may be angles or cosines. Head them azimuth, elevation; or l, m"
            )
        _require(abs(values[:, 1]) <= math.pi / 2 + 1e-4, "an elevation beyond 90°")
        return toward(*values.T)
    length = np.linalg.norm(values, axis=1)
    if kind is _COSINES:
        _require(length <= 1 + 1e-3, "l² + m² above 1")
        return np.column_stack([values, np.sqrt(np.maximum(1 - length**2, 0))])
    _require(abs(length - 1) < 0.01, "three columns that are not a unit vector (east, north, up)")
    return np.asarray(values / length[:, None])


def toward(azimuth: Any, elevation: Any) -> Array:
    """In radians. Azimuth runs from north through east."""
    level = np.cos(elevation)
    parts = level * np.sin(azimuth), level * np.cos(azimuth), np.sin(elevation)
    return np.stack(np.broadcast_arrays(*parts), axis=-1)


def hertz(name: str, given: Any) -> float:
    def parse(value: Any) -> float:
        number, unit = re.subn(r"(?i)\s*[kmg]?hz$", "", text := str(value).strip())
        result = float(number) * _HERTZ[text[len(number) :].strip().lower() if unit else ""]
        if not math.isfinite(result):
            raise ValueError("expected a frequency, such as 1.4e9 or 1400MHz")
        return result

    return float(checked(name, given, parse))


def frequencies_of(given: Any, channel_width: Any, sizes: Mapping[str, int]) -> Named:
    """From one for each channel, or from the first one's and the step."""
    channels = sizes.get("channel", 1)
    if isinstance(given, str) and re.fullmatch(r"(?i)[-+\d.,e ]+([kmg]?hz)?", given):
        given = hertz("frequency", given)
    if np.ndim(given) == 2 and "subchannel" in sizes:
        frequencies = Named(np.asarray(given, float), ("channel", "subchannel"))
    else:
        values = _table("frequency", given, [_FREQUENCIES])[1][:, 0]
        if len(values) == 1 and channel_width is not None:
            values = values + hertz("channel_width", channel_width) * np.arange(channels)
        if len(values) != channels:
            raise InputValueError(
                f"frequency has {len(values)} values, but the data has {channels} channels. "
                "Give one for each, or the first one's and channel_width"
            )
        frequencies = Named(values, ("channel",)) if "channel" in sizes else Named(values.reshape(()), ())
    frequencies.require_fit("frequency", sizes)
    return frequencies


def steering(directions: Any, positions: Array, frequencies: Named, last: str, dtype: Any) -> Named:
    """exp(+2πi·s·r/λ), with the axes of the frequencies, then `last` and antenna."""
    lowest, extent = frequencies.values.min(), np.ptp(positions, axis=0).max()
    if lowest <= 0 or 0 < extent * lowest / SPEED_OF_LIGHT < 0.01:
        raise InputValueError(
            f"an array {extent:.3g} m across cannot tell directions apart at {lowest:g} Hz. "
            "Is the frequency's unit missing, as in 150MHz?"
        )
    vectors = dcgemm.steering(directions, positions, SPEED_OF_LIGHT / frequencies.values, dtype=dtype)
    return Named(vectors, (*frequencies.axes, last, "antenna"))


def _table(name: str, given: Any, kinds: Sequence[Columns]) -> tuple[Columns, Array, bool]:
    if given is None:
        raise InputValueError(f"{name} is missing. Give it, or simulate the input")
    if isinstance(given, str | os.PathLike):
        if (path := Path(given).expanduser()).suffix != ".npy":
            return read_table(name, path, kinds)
        given = dcgemm.open(path)
    values = checked(name, given, lambda rows: np.asarray(rows).astype(float, casting="same_kind"))
    values = values.reshape(-1, 1) if values.ndim < 2 and len(kinds[0].names) == 1 else np.atleast_2d(values)
    kind = next((kind for kind in kinds if values.shape[1:] == (len(kind.names),)), None)
    if not kind or not values.size or not np.isfinite(values).all():
        shapes = " or ".join(f"({kind})" for kind in kinds if kind is not _COSINES)
        raise InputValueError(f"{name} has the shape {values.shape}. Expected finite rows of {shapes}")
    return kind, values * kind.units[""], True


def _require(good: Array, fault: str) -> None:
    if not good.all():
        raise InputValueError(f"directions: row {np.argmin(good) + 1} of the numbers has {fault}")
