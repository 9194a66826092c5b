"""Writes images as FITS: for each time, a cube of frequency and the sky in SIN projection."""

from pathlib import Path
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError

from ..named import Array, Named, block_shape
from ..workflow import Workflow
from .export import Export
from .observation import Observation, offline

_AXES = "time", "channel", "subchannel", "m", "l"


def prepare(
    workflow: Workflow,
    given: Any,
    observation: Observation,
    seconds: Any,
    sizes: dict[str, int],
    frequencies: Named,
    *read: Any,
) -> Export:
    """Refuse what the file cannot hold, and ask for what it needs. `sizes` are those of the images' stack."""
    observation.require("fits")
    if others := sizes.keys() - set(_AXES):
        raise InputValueError(f"fits has no place for the axis {min(others)!r}. Slice it")
    if len(seconds) != sizes.get("time", 1):
        raise InputValueError("fits needs the time of each image, which the input does not state. Slice one")
    steps = np.diff(np.sort(frequencies.values, axis=None))
    if steps.size and not (steps[0] and np.allclose(steps, steps[0], rtol=1e-3, atol=0)):
        raise InputValueError("fits needs frequencies that are evenly spaced. Slice them")
    return Export.checked(workflow, "fits", given, _mark_in, *read)


def _mark_in(path: Path) -> Any:
    from astropy.io import fits

    return fits.getval(path, "ORIGIN")


def write(
    export: Export, image: Named, observation: Observation, seconds: Array, grid: Array, frequencies: Named
) -> None:
    from astropy.io import fits

    in_hertz, values = frequencies.read(_AXES[1:3]), image.along(*_AXES)[..., ::-1]  # east is to the left
    order, side = np.argsort(in_hertz, axis=None), len(grid)
    rows, rising = block_shape([side], 8 * side)[0], in_hertz.ravel()[order]
    common = {
        "SIMPLE": True,
        "BITPIX": -8 * values.dtype.itemsize,
        "NAXIS": 3,
        "NAXIS1": side,
        "NAXIS2": side,
    }
    common |= {
        "NAXIS3": len(order),
        "EXTEND": True,
        "ORIGIN": export.mark,
        "RADESYS": "ICRS",
        "SPECSYS": "TOPOCENT",
    }
    step = np.degrees(grid[1] - grid[0])
    for axis, kind, unit, pixel, delta in (
        (1, "RA---SIN", "deg", (side + 1) / 2, -step),
        (2, "DEC--SIN", "deg", (side + 1) / 2, step),
        (3, "FREQ", "Hz", 1.0, np.ptp(rising) / (len(order) - 1) if len(order) > 1 else 1.0),
    ):
        common |= {f"CTYPE{axis}": kind, f"CUNIT{axis}": unit, f"CRPIX{axis}": pixel, f"CDELT{axis}": delta}
    with export.writing() as path:
        for time, own in enumerate(_pointings(observation, seconds)):
            with fits.StreamingHDU(str(path), fits.Header(common | own | {"CRVAL3": rising[0]})) as stream:
                for channel in zip(*np.unravel_index(order, in_hertz.shape), strict=True):
                    for start in range(0, side, rows):
                        stream.write(np.asarray(values[(time, *channel, slice(start, start + rows))]))


def _pointings(observation: Observation, seconds: Array) -> list[dict[str, Any]]:
    """Give each time's centre. Around the zenith, l and m are turned a little from the axes of ICRS."""
    with offline():
        times = observation.times(seconds)
        found: list[dict[str, Any]] = [
            {"DATE-AVG": x, "MJD-AVG": day} for x, day in zip(times.isot, times.mjd, strict=True)
        ]
    if centre := observation.phase_centre:
        return [own | {"CRVAL1": centre[0] % 360, "CRVAL2": centre[1], "LONPOLE": 180.0} for own in found]
    zeniths = observation.zeniths(seconds)
    for own, ra, dec, (u, v, _) in zip(found, *zeniths, observation.axes(seconds, zeniths), strict=True):
        own |= {
            "CRVAL1": ra,
            "CRVAL2": dec,
            "LONPOLE": 180.0,
            "PC1_1": u[0],
            "PC1_2": -u[1],
            "PC2_1": -v[0],
            "PC2_2": v[1],
        }
    return found
