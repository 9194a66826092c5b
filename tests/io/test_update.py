"""C += A·B in place, applied exactly once."""

import dask.array
import numpy as np
import pytest
import zarr

import dcgemm
from tests.mishaps import (
    METADATA,
    RECORD,
    Hold,
    Patches,
    assert_partly_resumed,
    assert_same_bits,
    cut_off,
    held_process,
    info,
    kill_points,
    values_at,
)
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)
COPY = r"/out/c/"


@pytest.fixture
def out(tmp_path):
    stored(tmp_path / "out", C, chunks=(4, 8), attributes={"units": "Jy"})
    return tmp_path / "out"


def update(out, a=A, **options):
    return dcgemm.gemm(a, B, out, c=out, beta=1, **options)


def assert_added(out, times):
    assert_product(values_at(out), A, B, alpha=times, c=C, beta=1)


def is_marked(out):
    return zarr.open_array(out, mode="r").attrs.get("dcgemm", {}).get("unfinished", False)


@pytest.mark.parametrize("as_c", [str, zarr.open_array])
@pytest.mark.parametrize("as_out", [str, zarr.open_array])
def test_c_may_be_out_by_path_or_by_handle(out, as_c, as_out):
    keywords = {"alpha": 0.7 - 0.9j, "beta": 1.3 - 1.1j}
    assert_product(dcgemm.gemm(A, B, as_out(out), c=as_c(out), **keywords), A, B, c=C, **keywords)
    assert zarr.open_array(out).attrs["units"] == "Jy"
    assert sorted(path.name for path in out.iterdir()) == ["c", "zarr.json"]


@pytest.mark.parametrize(
    "storage",
    [
        {"chunks": (3, 5), "zarr_format": 2, "dtype": ">c8", "order": "F"},
        {"chunks": (2, 2), "shards": (4, 6)},
        {"chunks": (3, 3), "name": "in/a/group", "compressors": None},
    ],
    ids=["v2", "sharded", "in a group"],
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_any_zarr_array_can_be_updated_again_and_again(tmp_path, storage, on_disk):
    array = stored(tmp_path if on_disk else {}, C, **storage)
    update(array)
    update(array)
    assert_product(array[...].astype("complex64"), A, B, alpha=2, c=C, beta=1)


def test_an_accumulator_may_start_with_no_chunks(tmp_path):
    array = zarr.create_array(tmp_path, shape=(8, 8), chunks=(4, 4), dtype="complex64", fill_value=1j)
    assert_product(update(array), A, B, c=np.full((8, 8), 1j), beta=1)


def test_a_zero_scalar_only_scales_or_only_fills(out):
    assert_same_bits(dcgemm.gemm(A, B, out, c=out, alpha=0, beta=2), 2 * C)
    assert_product(dcgemm.gemm(A, B, out, c=out, beta=0), A, B)


def test_an_update_may_not_also_read_its_array_as_a_factor(out):
    before = snapshot(out)
    with raises(ValueError, "inside a"):
        dcgemm.gemm(out, C, out, c=out, beta=1)
    with raises(ValueError, "in place only"):
        dcgemm.gemm(A, B, out, c=dask.array.from_zarr(str(out)), beta=1)
    with raises(ValueError, "chunks"):
        update(out, chunks=2)
    assert snapshot(out) == before


@pytest.mark.parametrize("options", [{}, {"run_id": "night 1", "overwrite": True}], ids=str)
def test_wherever_an_update_is_killed_the_same_call_applies_it_once(out, options):
    stages = []
    for _ in kill_points(out, lambda: update(out, **options)):
        untouched = (values_at(out) == C).all(axis=1)
        stages.append(("old" if untouched.all() else "mixed" if untouched.any() else "new", is_marked(out)))
        returned = not untouched.any() and not (out / ".dcgemm/run.json").exists()
        result = update(out, **options)
        assert_added(out, 2 if returned and "run_id" not in options else 1)
        assert not is_marked(out)
        if not untouched.all() and not returned:
            assert result.report.bytes_read == 0  # a replay only copies
    assert set(stages) == {("old", False), ("old", True), ("mixed", True), ("new", True), ("new", False)}


@pytest.mark.parametrize("stage", [RECORD, COPY], ids=["computing", "copying"])
def test_a_process_that_is_killed_gives_the_bits_of_an_undisturbed_update(tmp_path, stage):
    job, c, out, calm = Patches(tmp_path), random((512, 512)), tmp_path / "out", tmp_path / "calm"
    for path in (out, calm):
        stored(path, c, chunks=(128, 128), compressors=None)
    job.check(job.gemm(calm, c=calm, beta=1), c=c, beta=1)
    with held_process(Hold(tmp_path / "hold", stage, after=3), job.command(out, "--c", out, "--beta", "1")):
        pass
    assert np.array_equal(values_at(out), c) == (stage == RECORD)
    assert_same_bits(result := job.gemm(out, c=out, beta=1), values_at(calm))
    assert result.report.flops_resumed > 0


def test_partial_sums_of_an_update_take_c_once(tmp_path, monkeypatch):
    monkeypatch.setattr("dcgemm.algorithms.product.plan.cost.MOST_STEPS", 2)
    values, c = random((4, 24 * 4096)), 1e5 * random((4, 4), seed=1)
    a, out = stored(tmp_path / "a", values, chunks=(4, 4096), compressors=None), stored(tmp_path / "out", c)
    with cut_off(after=2):
        dcgemm.gemm(a, a, out, c=out, beta=1, op_b="C", memory="8MiB", threads=2)
    result = dcgemm.gemm(a, a, out, c=out, beta=1, op_b="C")
    assert_partly_resumed(result)
    assert_product(result, values, values, c=c, beta=1, op_b="C")


def test_a_staged_chunk_that_is_damaged_before_the_copying_is_redone(out):
    with cut_off(r"run\.json", after=1):
        update(out)
    next(out.glob(".dcgemm/*/staged/c/1/0")).write_bytes(b"torn")
    assert_partly_resumed(update(out))
    assert_added(out, 1)


def test_a_staged_chunk_that_is_damaged_during_the_copying_is_reported_and_not_copied(out):
    with cut_off(COPY, after=1):
        update(out)
    next(out.glob(".dcgemm/*/staged/c/1/0")).write_bytes(b"torn")
    with raises(OSError, "c/1/0 .*only partly updated"):
        update(out)
    assert is_marked(out)
    assert_same_bits(values_at(out)[4:], C[4:])


# Naming an update


def test_a_script_of_named_updates_can_be_replayed_from_its_start(out):
    for stage, last in [(RECORD, 1), (COPY, 2), (METADATA, 3)]:
        for step in range(last):
            update(out, alpha=2**step, run_id=step)
        with cut_off(stage, after=0 if stage == RECORD else 1):
            update(out, alpha=2**last, run_id=last)
    for _ in range(2):
        for step in range(5):
            update(out, alpha=2**step, run_id=step)
        assert_added(out, 31)


def test_a_name_is_remembered_across_updates_without_one(out):
    for run_id in ("first", None, "second", "first", None, "second"):
        update(out, run_id=run_id)
    assert_added(out, 4)


def test_a_name_cannot_be_used_for_another_update(out):
    update(out, run_id="night 1")
    for changes in ({"alpha": 2}, {"a": 2 * A}):
        with raises(FileExistsError, "another run_id"):
            update(out, run_id="night 1", **changes)
    assert_added(out, 1)


def test_filling_the_array_anew_forgets_its_names(out):
    update(out, run_id="night 1")
    dcgemm.gemm(C, np.eye(8, dtype="float32"), zarr.open_array(out))
    update(out, run_id="night 1")
    assert_added(out, 1)


# Other calls


def test_another_update_must_overwrite_an_unfinished_one_and_then_starts_from_the_old_values(out):
    with cut_off(r"run\.json", after=1):
        update(out)
    with raises(FileExistsError, "alpha was"):
        update(out, alpha=4)
    update(out, alpha=4, overwrite=True)
    assert_added(out, 4)


def test_an_update_does_not_resume_if_its_array_was_edited(out):
    with cut_off(r"run\.json", after=1):
        update(out)
    zarr.open_array(out)[:4] = 0
    with raises(FileExistsError, "c has changed"):
        update(out)


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_update_completes_a_half_copied_one_and_says_that_it_was_not_applied_itself(out, overwrite):
    with cut_off(COPY, after=1):
        update(out)
    with raises(FileExistsError, "Nothing else was applied"):
        update(out, alpha=4, overwrite=overwrite)
    assert_added(out, 1)
    update(out, alpha=4)
    assert_added(out, 5)


def test_a_half_copied_update_is_no_operand_and_is_not_filled_by_accident(out, capsys):
    with cut_off(COPY, after=1):
        update(out)
    before = snapshot(out)
    assert info(out, capsys)["finished"] is False
    with raises(ValueError, "never finished"):
        dcgemm.gemm(out, C)
    with raises(ValueError, "never finished"):
        dcgemm.gemm(A, B, out.with_name("other"), c=out, beta=1)
    for target in (out, zarr.open_array(out)):
        with raises(FileExistsError, "unfinished"):
            dcgemm.gemm(A, B, target)
    assert snapshot(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_half_filled_array_cannot_be_updated(out, overwrite):
    with cut_off(COPY, after=1):
        dcgemm.gemm(A, B, zarr.open_array(out))
    with raises(ValueError, "never finished"):
        update(out, overwrite=overwrite)


def test_a_named_update_from_a_dask_array_is_applied_once(out):
    a = dask.array.from_array(A)
    with cut_off(COPY, after=1):
        update(out, a, run_id=1)
    for _ in range(2):
        update(out, a, run_id=1)
        assert_added(out, 1)


# With verification


def test_an_update_that_fails_its_check_leaves_the_old_values(out, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr("dcgemm.algorithms.product.epilogues.scale.add_scaled", lambda *_: None)
        with raises(RuntimeError, "failed its check"):
            update(out, verify=True)
    assert_same_bits(values_at(out), C)
    assert update(out, verify=True).report.verification["ok"]
    assert_added(out, 1)


def test_a_checked_update_that_is_cut_off_while_copying_keeps_its_verdict(out):
    with cut_off(COPY, after=1):
        update(out, verify=True, run_id=1)
    for _ in range(2):
        assert update(out, verify=True, run_id=1).report.verification["ok"]
        assert_added(out, 1)


def test_an_update_cannot_be_checked_once_its_old_values_are_gone(out):
    with cut_off(COPY, after=1):
        update(out, run_id=1)
    for _ in range(2):
        with raises(ValueError, "old values are gone"):
            update(out, run_id=1, verify=True)
        update(out, run_id=1)
        assert_added(out, 1)
