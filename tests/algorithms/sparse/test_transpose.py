"""CSR transposition, and the CSR groups that it reads and writes."""

import json

import fastcrc
import numpy as np
import pytest
import scipy.sparse
import zarr

import dcgemm
from dcgemm.cli.main import main
from tests.csr import assert_transpose, loaded, matrix, members_of, stored_csr
from tests.gpus import gpu
from tests.mishaps import assert_does_not_open, before_writes, cut_off, info, kill_points
from tests.oracle import raises, snapshot

TIGHT = {"memory": "9MiB", "threads": 2}  # in which LARGE is staged
LARGE = (3000, 2000), 200_000, "complex128"


def staged(a, out=None, **options):
    result = dcgemm.transpose(a, out, **TIGHT | options)
    assert "merge" in result.plan.to_dict()["method"]
    return result


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    a = matrix(*LARGE, skew=8)  # one column has more entries than a run
    return a, stored_csr(tmp_path_factory.mktemp("operands") / "a", a, chunk=15_000)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex64", "complex128"])
def test_every_entry_is_kept_in_its_type(dtype, out):
    a = matrix((70, 50), 2000, dtype)
    result = dcgemm.transpose(a, conjugate=True)
    assert isinstance(result.array, scipy.sparse.csr_array)
    assert result.array.has_sorted_indices
    assert_transpose(result, a, conjugate=a.dtype.kind == "c")
    assert_transpose(dcgemm.transpose(scipy.sparse.csr_matrix(a), out, chunks=700), a)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (4, 5)])
def test_no_entries(shape, out):
    a = scipy.sparse.csr_array(shape, dtype="complex64")
    assert_transpose(dcgemm.transpose(a), a)
    assert_transpose(dcgemm.transpose(a, out), a)
    assert_transpose(dcgemm.transpose(out), a.T.tocsr())


def test_several_tasks_count_and_scatter(large):
    result = dcgemm.transpose(large[1], threads=2)
    assert result.plan.to_dict()["tasks"] == 4
    assert_transpose(result, large[0])


@pytest.mark.parametrize(
    ("shape", "entries", "skew"),
    [((1, 90_000), 200_000, 1), ((90_000, 1), 200_000, 1), ((400_000, 700_000), 900, 30)],
)
def test_out_of_core(shape, entries, skew, out):
    a = matrix(shape, entries, "complex128", skew)
    assert_transpose(staged(a, out, conjugate=True), a, conjugate=True)
    assert not (out / ".dcgemm").exists()


def test_out_of_core_with_a_result_in_memory(tmp_path):
    a = matrix((50, 2_000_000), 5000)  # its counts do not fit beside the result
    assert_transpose(staged(a, memory="18MiB", scratch=tmp_path), a)
    assert not list(tmp_path.iterdir())
    with raises(ValueError, "without `out` the result counts too"):
        dcgemm.transpose(a, memory="12MiB")


def test_the_least_budget_that_is_named_works(large, out):
    with raises(ValueError, "too small") as caught:
        dcgemm.transpose(large[1], out, memory="6MiB", threads=2)
    assert not out.exists()
    assert_transpose(staged(large[1], out, memory=str(caught.value).split('"')[1]), large[0])


def test_32_bit_indices_far_from_the_origin():
    rows, columns = np.array([[99999, 0], [99998, 99999]], "int32")
    result = dcgemm.transpose(scipy.sparse.csr_array(([1j, 2], (rows, columns)), (100000, 100000))).array
    assert (result.nnz, result[99998, 99999], result[99999, 0]) == (2, 1j, 2)
    assert result.indices.dtype == np.int32


def test_indices_widen_when_they_must(tmp_path):
    height, a = 2**31 + 2, scipy.sparse.csr_array(np.array([[0, 3], [4, 0]], "int8"))
    path = stored_csr(tmp_path / "a", a, attributes={"shape": [height, 2]})
    indptr = zarr.create_array(
        path / "indptr", shape=height + 1, chunks=1 << 22, dtype="int8", overwrite=True
    )
    indptr[-2:] = 1, 2
    result = dcgemm.transpose(path).array
    assert (result.indices.tolist(), result.data.tolist()) == ([height - 1, height - 2], [4, 3])


@pytest.mark.filterwarnings("ignore:zarr v3 autosharding")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_anndata_both_ways(zarr_format, tmp_path):
    anndata, a = pytest.importorskip("anndata"), matrix((300, 200), 5000, "float32")
    anndata.io.write_elem(zarr.create_group(tmp_path / "cells.zarr", zarr_format=zarr_format), "X", a)
    made = dcgemm.transpose(tmp_path / "cells.zarr/X", tmp_path / "t.zarr/X", shards=2000, compressors="zstd")
    assert_transpose(anndata.io.read_elem(zarr.open_group(tmp_path / "t.zarr")["X"]), a)
    assert (anndata.io.sparse_dataset(made.array)[20:90] != a.T.tocsr()[20:90]).nnz == 0
    assert_transpose(dcgemm.transpose(made), loaded(made))


def test_narrow_unsigned_and_big_endian_members(tmp_path):
    a = matrix((70, 200), 900)
    members = {
        "indices": a.indices.astype("u1"),
        "indptr": a.indptr.astype(">u8"),
        "data": a.data.astype(">c8"),
    }
    assert_transpose(dcgemm.transpose(stored_csr(tmp_path / "a", a, 64, zarr_format=2, **members)), a)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"indices": [0, 3, 1]}, r"indices\[1\] is 3, out of range for 3 columns"),
        ({"indices": [0, 1, -1]}, r"indices\[2\] is -1"),
        ({"indices": [0.0, 1.0, 2.0]}, "not integers"),
        ({"indices": [0, 1]}, r"data has shape \(3,\), and indices \(2,\)"),
        ({"indptr": [0, 2, 1, 3]}, r"indptr falls to 1 at indptr\[2\]"),
        ({"indptr": [0, 2**40, 2, 3]}, "indptr falls"),
        ({"indptr": [1, 1, 2, 3]}, "starts at 1"),
        ({"indptr": [0, 1, 2, 9]}, "ends at 9, but there are 3"),
        ({"indptr": [0, 1, 3]}, "3 rows, but indptr has shape"),
        ({"attributes": {"shape": [3]}}, "two axes"),
        ({"attributes": {"shape": "3x3"}}, "shape attribute"),
        ({"attributes": {"encoding-type": "csc_matrix"}}, "only 'csr_matrix' is read"),
        ({"attributes": {"encoding-version": "9"}}, "only '0.1.0' is read"),
    ],
)
def test_malformed_csr_is_refused_before_anything_is_written(change, cause, tmp_path, out):
    path = stored_csr(tmp_path / "a", scipy.sparse.eye_array(3, format="csr"), 2, **change)
    for call in (dcgemm.transpose, lambda a, out: dcgemm.gemm(a, np.ones(3), out, op_a="T")):
        with raises((ValueError, TypeError), cause):
            call(path, out)
        assert not out.exists()


def test_what_does_not_apply_is_refused(tmp_path):
    a = matrix((3, 3), 4)
    for operand, options, cause in [
        (a.tocsc(), {}, r"a\.tocsr\(\)"),
        (a.tocoo(), {}, "coo"),
        (a, {"axes": (0, 1)}, "as it is"),
        (a, {"dims": "i,j"}, "no names"),
        (a, {"verify": True}, "verify"),
        (a, {"out": zarr.zeros((3, 3), dtype=a.dtype)}, "out must be a path"),
        (path := stored_csr(tmp_path / "a", a), {"out": path / "data", "overwrite": True}, "would destroy"),
    ]:
        with raises((ValueError, TypeError), cause):
            dcgemm.transpose(operand, **options)
    for operand in (a, path, zarr.open_group(path)):
        with raises(TypeError, "sparse.*gemm"):
            dcgemm.herk(operand)


def test_a_dry_run_writes_nothing(large, out):
    plan = dcgemm.transpose(large[1], out, dry_run=True, **TIGHT).plan
    assert "sorted runs" in repr(plan)
    assert json.loads(json.dumps(plan.to_dict()))["peak_memory"] <= 9 << 20
    assert not out.exists()


def test_the_same_call_twice_and_another(out):
    a, b = matrix((70, 50), 2000), matrix((9, 9), 20)
    dcgemm.transpose(a, out, chunks=500, attrs={"unit": "Jy"})
    (out / "notes.txt").write_text("mine")
    before, again = snapshot(out), dcgemm.transpose(a, out, chunks=500, attrs={"unit": "Jy"})
    assert (again.report.tasks, again.array.attrs["unit"], snapshot(out)) == (0, "Jy", before)
    with raises(FileExistsError, "not the result of this call"):
        dcgemm.transpose(b, out)
    again.array["indices"][3] = 0
    with raises(FileExistsError, "changed since"):
        dcgemm.transpose(a, out, chunks=500, attrs={"unit": "Jy"})
    assert_transpose(dcgemm.transpose(b, out, overwrite=True), b)
    assert (out / "notes.txt").exists()
    assert not (out / "data/c/1").exists()


def test_another_group_is_never_replaced(out):
    zarr.create_group(out).create_array("data", data=np.ones(3))
    with raises(FileExistsError, "group"):
        dcgemm.transpose(matrix((3, 3), 4), out, overwrite=True)


@pytest.mark.parametrize("memory", ["9MiB", "10MiB"])
def test_resume_keeps_sorted_runs_and_chunks_but_not_damaged_ones(large, out, memory, capsys):
    with cut_off(r"/indices/c/", after=20):
        staged(large[1], out)
    assert_does_not_open(out)
    assert 0 < info(out, capsys)["progress"] < 1
    with raises(ValueError, "never finished"):
        dcgemm.transpose(out)
    for damaged in (min(out.glob(".dcgemm/*/sorted-1/*")), out / "data/c/0"):
        damaged.write_bytes(bytes(damaged.stat().st_size))
    sorted_anew = []
    with before_writes("/sorted-1/", sorted_anew.append):
        result = staged(large[1], out, memory=memory)
    assert_transpose(result, large[0])
    assert result.report.blocks_resumed
    assert (len(sorted_anew) == 1) == (memory == TIGHT["memory"])


def test_a_sorted_run_of_format_1_is_believed(large, out):
    """One that is made by hand, as docs/formats.md describes it, with other values than the operand's."""
    with cut_off(r"/data/c/"):
        staged(large[1], out)
    for file in out.glob(".dcgemm/*/sorted-1/*"):
        page = int(file.name.partition("_")[2])
        fields = [("columns", "<i4", page), ("rows", "<i4", page), ("values", "<c16", page), ("crc", "<u4")]
        pages = np.fromfile(file, fields)
        pages["values"] = pages["values"].conj()
        pages["crc"] = [fastcrc.crc32.iscsi(each.tobytes()[:-4]) for each in pages]
        pages.tofile(file)
    assert_transpose(staged(large[1], out), large[0], conjugate=True)


def test_an_operand_that_changes_is_noticed(out):
    a = matrix(*LARGE)
    with before_writes("/sorted-1/", lambda _: a.data.__setitem__(-1, 5)), raises(RuntimeError, "changed"):
        staged(a, out)
    assert not list(out.glob(".dcgemm/*/sorted-1"))


def test_a_kill_at_any_point_leaves_the_old_result_the_new_one_or_none(tmp_path):
    old, a, out = matrix((2, 2), 3), matrix((3, 4), 6), tmp_path / "folder/out"
    dcgemm.transpose(old, out)
    for number, _ in enumerate(kill_points(out.parent, lambda: dcgemm.transpose(a, out, overwrite=True))):
        if (out / "zarr.json").exists():
            assert_transpose(out, old if members_of(out)[0] == (2, 2) else a)
        if number % 4 == 0:
            assert_transpose(dcgemm.transpose(a, out, overwrite=True), a)


def test_the_command_line(large, out, capsys):
    assert main(["transpose", str(large[1]), str(out), "--conjugate"]) == 0
    assert "(2000, 3000) complex128" in capsys.readouterr().out
    assert_transpose(out, large[0], conjugate=True)
    facts = info(out, capsys)
    assert (facts["shape"], facts["entries"], facts["finished"]) == ([2000, 3000], 200_000, True)
    assert (facts["made"]["format"], facts["made"]["operation"]) == (1, "transpose")


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex64", "complex128"])
@pytest.mark.parametrize(("shape", "entries"), [((1, 1), 1), ((5, 300), 4096), ((9000, 70_000), 123_457)])
@pytest.mark.parametrize("index", ["int32", "int64"])
def test_on_a_gpu(dtype, shape, entries, index):
    gpu()
    a = matrix(shape, entries, dtype, skew=4)
    a.indices, a.indptr = a.indices.astype(index), a.indptr.astype(index)
    result = dcgemm.transpose(a, device="cuda", conjugate=True)
    assert result.report.device == "cuda"
    assert_transpose(result, a, conjugate=a.dtype.kind == "c")


@pytest.mark.parametrize("budget", [{}, {"memory": "1GiB", "device_memory": "4MiB", "chunks": 5000}])
def test_out_of_core_on_a_gpu(large, out, budget):
    gpu()
    assert_transpose(staged(large[1], out, device="cuda", **budget), large[0])
