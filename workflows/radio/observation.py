"""Where, when and toward what an array observed. Astropy does the astrometry, offline."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.core.options import checked
from dcgemm.errors import InputValueError

from ..named import Array

_NORTH = 0.1  # degrees: the step toward the pole that shows where north is


@dataclass(frozen=True)
class Observation:
    site: tuple[float, ...] | None = None  # latitude and longitude in degrees, and height in metres
    start_time: str | None = None  # UTC
    phase_centre: tuple[float, ...] | None = None  # right ascension and declination in ICRS, in degrees

    @classmethod
    def of(cls, site: Any, start_time: Any, phase_centre: Any) -> "Observation":
        return cls(
            None if site is None else checked("site", site, _site),
            None if start_time is None else checked("start_time", start_time, _time),
            None if phase_centre is None else checked("phase_centre", phase_centre, _direction),
        )

    def require(self, purpose: str, **others: Any) -> None:
        """Ask by name for whatever is missing of the site, the start and these `others`."""
        given = {"site": self.site, "start_time": self.start_time} | others
        if missing := [name for name, value in given.items() if value is None]:
            raise InputValueError(f"{purpose} needs {', '.join(missing)}, which the input does not state")
        if not importlib.util.find_spec("astropy"):
            raise InputValueError(f"{purpose} needs astropy. Install dcgemm's extra `astro`")

    def times(self, seconds: Array) -> Any:
        """Give astropy's times, so many seconds after the start. Use them `offline`."""
        from astropy import coordinates, time

        latitude, longitude, height = self.site or ()
        location = coordinates.EarthLocation.from_geodetic(longitude, latitude, height)
        return time.Time(self.start_time, location=location) + time.TimeDelta(seconds, format="sec")

    def axes(self, seconds: Array, centres: Any = None) -> Array:
        """Give the unit vectors u, v and w as (time, vector, east north up). w points at the phase centre."""
        from astropy import coordinates, units

        with offline():
            times = self.times(seconds)
            centre = coordinates.SkyCoord(*(centres or self.phase_centre or ()), unit="deg")
            frame = coordinates.AltAz(obstime=times, location=times.location)
            w, beside = (
                x.transform_to(frame).cartesian.xyz.value.T[:, [1, 0, 2]]  # astropy's x is north
                for x in (centre, centre.directional_offset_by(0, _NORTH * units.deg))
            )
        u = np.cross(beside, w)
        u /= np.linalg.norm(u, axis=1, keepdims=True)
        return np.stack([u, np.cross(w, u), w], 1)

    def zeniths(self, seconds: Array) -> tuple[Array, Array]:
        """Give the right ascension and declination overhead."""
        from astropy import coordinates

        with offline():
            times, zero = self.times(seconds), np.zeros(len(seconds))
            frame = coordinates.AltAz(obstime=times, location=times.location)
            zenith = coordinates.SkyCoord(zero, zero + 90, unit="deg", frame=frame).icrs
        return zenith.ra.deg, zenith.dec.deg


def local_axes(latitude: float, longitude: float) -> Array:
    """Give east, north and up as rows of geocentric unit vectors."""
    lat, lon = np.radians([latitude, longitude])
    east, up = (
        [-np.sin(lon), np.cos(lon), 0],
        [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)],
    )
    return np.array([east, np.cross(up, east), up])


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep astropy from the network. Past the end of its tables of the Earth's rotation, it warns."""
    from astropy.utils import iers

    with (
        iers.conf.set_temp("auto_download", False),
        iers.conf.set_temp("auto_max_age", None),
        iers.conf.set_temp("iers_degraded_accuracy", "warn"),
    ):
        yield


def _numbers(given: Any, units: tuple[str, ...], expected: str) -> tuple[float, ...]:
    items = re.split(r"[,;\s]+", given.strip("()[] ")) if isinstance(given, str) else list(given)
    with contextlib.suppress(ValueError):
        found = tuple(
            float(x.to_value(unit) if hasattr(x, "to_value") else x)
            for x, unit in zip(items, units, strict=True)
        )
        if np.isfinite(found).all():
            return found
    raise ValueError(f"expected {expected}")


def _site(given: Any) -> tuple[float, ...]:
    given = (given.lat, given.lon, given.height) if hasattr(given, "to_geodetic") else given
    site = _numbers(
        given, ("deg", "deg", "m"), expected := "latitude and longitude in degrees, and height in metres"
    )
    if abs(site[0]) > 90 or abs(site[1]) > 360 or abs(site[2]) > 1e4:
        raise ValueError(f"expected {expected}, of a place on the Earth")
    return site


def _direction(given: Any) -> tuple[float, ...]:
    given = (given.icrs.ra, given.icrs.dec) if hasattr(given, "icrs") else given
    centre = _numbers(given, ("deg", "deg"), "right ascension and declination, both in decimal degrees")
    if abs(centre[0]) > 360 or abs(centre[1]) > 90:
        raise ValueError("expected a right ascension within 360°, and then a declination within 90°")
    return centre


def _time(given: Any) -> str:
    text = str(given.utc.datetime64 if hasattr(given, "utc") else given).strip()
    if not (match := re.fullmatch(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::[\d.]+)?)(?:Z|\+00:?00)?", text)):
        raise ValueError("expected UTC in ISO 8601, such as 2024-03-01T12:00:00.5")
    if not "1960" < match[1] < "2200":
        raise ValueError("expected a year from 1960 to 2199")
    return str(np.datetime64(match[1], "ns"))
