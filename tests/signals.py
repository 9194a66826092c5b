"""Small inputs for the workflows, and their answers in double precision."""

import numpy as np
import zarr

LIGHT = 299_792_458.0
TIMES, ANTENNAS, CHANNELS = 100, 5, 3
FREQUENCIES = 150e6 + 1e6 * np.arange(CHANNELS)
POSITIONS = np.random.default_rng(1).uniform(-6, 6, (ANTENNAS, 3))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def pairs(*shape):
    """As int8, and as the complex numbers that they stand for."""
    stored = np.random.default_rng(2).integers(-100, 100, (*shape, 2), np.int8)
    return stored, stored[..., 0] + 1j * stored[..., 1]


def with_names(path, values, names, chunks="auto"):
    zarr.create_array(path, data=values, dimension_names=names.split(), chunks=chunks)
    return path


def steering(directions, positions=POSITIONS, frequencies=FREQUENCIES):
    """By (channel, direction, antenna)."""
    return np.exp(2j * np.pi * np.multiply.outer(frequencies / LIGHT, directions @ positions.T))


def integrations(values, length):
    return values[: len(values) // length * length].reshape(-1, length, *values.shape[1:])


def assert_close(stored, expected, tolerance=1e-5):
    assert stored.shape == expected.shape
    np.testing.assert_allclose(stored[...], expected, rtol=0, atol=tolerance * np.nanmax(abs(expected)))
