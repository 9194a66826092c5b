"""Voltages of a source that moves over the sky. The geometry is ERFA's and spherical trigonometry."""

import erfa
import numpy as np
from astropy.time import Time
from astropy.utils import iers

from tests.oracle import random

SITE, START, CENTRE = (-30.7, 21.4, 1050.0), "2024-03-01T18:00:00", (110.0, -45.0)
POSITIONS = np.array([[0, 0, 0], [10_000, 300, 20], [-2000, 9000, -15], [700, -400, 3.0]])
FREQUENCY, RATE = 1.4e9, 65536.0
OBSERVED = {"positions": POSITIONS, "site": SITE, "start_time": START}


def toward(source, seconds):
    """East, north and up."""
    start, table = Time(START), iers.IERS_B.open()
    latitude, longitude = np.radians(SITE[:2])
    place = longitude, latitude, SITE[2], *(x.to_value("rad") for x in table.pm_xy(start))
    when = start.jd1, start.jd2 + seconds / 86400, table.ut1_utc(start).value
    _, _, hour, dec, _, _ = erfa.atco13(*np.radians(source), 0, 0, 0, 0, *when, *place, 0, 0, 0, 1)
    level = np.cos(dec) * np.cos(hour)
    north = np.sin(dec) * np.cos(latitude) - level * np.sin(latitude)
    return np.stack(
        [-np.cos(dec) * np.sin(hour), north, np.sin(dec) * np.sin(latitude) + level * np.cos(latitude)], -1
    )


def lateness(source, seconds, positions=POSITIONS):
    knots = np.linspace(0, seconds[-1], 33)
    known = -toward(source, knots) @ positions.T / 299_792_458
    return np.stack([np.interp(seconds, knots, column) for column in known.T], -1)


def received(delays, rate=RATE, frequency=FREQUENCY, seed=0):
    """Give one noise at baseband, as (time, antenna). A delay's change hardly moves its envelope."""
    spectrum, offsets = random((len(delays), 1), "c16", seed), np.fft.fftfreq(len(delays), 1 / rate)[:, None]
    spectrum *= (
        abs(offsets) < 0.45 * rate
    ) / 0.9**0.5  # a receiver's filter, or the edge channel would alias
    envelope = np.fft.ifft(
        spectrum * np.exp(-2j * np.pi * offsets * delays.mean(axis=0)), axis=0, norm="ortho"
    )
    return (envelope * np.exp(-2j * np.pi * frequency * delays)).astype("c8")


def voltages(source=CENTRE, samples=1 << 17, positions=POSITIONS, seed=0):
    return received(lateness(source, np.arange(samples) / RATE, positions), seed=seed)


def coherence(vis):
    """Of each baseline, with its phase, over all times and channels."""
    mean = np.asarray(vis).reshape(-1, *vis.shape[-2:]).mean(axis=0)
    return mean / np.sqrt(np.outer(mean.diagonal(), mean.diagonal()).real)
