"""No result mixes two calls, or two versions of an operand."""

import os
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest
import xarray
import zarr
from zarr.storage import ZipStore

import dcgemm
from tests.mishaps import METADATA, RECORD, assert_does_not_open, before_writes, cut_off, values_at
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B, C = (random((8, 8), seed=seed) for seed in (1, 2, 3))
CHANGED = A.copy()
CHANGED[7, 7] += 1


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def backdate(path):
    """File times are coarse, and a test changes its operand sooner than anybody would."""
    for file in (path, *path.rglob("*")):
        os.utime(file, (1e9, 1e9))


@pytest.fixture(
    params=["path", "v2", "shards", "handle", "memory store", "npy", "numpy", "strided", "memmap", "xarray"]
)
def changing(request, tmp_path):
    """An operand that holds A, and a way to turn it into CHANGED."""
    kind, path = request.param, tmp_path / "operand.npy"
    if kind in ("npy", "memmap"):
        np.save(path, A)
        backdate(path)
        values = np.load(path, mmap_mode="r")
        return SimpleNamespace(operand=path if kind == "npy" else values, change=lambda: edit_file(path))
    if kind in ("numpy", "strided", "xarray"):
        operand = target = np.repeat(A, 2, axis=0).copy("F")[::2] if kind == "strided" else A.copy()
        operand = xarray.DataArray(target) if kind == "xarray" else operand
    elif kind == "memory store":
        operand = target = stored({}, A, chunks=(4, 4))
    else:
        storage = {"v2": {"zarr_format": 2}, "shards": {"shards": (8, 8)}}.get(kind, {})
        target = stored(path := tmp_path / "operand", A, chunks=(4, 4), compressors=None, **storage)
        backdate(path)
        operand = target if kind == "handle" else path
    return SimpleNamespace(operand=operand, change=lambda: target.__setitem__((7, 7), CHANGED[7, 7]))


def edit_file(path):
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(CHANGED[7, 7].tobytes())


def test_an_operand_that_changes_between_runs_stops_the_resume_until_overwrite(changing, out):
    for _ in range(2):  # unchanged, it does resume
        with cut_off(METADATA):
            dcgemm.gemm(changing.operand, B, out)
    changing.change()
    before = snapshot(out)
    with raises(FileExistsError, "a has changed.*overwrite"):
        dcgemm.gemm(changing.operand, B, out)
    assert snapshot(out) == before
    assert_product(dcgemm.gemm(changing.operand, B, out, overwrite=True), CHANGED, B)


def test_a_finished_output_is_not_the_result_for_a_changed_operand(changing, out):
    dcgemm.gemm(B, changing.operand, out)
    assert dcgemm.gemm(B, changing.operand, out).report.tasks == 0
    changing.change()
    with raises(FileExistsError, "b has changed"):
        dcgemm.gemm(B, changing.operand, out)


def test_an_operand_that_changes_during_a_run_leaves_it_unfinished(changing, out):
    with before_writes(RECORD, lambda _: changing.change()), raises(RuntimeError, r"^c\b.* changed during"):
        dcgemm.gemm(B, B, out, c=changing.operand, beta=1)
    assert_does_not_open(out)
    result = dcgemm.gemm(B, B, out, c=changing.operand, beta=1, overwrite=True)
    assert_product(result, B, B, c=CHANGED, beta=1)


def test_changing_an_operand_back_does_not_make_the_mixture_resumable(out):
    a = A.copy()
    with before_writes(r"run\.json", lambda _: np.copyto(a, CHANGED)), raises(RuntimeError, "changed during"):
        dcgemm.gemm(a, B, out)
    assert_product(dcgemm.gemm(A, B, out), A, B)


def test_a_result_in_memory_is_not_returned_if_an_operand_changed(tmp_path, monkeypatch):
    a = stored(tmp_path / "a", A, chunks=(4, 4))
    backdate(tmp_path / "a")
    monkeypatch.setattr(
        "dcgemm.algorithms.product.epilogues.scale.scale", lambda *_: a.__setitem__(..., CHANGED)
    )
    with raises(RuntimeError, "changed during"):
        dcgemm.gemm(a, B)


def refill(path):
    (path / "zarr.json").write_text((path / "zarr.json").read_text().replace("0.0", "1.0"))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: (path / "c/0/0").unlink(),
        lambda path: zarr.open_array(path).__setitem__((7, 7), 1),
        lambda path: (path / "c/0/0").rename(path / "c/0/1"),
        refill,
    ],
    ids=["chunk deleted", "absent chunk written", "chunk moved", "fill value"],
)
def test_a_change_in_which_chunks_are_absent_or_what_they_mean_counts(tmp_path, out, change):
    zarr.create_array(a := tmp_path / "a", shape=(8, 8), chunks=(4, 4), dtype="complex64")[:4, :4] = 1
    dcgemm.gemm(a, B, out)
    change(a)
    with raises(FileExistsError, "a has changed"):
        dcgemm.gemm(a, B, out)


def test_a_replaced_zip_file_counts(tmp_path, out):
    def zipped(values):
        with ZipStore(tmp_path / "a.zip", mode="w") as store:
            stored(store, values, compressors=None)

    zipped(A)
    backdate(tmp_path / "a.zip")
    with ZipStore(tmp_path / "a.zip") as store:
        dcgemm.gemm(zarr.open_array(store, mode="r"), B, out)
    zipped(CHANGED)
    with ZipStore(tmp_path / "a.zip") as store, raises(FileExistsError, "a has changed"):
        dcgemm.gemm(zarr.open_array(store, mode="r"), B, out)


def test_spelling_attributes_and_operands_that_are_not_read_do_not_count(tmp_path, out, monkeypatch):
    a = stored(tmp_path / "a", A)
    dcgemm.gemm(a, B, out, op_b="C", alpha=2, c=C, beta=0)
    a.attrs["note"] = "calibrated"
    monkeypatch.chdir(tmp_path)
    again = dcgemm.gemm("./a/", B.copy(), "out", op_b="h", alpha=2 + 0j, c=2 * C, beta=0.0)
    assert again.report.tasks == 0


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"alpha": 1 + 1e-15}, "alpha was"),
        ({"beta": 2}, "beta was"),
        ({"op_a": "C"}, "op_a was"),
        ({"op_b": "T"}, "op_b was"),
        ({"dtype": "complex128"}, "dtype was"),
        ({"chunks": 2}, "chunks was"),
        ({"shards": 8}, "shards was"),
        ({"compressors": "zstd"}, "compressors was"),
        ({"dims": ["x", "y"]}, "dims was"),
        ({"attrs": {"units": "Jy"}}, "attrs has changed"),
        ({"missing": "error"}, "absent chunks were allowed"),
        ({"a": A.T}, "a has changed"),  # the same bytes
        ({"a": B, "b": A}, "a has changed"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_changed_parameter_is_named(out, finished, changes, cause):
    call = {"a": A, "b": B, "out": out, "c": C, "beta": 1, "chunks": 4}
    with cut_off(METADATA):
        dcgemm.gemm(**call)
    if finished:
        dcgemm.gemm(**call)
    before = snapshot(out)
    with raises(FileExistsError, cause):
        dcgemm.gemm(**call | changes)
    assert snapshot(out) == before


def test_overwrite_keeps_nothing_of_another_calls_work(out):
    with cut_off(METADATA):
        dcgemm.gemm(A, B, out, chunks=2)
    with cut_off(RECORD):
        dcgemm.gemm(A, B, out, chunks=4, alpha=2, overwrite=True)
    result = dcgemm.gemm(A, B, out, chunks=4, alpha=2)
    assert_product(result, A, B, alpha=2)
    assert result.report.flops_resumed == 0
    assert len(list(out.glob("c/*/*"))) == 4


def test_a_dask_operand_cannot_resume(out):
    a = dask.array.from_array(A, chunks=4)
    with cut_off(r"/out/zarr\.json"):
        dcgemm.gemm(a, B, out)
    with raises(FileExistsError, "a cannot be identified"):
        dcgemm.gemm(a, B, out)
    result = dcgemm.gemm(a, B, out, overwrite=True)
    assert_product(result, A, B)
    assert result.report.flops_resumed == 0
    with raises(FileExistsError, "a cannot be identified"):
        dcgemm.gemm(a, B, out)


@pytest.mark.parametrize(
    "change",
    [
        lambda out: zarr.open_array(out).__setitem__((0, 0), 0),
        lambda out: (out / "c/1/1").unlink(),
        lambda out: (out / "c/1/1").write_bytes(b""),
        lambda out: zarr.open_array(out).resize((12, 8)),
    ],
    ids=["edited", "chunk deleted", "chunk emptied", "resized"],
)
def test_a_finished_output_that_was_modified_is_not_the_result(out, change):
    with cut_off(METADATA):
        dcgemm.gemm(A, B, out, chunks=4)
    backdate(out)
    dcgemm.gemm(A, B, out, chunks=4)
    change(out)
    with raises(FileExistsError, "not the result of this call"):
        dcgemm.gemm(A, B, out, chunks=4)


def test_an_existing_array_that_was_modified_is_filled_again(out):
    array = stored(out, C, chunks=(4, 4))
    dcgemm.gemm(A, B, array)
    array[:4] = 0
    dcgemm.gemm(A, B, array)
    assert_product(values_at(out), A, B)


@pytest.mark.parametrize(
    "given",
    [str, zarr.open_array, lambda path: dask.array.from_zarr(str(path))],
    ids=["path", "handle", "dask"],
)
def test_an_array_that_is_being_filled_is_no_operand(out, given):
    array = stored(out, C, chunks=(4, 4))
    with cut_off():
        dcgemm.gemm(A, B, array)
    with raises(ValueError, "b: .*never finished"):
        dcgemm.gemm(A, given(out))


def test_a_handle_from_before_the_filling_began_is_no_operand_either(out):
    earlier = stored(out, C, chunks=(4, 4))
    with cut_off():
        dcgemm.gemm(A, B, zarr.open_array(out))
    with raises(ValueError, "never finished"):
        dcgemm.gemm(earlier, B)
