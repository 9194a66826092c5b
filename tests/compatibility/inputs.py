"""Writes the inputs of the archived calls.

The tests read them from the archive, since NumPy's random streams may change. They repeat small whole
numbers, so that the archive compresses well. The periods are prime, so no two neighbouring chunks are alike.
"""

import numpy as np
import scipy.io
import scipy.sparse
import zarr

from tests.csr import matrix, stored_csr
from tests.oracle import random, stored
from tests.signals import ANTENNAS, CHANNELS, POSITIONS

_PERIODS = 7, 5, 11, 13


def periodic(shape, dtype="complex64", seed=0):
    cell = (4 * random(_PERIODS[: len(shape)], "complex64", seed)).round()
    cell = cell if np.dtype(dtype).kind == "c" else cell.real
    return cell[np.ix_(*(np.arange(n) % p for n, p in zip(shape, cell.shape, strict=True)))].astype(dtype)


def periodic_csr(shape, per_row):
    """Each row has its columns out of order."""
    rows, places = np.divmod(np.arange(shape[0] * per_row), per_row)
    columns = (rows % 7 + 11 * places[::-1]) % shape[1]
    pointers = np.arange(shape[0] + 1, dtype="int32") * per_row
    return scipy.sparse.csr_array((periodic(rows.shape), columns.astype("int32"), pointers), shape)


def write(folder):
    folder.mkdir()
    _write_dense(folder)
    _write_sparse(folder)
    _write_signals(folder)


def _write_dense(folder):
    plain = {"compressors": None}
    stored(folder / "a", periodic((384, 24), seed=1), chunks=(64, 24), **plain)
    stored(folder / "b", periodic((24, 320), seed=2), chunks=(24, 64), zarr_format=2)
    stored(folder / "c", periodic((384, 320), seed=3), chunks=(64, 64))
    stored(folder / "c_v2", periodic((384, 320), seed=3), chunks=(64, 64), zarr_format=2)
    np.save(folder / "a.npy", periodic((384, 24), seed=1))
    np.save(folder / "b.npy", np.asfortranarray(periodic((24, 320), seed=2)))
    (folder / "a.raw").write_bytes(b"header" + periodic((384, 24), ">c8", seed=1).tobytes())

    long = zarr.create_array(
        folder / "long", shape=(8, 130 * 8192), chunks=(8, 8192), dtype="c8", fill_value=1
    )
    for chunk in (0, 40, 100, 129):
        long.blocks[0, chunk] = periodic((8, 8192), seed=chunk) / 4
    stored(folder / "square", periodic((2560, 2560), seed=4), chunks=(128, 128))
    stored(folder / "rows", periodic((1000, 1500), seed=5), chunks=(10, 1500))
    stored(folder / "pairs", periodic((512, 12, 3, 2), "int8", seed=6), chunks=(128, 12, 3, 2), **plain)
    stored(folder / "weights", periodic((12, 1), "float32", seed=7))
    np.save(folder / "nibbles.npy", periodic((24, 40), "int8", seed=8).view("uint8"))
    np.save(folder / "directions.npy", periodic((384, 2), "float64", seed=9) / 16)


def _write_sparse(folder):
    stored_csr(folder / "csr", periodic_csr((20_000, 120), 10), chunk=15_000)
    scipy.io.mmwrite(folder / "small.mtx", matrix((20, 15), 60).astype("complex128").tocoo())
    np.save(folder / "tall.npy", periodic((20_000, 4), seed=10))
    stored(folder / "short", periodic((120, 4), seed=11))


def _write_signals(folder):
    """The long inputs make NumPy steps of two chunks."""
    names = ["time", "antenna", "channel", "part"]
    voltages = periodic((4200, ANTENNAS, CHANNELS, 2), "int8", seed=12)
    stored(folder / "voltages", voltages, chunks=(600, ANTENNAS, CHANNELS, 2), dimension_names=names)
    np.save(folder / "flags.npy", periodic((4200, ANTENNAS, CHANNELS), "int8", seed=13) > 4)
    np.save(folder / "positions.npy", POSITIONS)
    visibilities = periodic((2100, CHANNELS, ANTENNAS, ANTENNAS), seed=14)
    stored(folder / "visibilities", visibilities, chunks=(700, CHANNELS, ANTENNAS, ANTENNAS))
    np.save(folder / "gains.npy", 2 + random((ANTENNAS,), seed=15) / 4)
    np.save(folder / "kspace.npy", random((3, 4, 6, 8), seed=16))
    np.save(folder / "kspace_flags.npy", random((6, 8), "float32", seed=17) > 1)
    np.save(folder / "noise.npy", random((4, 30), seed=18))
