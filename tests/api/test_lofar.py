"""A sky image from a measured LOFAR correlation matrix, stored by another Zarr implementation."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dcgemm

SUBBAND, WAVELENGTH = 350, 299_792_458 / 68.359375e6
GRID = np.linspace(-1, 1, 201)
# East, north and relative height, brightest first.
SOURCES = {"Cas A": (-0.31, 0.18, 1.00), "Cyg A": (-0.76, 0.36, 0.74), "Sun": (0.81, -0.11, 0.52)}


def calibrated(visibilities, gains, folder):
    """Gᴴ·V·G, where G divides by the gains and adds each antenna's X dipole, or Y dipole, to the sum."""
    total = None
    for dipole in range(2):
        weights = np.diag(1 / gains)[:, dipole::2]
        half = dcgemm.gemm(visibilities, weights, folder / f"half-{dipole}.zarr")
        total = dcgemm.gemm(weights, half, op_a="C", c=total, beta=dipole).array
    np.fill_diagonal(total, 0)
    return total


def sky(correlations, positions, folder):
    """Indexed by (east, north), and zero below the horizon."""
    east, north = np.meshgrid(GRID, GRID, indexing="ij")
    up_squared = 1 - (east**2 + north**2)
    visible = up_squared > 0
    directions = np.stack([east[visible], north[visible], np.sqrt(up_squared[visible])])
    steering = np.exp(2j * np.pi / WAVELENGTH * dcgemm.gemm(positions, directions).array)
    beams = dcgemm.gemm(steering, correlations, folder / "beams.zarr", op_a="C", memory="64MiB")
    image = np.zeros(visible.shape)
    image[visible] = (np.asarray(beams) * steering.T).sum(axis=1).real
    return image


def peaks(image):
    """East, north and relative height of each local maximum, brightest first."""
    i, j = np.nonzero(image == sliding_window_view(np.pad(image, 3), (7, 7)).max(axis=(2, 3)))
    return np.column_stack([GRID[i], GRID[j], image[i, j] / image.max()])[np.argsort(-image[i, j])]


@pytest.mark.parametrize("store", ["xst_ts_v2_F_bigendian.zarr", "xst_ts_v3_sharded_nanfill.zarr"])
def test_the_image_shows_cas_a_cyg_a_and_the_sun(shared_data, tmp_path, store):
    lofar = shared_data / "lofar"
    table = np.fromfile(lofar / "CalTable-509-LBA_SPARSE_EVEN-10_90.dat", "<c16", offset=660).reshape(512, 96)
    positions = np.loadtxt(lofar / "rs509_lba_sparse_even_enu.csv", delimiter=",")[:, 1:]

    image = sky(calibrated(shared_data / "zarr" / store, table[SUBBAND], tmp_path), positions, tmp_path)

    found = peaks(image)
    np.testing.assert_allclose(found[:3], list(SOURCES.values()), atol=0.005)
    assert found[3, 2] == pytest.approx(0.26, abs=0.005)
    assert image.max() == pytest.approx(5.04e8, rel=0.001)
