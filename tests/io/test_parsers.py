"""Whatever bytes a chunk, a journal or a Matrix Market file holds, they give right values or our error."""

import json
import shutil

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import dcgemm
from dcgemm.cli.main import main
from dcgemm.core.options import Options
from dcgemm.core.region import whole
from dcgemm.io.checkpoint.journal import Journal
from dcgemm.io.checkpoint.marker import MARKER, read_marker
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr
from dcgemm.io.formats.sparse_files import open_matrix
from dcgemm.io.source import read_whole
from dcgemm.io.storage.location import Location
from tests.mishaps import RECORD, Patches, cut_off, records
from tests.oracle import random, stored

FEW_BYTES = st.binary(max_size=8)


@st.composite
def damaged(draw, data, pieces=FEW_BYTES):
    """The same bytes with a few stretches replaced, cut out or put in; or any bytes at all."""
    if not draw(st.integers(0, 9)):
        return draw(st.binary())
    for _ in range(draw(st.integers(1, 3))):
        at, piece = draw(st.integers(0, len(data))), draw(pieces)
        data = data[:at] + piece + data[at + draw(st.sampled_from([len(piece), len(piece), 0, 1, 1 << 30])) :]
    return data


VALUES = random((8, 6), "float32").round(1)
CHECKED = {
    "plain": {"compressors": Crc32cCodec()},
    "zstd": {"compressors": ZstdCodec(checksum=True)},
    "blosc": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "gzip": {"compressors": GzipCodec()},
    "zlib": {"compressors": {"id": "zlib"}, "zarr_format": 2},
    "shard": {"compressors": Crc32cCodec(), "chunks": (4, 3), "shards": (8, 6)},
}
UNCHECKED = {
    "bare": {"compressors": None},
    "bare zstd": {"compressors": ZstdCodec()},
    "bare lz4": {"compressors": {"id": "lz4"}, "zarr_format": 2},
    "bare blosc": {"compressors": BloscCodec()},
    "bare shard": {"chunks": (4, 3), "shards": (8, 6)},
}


@pytest.fixture(scope="module", params=CHECKED | UNCHECKED)
def chunk(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chunk")
    view = dcgemm.open(stored(folder, VALUES, **{"chunks": (8, 6)} | (CHECKED | UNCHECKED)[request.param]))
    [file] = [*folder.glob("c/0/0"), *folder.glob("0.0")]
    return view, file, file.read_bytes(), request.param in CHECKED


@given(st.data())
def test_a_damaged_chunk_or_shard(chunk, data):
    view, file, sound, has_checksum = chunk
    file.write_bytes(data.draw(damaged(sound)))
    try:
        values = np.asarray(view)
    except dcgemm.DcgemmError as error:
        assert "is damaged" in str(error)  # noqa: PT017
    else:
        assert values.shape == VALUES.shape
        assert not has_checksum or (values == VALUES).all()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


def altered(text):
    """A JSON object with its bytes damaged, or with one of its values replaced."""
    document = json.loads(text)
    replaced = st.tuples(st.sampled_from(sorted(document)), JSON).map(lambda item: document | dict([item]))
    return damaged(text) | replaced.map(lambda changed: json.dumps(changed).encode())


@pytest.fixture(scope="module")
def unfinished(tmp_path_factory):
    job = Patches(folder := tmp_path_factory.mktemp("unfinished"))
    with cut_off(RECORD, after=1):
        job.gemm(folder / "kept", threads=1)
    return job, folder / "kept", folder / "out"


def restored(unfinished):
    job, kept, out = unfinished
    shutil.rmtree(out, ignore_errors=True)
    return job, shutil.copytree(kept, out)


@given(st.data())
def test_a_damaged_record_claims_no_more_than_it_did(unfinished, data):
    _, out = restored(unfinished)
    journal = Journal(location := Location.parse(str(out), None), read_marker(location).run)
    before, file = journal.claims((128, 128)), records(out)[0]
    file.write_bytes(data.draw(altered(file.read_bytes())))
    assert journal.claims((128, 128)).keys() <= before.keys()


@settings(max_examples=settings().max_examples // 4)
@given(st.data(), st.booleans())
def test_a_run_resumes_rightly_or_not_at_all_from_a_damaged_journal(unfinished, data, in_marker):
    job, out = restored(unfinished)
    file = out / MARKER if in_marker else records(out)[0]
    file.write_bytes(data.draw(altered(file.read_bytes())))
    try:
        job.check(job.gemm(out, threads=1))
    except dcgemm.DcgemmError:
        assert in_marker


@pytest.mark.parametrize("array", [{}, {"zarr_format": 3}, {"zarr_format": 2, "shape": "wide"}])
def test_a_marker_whose_array_is_damaged_is_refused_until_it_is_overwritten(unfinished, array):
    job, out = restored(unfinished)
    (out / MARKER).write_text(json.dumps(json.loads((out / MARKER).read_text()) | {"array": array}))
    with pytest.raises(dcgemm.DcgemmError, match=r"its marker: the metadata .* cannot be read"):
        job.gemm(out, threads=1)
    assert main(["info", str(out)]) != 0
    job.check(job.gemm(out, threads=1, overwrite=True))


def dense(source):
    if not isinstance(source, Csr):
        return read_whole(source, whole(source.layout.shape), IOContext())
    members = (read_whole(x, whole(x.layout.shape), IOContext()) for x in source.members)
    return scipy.sparse.csr_array(tuple(members), source.shape).toarray()


@st.composite
def matrix_files(draw):
    """A matrix, and the lines of a Matrix Market file of it."""
    symmetry = draw(st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]))
    x = np.round(random((n := draw(st.integers(2, 4)), n), complex, draw(st.integers(0, 9))), 2)
    x = {"general": x[1:], "symmetric": x + x.T, "skew-symmetric": x - x.T, "hermitian": x + x.conj().T}[
        symmetry
    ]
    below = symmetry == "skew-symmetric"
    listed = [(i, j) for j in range(n) for i in range(len(x)) if symmetry == "general" or i >= j + below]
    sparse = draw(st.booleans())
    banner = f"%%MatrixMarket matrix {'coordinate' if sparse else 'array'} complex {symmetry}"
    lines = [draw(st.sampled_from([str, str.lower]))(banner), f"{len(x)} {n}" + f" {len(listed)}" * sparse]
    return x, lines + [f"{i + 1} {j + 1} " * sparse + f"{x[i, j].real} {x[i, j].imag}" for i, j in listed]


@given(matrix_files())
def test_a_matrix_file_gives_its_matrix_and_not_with_a_line_more_or_less(tmp_path, example):
    (matrix, lines), file = example, tmp_path / "a.mtx"
    file.write_text("\n".join(lines))
    np.testing.assert_array_equal(dense(open_matrix(str(file), Options())), matrix)
    for wrong, cause in (lines[:-1], "too short"), ([*lines, lines[-1]], "too long"):
        file.write_text("\n".join(wrong))
        with pytest.raises(dcgemm.DcgemmError, match=cause):
            open_matrix(str(file), Options())


@given(matrix_files(), st.data())
def test_a_damaged_matrix_file(tmp_path, example, data):
    pieces = st.binary(max_size=3) | st.sampled_from([b" ", b"\n", b"0", b"-", b"e", b"%", b"9" * 12])
    (file := tmp_path / "a.mtx").write_bytes(data.draw(damaged("\n".join(example[1]).encode(), pieces)))
    try:
        source = open_matrix(str(file), Options(memory=64 << 20))
    except dcgemm.DcgemmError:
        return
    assert len(source.layout.shape) == 2
    if 0 < min(source.layout.shape) <= max(source.layout.shape) < 100:
        assert dense(source).shape == source.layout.shape
