"""The contract of `io/source.py`, which every source and view must pass. A new one gets a row in SOURCES."""

import itertools
import math
import pickle
import time
import tracemalloc
from typing import Any, NamedTuple

import cloudpickle
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BytesCodec

import dcgemm
from dcgemm.api.arguments.operands import Opener
from dcgemm.core.options import Options
from dcgemm.core.region import index, whole, within
from dcgemm.io.context import IOContext
from dcgemm.io.formats.row_pointers import by_rows
from dcgemm.io.source import read_whole
from dcgemm.io.views.base import reached
from dcgemm.io.views.triangles import Mirrored
from tests import recordings
from tests.oracle import Sliceable, mirrored, stored


def opened(given):
    return Opener("x", Options())(given).stored


def saved(path, values):
    np.save(path.with_suffix(".npy"), values)
    return path.with_suffix(".npy")


def view(path, values):
    return dcgemm.open(stored(path, values, chunks=(5, 7, 2)[: values.ndim]))


def written(path, values, header=b""):
    path.write_bytes(header + values.tobytes())
    return path


def framed(path, values, header, payload):
    return written(path, np.pad(values.view("u1").reshape(-1, payload), [(0, 0), (header, 0)]))


def codes(path, x):
    return dcgemm.samples(view(path, x.astype("u1")), "real", levels=(-1, 1), bit_order="big")


def in_hdf5(path, values, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=values, **options)
    return path / "group/x"


def vdif(path, x):
    return written(path.with_suffix(".vdif"), recordings.vdif_frames(x.astype("u1").reshape(-1, 3, 2), 8))


def pointers(x):
    matrix = scipy.sparse.coo_array(x * (x > 90) * (x[:, :1] > 50))
    return by_rows("x", matrix).members.indptr, matrix.tocsr().indptr


def nibbles(x):
    codes = x.astype("uint8")
    return codes, (codes >> 4) - 8.0 + 1j * ((codes & 15) - 8.0)


# Each stores the square matrix x at a path, and gives the source with the values that it must show.
SOURCES = {
    "array": lambda p, x: (opened(x), x),
    "memmap": lambda p, x: (opened(np.load(saved(p, x), mmap_mode="r")), x),
    "npy": lambda p, x: (opened(saved(p, x)), x),
    "npy in Fortran's order": lambda p, x: (opened(saved(p, np.asfortranarray(x))), x),
    "zarr": lambda p, x: (opened(stored(p, x, chunks=(5, 7), compressors=None)), x),
    "zarr v2": lambda p, x: (opened(stored(p, x, chunks=(5, 7), zarr_format=2, order="F")), x),
    "zarr in shards": lambda p, x: (opened(stored(p, x, chunks=(2, 3), shards=(6, 6))), x),
    "zarr in memory": lambda p, x: (opened(stored({}, x, chunks=(5, 7))), x),
    "packed": lambda p, x: (opened(stored(p, x, chunks=(5, 7), attributes={"add_offset": 2})), x + 2),
    "packed, big-endian": lambda p, x: (
        opened(
            stored(p, x, dtype="i2", serializer=BytesCodec(endian="big"), attributes={"scale_factor": 0.5})
        ),
        x / 2,
    ),
    "big-endian pairs": lambda p, x: (
        opened(dcgemm.samples(stored(p, np.dstack([x, -x]), serializer=BytesCodec(endian="big")), "pairs")),
        x - 1j * x,
    ),
    "sliced": lambda p, x: (opened(view(p, x)[::-3, 1::2]), x[::-3, 1::2]),
    "indexed": lambda p, x: (opened(view(p, x)[None, 3]), x[None, 3]),
    "split": lambda p, x: (opened(view(p, x).split(1, 4).transpose()), x.reshape(12, 3, 4).T),
    "scaled": lambda p, x: (opened(view(p, x).scale(1j * x[0]).conj()), -1j * x * x[0]),
    "inverted": lambda p, x: (opened(~view(p, x % 2)), x % 2 == 0),
    "present": lambda p, x: (
        opened(view(p, x * (np.arange(12) < 7)).present()),
        (x > 0) & (np.arange(12) < 7),
    ),
    "pairs": lambda p, x: (opened(dcgemm.samples(view(p, np.dstack([x, -x])), "pairs")), x - 1j * x),
    "parts": lambda p, x: (opened(dcgemm.samples((view(p, x), x.T), "parts")), x + 1j * x.T),
    "ci4": lambda p, x: (opened(dcgemm.samples(view(p, nibbles(x)[0]), "ci4", offset=8)), nibbles(x)[1]),
    "mirrored": lambda p, x: (Mirrored(opened(view(p, x * 1j)), True, True, True), mirrored(x * 1j, True)),
    "generated": lambda p, x: (
        opened(dcgemm.generated(lambda i, j: x[i, j], x.shape, float, key=x.sum())),
        x,
    ),
    "steering": lambda p, x: (
        opened(dcgemm.steering(view(p, x / 128), x[:5], dtype=complex)),
        np.exp(2j * np.pi * (x / 128 @ x[:5].T % 1)),
    ),
    "raw": lambda p, x: (opened(dcgemm.raw(written(p, x, b"header"), x.dtype, (-1, 12), offset=6)), x),
    "raw in frames": lambda p, x: (
        opened(dcgemm.raw(framed(p, x, 3, 64), x.dtype, x.shape, frame=(3, 64))),
        x,
    ),
    "raw files": lambda p, x: (
        opened(
            dcgemm.raw([written(p.with_suffix(f".{n}"), x[n : n + 5]) for n in (0, 5, 10)], x.dtype, x.shape)
        ),
        x,
    ),
    "offset": lambda p, x: (opened(dcgemm.samples(view(p, x.astype("u1")), "real", offset=128)), x - 128),
    "codes": lambda p, x: (opened(codes(p, x)), np.unpackbits(x.astype("u1"), 1) * 2.0 - 1),
    "concatenated": lambda p, x: (
        opened(dcgemm.concatenate([view(p, x), x.T[:, :5] * 1j], 1)),
        np.hstack([x, x.T[:, :5] * 1j]),
    ),
    "stacked": lambda p, x: (opened(dcgemm.stack([view(p, x), saved(p, -x)], 1)), np.stack([x, -x], 1)),
    "merged": lambda p, x: (opened(view(p, x.reshape(6, 12, 2)).merge((0, 1))), x.reshape(72, 2)),
    "merged across": lambda p, x: (
        opened(view(p, x.reshape(6, 12, 2)).merge((2, 0))),
        x.reshape(6, 12, 2).transpose(2, 0, 1).reshape(12, 12),
    ),
    "channelised": lambda p, x: (
        opened(view(p, x * 1j).channelise(1, 4, delays=np.zeros((12, 1)))),
        np.fft.fftshift(np.fft.fft(x.reshape(12, 3, 4) * 1j, norm="ortho"), 2),
    ),
    "touched": lambda p, x: (
        opened(view(p, x > 80).channelise(1, 4)),
        (x > 80).reshape(12, 3, 4).any(2, keepdims=True),
    ),
    "HDF5": lambda p, x: (opened(in_hdf5(p, x)), x),
    "HDF5 in chunks": lambda p, x: (
        opened(in_hdf5(p, x, chunks=(5, 7), compression="gzip", shuffle=True)),
        x,
    ),
    "HDF5 by h5py": lambda p, x: (opened(in_hdf5(p, x, chunks=(5, 7), compression="lzf")), x),
    "sliceable": lambda p, x: (opened(dcgemm.open(Sliceable(x), key=str(x.sum()))), x),
    "Dask in place": lambda p, x: (opened(da.from_zarr(stored(p, x, chunks=(5, 7)))[1::2].T), x[1::2].T),
    "DADA": lambda p, x: (
        opened(recordings.dada(p.with_suffix(".dada"), x.reshape(-1, 2, 3))),
        x.reshape(-1, 2, 3).mT,
    ),
    "GUPPI": lambda p, x: (opened(recordings.guppi(p, x.reshape(-1, 2, 3) + 0j, 8)), x.reshape(-1, 2, 3).mT),
    "SigMF": lambda p, x: (opened(recordings.sigmf(p, x.astype("<i2"), "ri16_le")), x),
    "VDIF": lambda p, x: (opened(dcgemm.recording(vdif(p, x), levels=range(256))), x.reshape(-1, 3, 2)),
    "VDIF present": lambda p, x: (opened(dcgemm.recording(vdif(p, x)).present()), np.ones((24, 3, 2), bool)),
    "row pointers": lambda p, x: pointers(x),
}


class Example(NamedTuple):
    source: Any
    values: Any
    twin: Any  # a source of other values


@pytest.fixture(scope="module", params=SOURCES)
def example(request, tmp_path_factory):
    make, folder = SOURCES[request.param], tmp_path_factory.mktemp("source")
    first, second = np.random.default_rng(0).integers(1, 100, (2, 12, 12)).astype(float)
    made = make(folder / "first", first)
    time.sleep(0.01)  # a file's time has a coarse grain
    return Example(*made, make(folder / "second", second)[0])


def regions(shape):
    ends = (st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True).map(sorted) for n in shape)
    return st.tuples(*ends).map(lambda ends: tuple(itertools.starmap(range, ends)))


def test_the_layout_describes_it(example):
    source, layout = example.source, example.source.layout
    assert (layout.shape, layout.itemsize) == (example.values.shape, source.dtype.itemsize)
    assert len(layout.unit) == len(layout.shape)
    assert min(layout.unit) >= 1
    source.check()


@settings(max_examples=20)
@given(st.data())
def test_pieces_cover_a_region_once_with_its_values(example, data):
    region = data.draw(regions(example.values.shape))
    covered = np.zeros([*map(len, region)], int)
    for part, values in example.source.read(region, IOContext()):
        assert values.dtype.newbyteorder("=") == example.source.dtype.newbyteorder("=")
        np.testing.assert_allclose(values * 1.0, example.values[index(part)] * 1.0, atol=1e-9, strict=False)
        covered[index(within(part, region))] += 1
    assert (covered == 1).all()


def test_what_a_view_reads_lies_inside_its_sources(example):
    for leaf, region in reached(example.source, whole(example.values.shape)):
        assert all(
            0 <= span.start < span.stop <= n for span, n in zip(region, leaf.layout.shape, strict=True)
        )


def test_a_read_keeps_to_its_scratch(example):
    def read():
        return sum(values.size for _, values in example.source.read(whole(example.values.shape), IOContext()))

    read()  # which may compile
    tracemalloc.start()
    try:
        assert read() == math.prod(example.values.shape)
        assert tracemalloc.get_traced_memory()[1] < example.source.layout.scratch + (64 << 10)  # for objects
    finally:
        tracemalloc.stop()


def test_a_copy_in_another_process_would_be_the_same(example):
    copy = pickle.loads(cloudpickle.dumps(example.source))
    region = whole(example.values.shape)
    np.testing.assert_array_equal(
        read_whole(copy, region, IOContext()), read_whole(example.source, region, IOContext())
    )
    assert example.source.layout.resident or copy.fingerprint() == example.source.fingerprint()


def test_the_fingerprint_follows_the_values(example):
    first = example.source.fingerprint()
    assert first == example.source.fingerprint()
    assert first is None or first != example.twin.fingerprint()
