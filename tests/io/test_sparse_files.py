"""`dcgemm convert` on Matrix Market and .npz files, and the checks on the three measured matrices."""

import gzip
import tracemalloc

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import dcgemm
from dcgemm.cli.main import main
from dcgemm.core.options import Options
from dcgemm.io.context import IOContext
from dcgemm.io.formats.sparse_files import open_matrix
from dcgemm.io.source import read_whole
from tests.clusters import wait_until
from tests.csr import assert_transpose, loaded, matrix
from tests.mishaps import assert_does_not_open, before_writes, values_at
from tests.oracle import assert_product, random

REAL = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = REAL + "% a comment\n2 3 2\n1 3 1500\n2 1 -0.25\n"


def convert(file, out, *flags):
    return main(["convert", str(file), str(out), *flags])


@pytest.mark.parametrize(
    ("name", "entries", "squares", "trace"),
    [
        ("young1c", 4089, 42049170.810998, 41158820.385368 + 325995.838106j),
        ("mhd1280b", 22778, 12146.371447254, 12146.371447254),
        ("qc324", 26730, 31.684759552, 30.828846527 - 1.860683452j),
    ],
)
def test_the_measured_matrices(name, entries, squares, trace, shared_data, tmp_path):
    file, path = shared_data / f"sparse/{name}.mtx", tmp_path / "a"
    assert convert(file, path) == 0
    a, expected = loaded(path), scipy.io.mmread(file).toarray()
    assert a.nnz == entries
    np.testing.assert_array_equal(a.toarray(), expected)
    plain, adjoint = dcgemm.transpose(path), dcgemm.transpose(path, tmp_path / "h", conjugate=True)
    assert_transpose(plain, a)
    assert ((plain.array != a).nnz == 0, (loaded(adjoint) != a).nnz == 0) == (
        name == "qc324",
        name == "mhd1280b",
    )
    assert np.trace(dcgemm.gemm(path, expected, op_b="C").array) == pytest.approx(squares, rel=1e-9)
    assert np.trace(dcgemm.gemm(expected, path).array) == pytest.approx(trace, rel=1e-9)
    x = random((len(expected), 2), "complex128")
    assert_product(dcgemm.gemm(path, x, op_a="C"), expected, x, op_a="C")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.lower().encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").replace("comment", "Küste").encode("latin-1"),
        CLEAN.replace("1500", "+0.15D+04").replace("1 3 ", "\n  1\t3   ").encode(),
        (CLEAN.rstrip() + " ").encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_a_file_as_it_is_really_saved(content, tmp_path, out):
    (file := tmp_path / ("a.mtx.gz" if content[0] == 0x1F else "a.txt")).write_bytes(content)
    assert convert(file, out) == 0
    assert loaded(out).toarray().tolist() == [[0, 0, 1500], [-0.25, 0, 0]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("-0.25", "-0,25"), "line 5 is '2 1 -0,25'"),
        (CLEAN.replace("1500", "1500 7"), "should be 3 plain numbers"),
        (CLEAN.replace("real", "integer"), "line 5"),
        (CLEAN.rstrip() + "e", "line 5"),
        (CLEAN + "\0\0", "line 6"),
        (CLEAN.replace("1 3", "1 4"), "out of bounds"),
        (CLEAN.replace("2 3 2", "2 3 3"), "too short"),
        (CLEAN.replace("2 3 2", "2 3 99999999999999"), "too short"),
        (REAL.replace("general", "symmetric") + "2 2 2\n1 2 5\n2 1 5\n", "both triangles"),
        ("%%MatrixMarket matrix array real symmetric\n3 3\n1\n2\n3\n4\n5\n", "too short for its 6 entries"),
        (REAL, "cannot be read"),
        ("", "cannot be read"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(text, cause, tmp_path, out, capsys):
    (tmp_path / "a.mtx").write_text(text)
    assert convert(tmp_path / "a.mtx", out) == 2
    assert cause in capsys.readouterr().err
    assert not out.exists()


def test_patterns_and_dense_files(tmp_path):
    (tmp_path / "p.mtx").write_text("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n")
    scipy.io.mmwrite(tmp_path / "d.mtx", dense := random((3, 2), "complex128"))
    assert convert(tmp_path / "p.mtx", tmp_path / "p") == convert(tmp_path / "d.mtx", tmp_path / "d") == 0
    assert loaded(tmp_path / "p").toarray().tolist() == [[0, 1], [1, 0]]
    np.testing.assert_array_equal(values_at(tmp_path / "d"), dense)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_npz_is_resumed_and_not_copied_twice(layout, tmp_path, out):
    def full(_):
        wait_until((out / f"data/c/{(a.asformat(layout).tocsr().nnz - 1) // 64}").exists)
        raise PermissionError("cut off")

    a, written = matrix((30, 20), 200, "int16"), []
    scipy.sparse.save_npz(file := tmp_path / "a.npz", a.asformat(layout))
    with before_writes("/indices/c/", full):
        assert convert(file, out, "--chunks", "64") == 1
    assert_does_not_open(out)
    with before_writes("/data/c/", written.append):
        assert convert(file, out, "--chunks", "64") == convert(file, out, "--chunks", "64") == 0
    assert not written
    assert (loaded(out) != a).nnz == 0


@pytest.mark.parametrize("name", ["a.mtx", "coo.npz", "csc.npz"])
def test_empty_rows_take_no_memory(name, tmp_path):
    a = scipy.sparse.coo_array(([1.5, 2.5], ([7, 5 * 10**8 - 1], [1, 0])), shape=(5 * 10**8, 2))
    save = (
        scipy.io.mmwrite
        if name == "a.mtx"
        else lambda file, a: scipy.sparse.save_npz(file, a.asformat(name[:3]))
    )
    save(tmp_path / name, a)
    tracemalloc.start()
    try:
        pointers = open_matrix(str(tmp_path / name), Options(memory=64 << 20)).members.indptr
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    read = [
        read_whole(pointers, (span,), IOContext()).tolist()
        for span in (range(6, 10), range(5 * 10**8 - 1, 5 * 10**8 + 1))
    ]
    assert read == [[0, 0, 1, 1], [1, 2]]


def test_a_bad_npz_is_refused(tmp_path, out, capsys):
    members = {"data": [1.0], "indices": [7], "indptr": [0, 1], "shape": (1, 1)}
    for cause, arrays, flags in [
        ("out of range", members | {"format": b"csr"}, []),
        ("save_npz", members | {"format": b"csc"}, []),
        ("save_npz", {"x": np.ones(3)}, []),
        ("read whole", {"x": np.ones(1 << 18)}, ["--memory", "8MiB"]),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        assert convert(tmp_path / "a.npz", out, *flags) == 2
        assert cause in capsys.readouterr().err
    assert not out.exists()
