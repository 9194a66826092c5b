"""Where the antennas stand, where they look, and at what frequency. Inside, all is in SI units."""

import math
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.utils import format_bytes

import dcgemm
from dcgemm.core.options import checked
from dcgemm.errors import InputNotFoundError, InputValueError

from .columns import Column, Columns, Table
from .frames import table_of, unit_of
from .named import Array, Named
from .tables import parse_table

SPEED_OF_LIGHT = 299_792_458.0

_ANY_BUDGET = 1 << 60
_LARGEST_TEXT, _TEXT_COPIES = 64 << 20, 64  # its lines and cells are Python objects while it is read
_BYTES_A_FREQUENCY = 64  # with its wavelength, and the copies that tasks carry
_BLOCK_ROWS = 1 << 14

_PREFIXES = {("", ""): 1.0, ("k", "kilo"): 1e3, ("c", "centi"): 1e-2, ("m", "milli"): 1e-3}
_METRES = {"": 1.0} | {
    word: worth
    for (short, long), worth in _PREFIXES.items()
    for word in (f"{short}m", *(long + name for name in ("metres", "meters", "metre", "meter")))
}
_RADIANS = dict.fromkeys(["", "°", "deg", "degree", "degrees"], math.pi / 180)
_RADIANS |= dict.fromkeys(["rad", "radian", "radians"], 1.0)
_HERTZ = {"": 1.0, "hz": 1.0, "hertz": 1.0, "khz": 1e3, "mhz": 1e6, "megahertz": 1e6, "ghz": 1e9}
_ENU = "east easting e x", "north northing n y", "up height u z"

_POSITIONS = Columns(_ENU, _METRES)
_ANGLES = Columns(("azimuth az", "elevation el elev altitude alt"), _RADIANS)
_COSINES = Columns(("l", "m"), {"": 1.0})
_VECTORS = Columns(_ENU, {"": 1.0})
_FREQUENCIES = Columns(("frequency frequencies freq f",), _HERTZ)


def positions_of(given: Any, antennas: int | None = None, budget: int = _ANY_BUDGET) -> Array:
    """Read metres east, north and up, with a row for each antenna."""
    table = _table("positions", given, [_POSITIONS], budget)
    if antennas not in (None, len(table)):
        raise InputValueError(f"positions has {len(table)} rows, but the data has {antennas} antennas")
    positions = _finite("positions", table[:])
    if 6.35e6 < np.linalg.norm(positions.mean(axis=0)) < 6.39e6:
        raise InputValueError(
            "positions lie an Earth's radius from their origin, as geocentric (ITRF) ones do. "
            "Give metres east, north and up from a point near the array"
        )
    return positions


def numbers_of(name: str, given: Any, kinds: Sequence[Columns], budget: int) -> Array:
    """Read a whole table of finite numbers, in SI units."""
    return _finite(name, _table(name, given, kinds, budget)[:])


def directions_of(given: Any, budget: int = _ANY_BUDGET) -> Array:
    """Read the unit vectors (east, north, up) toward the sources."""
    table = _table("directions", given, [_ANGLES, _COSINES, _VECTORS], budget)
    if table.kind is _ANGLES and not table.certain and 0 < abs(table[:]).max() <= math.radians(1):
        raise InputValueError("directions may be angles or cosines. Head them azimuth, elevation; or l, m")
    return _by_blocks(partial(_unit_vectors, table), len(table))


def angles_of(directions: Array) -> Array:
    """Give a row of azimuth and elevation, in degrees, for each unit vector."""

    def angles(span: slice) -> Array:
        east, north, up = np.asarray(dcgemm.open(directions)[span]).T
        return np.array(np.degrees([np.arctan2(east, north), np.arctan2(up, np.hypot(east, north))]).T)

    return _by_blocks(angles, len(directions))


def _unit_vectors(table: Table, span: slice) -> Array:
    def require(good: Array, fault: str) -> None:
        if not good.all():
            row = span.start + np.argmin(good) + 1
            raise InputValueError(f"directions: row {row} of the numbers has {fault}")

    values = _finite("directions", table[span])
    if table.kind is _ANGLES:
        require(abs(values[:, 1]) <= math.pi / 2 + 1e-4, "an elevation beyond 90°")
        return toward(*values.T)
    length = np.linalg.norm(values, axis=1)
    if table.kind is _COSINES:
        require(length <= 1 + 1e-3, "l² + m² above 1")
        return np.column_stack([values, np.sqrt(np.maximum(1 - length**2, 0))])
    require(abs(length - 1) < 0.01, "three columns that are not a unit vector (east, north, up)")
    return np.asarray(values / length[:, None])


def _by_blocks(make: Callable[[slice], Array], rows: int) -> Array:
    """Make an array a block of rows at a time. A long one lies in a temporary file, and takes no memory."""
    if rows <= _BLOCK_ROWS:
        return make(slice(0, rows))
    with tempfile.TemporaryFile() as file:
        file.writelines(make(slice(at, at + _BLOCK_ROWS)).tobytes() for at in range(0, rows, _BLOCK_ROWS))
        return np.memmap(file, float, "r").reshape(rows, -1)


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


def frequencies_of(
    given: Any, channel_width: Any, sizes: Mapping[str, int], budget: int = _ANY_BUDGET
) -> Named:
    """Find each channel's, from a table or from the first one's and the step."""
    channels = sizes.get("channel", 1)
    require_room_for_frequencies(channels * sizes.get("subchannel", 1), budget)
    if isinstance(given, str) and re.fullmatch(r"(?i)[-+\d.,e ]+([kmg]?hz)?", given):
        given = hertz("frequency", given)
    if "subchannel" in sizes and checked("frequency", given, np.ndim) == 2:
        column = checked("frequency", given, lambda x: _FREQUENCIES.with_unit(Column(0), unit_of(x)))
        frequencies = Named(np.asarray(given, float) * _HERTZ[column.unit], ("channel", "subchannel"))
    else:
        values = _finite("frequency", _table("frequency", given, [_FREQUENCIES], budget)[:])[:, 0]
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


def require_room_for_frequencies(count: int, budget: int) -> None:
    if (needed := count * _BYTES_A_FREQUENCY) > budget:
        raise InputValueError(
            f"the frequencies of {count:,} channels need a budget of {format_bytes(needed)}. Raise memory, "
            "or take a slice of the channels"
        )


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


def tracking(
    directions: Any, positions: Array, axes: Array, frequencies: Named, last: str, dtype: Any
) -> Named:
    """Steer voltages that follow a phase centre. `directions` are (l, m, n − 1) on each time's `axes`."""
    each = [steering(directions, positions @ own.T, frequencies, last, dtype) for own in axes]
    return Named(dcgemm.stack([vectors.values for vectors in each]), ("time", *each[0].axes))


def _table(name: str, given: Any, kinds: Sequence[Columns], budget: int) -> Table:
    if given is None:
        raise InputValueError(f"{name} is missing. Give it, or simulate the input")
    path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
    if not path or path.suffix == ".npy":
        table: Table = checked(name, dcgemm.open(path) if path else given, partial(table_of, kinds=kinds))
        return table
    if not path.is_file():
        raise InputNotFoundError(f"{name}: there is no file at {path}")
    try:
        if path.stat().st_size > (most := min(_LARGEST_TEXT, budget // _TEXT_COPIES)):
            raise ValueError(f"a table may take {format_bytes(most)} at most. Save a .npy file")
        return parse_table(path.read_text("utf-8-sig", errors="replace"), kinds)
    except (ValueError, OSError) as error:
        raise InputValueError(f"{name}: {path}: {error}") from None


def _finite(name: str, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise InputValueError(f"{name} has NaN or infinity. Expected finite numbers")
    return values
