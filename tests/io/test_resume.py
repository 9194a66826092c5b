"""The same call again carries on, and believes only what it can read back."""

import json
import shutil

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import started, wait_until
from tests.mishaps import (
    METADATA,
    RECORD,
    Hold,
    assert_does_not_open,
    assert_partly_resumed,
    assert_same_bits,
    before_writes,
    cut_off,
    held_process,
    info,
    kill_points,
    records,
    values_at,
)
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B = random((8, 5), seed=1), random((5, 8), seed=2)
UNIT_FLOPS = 8 * 4 * 4 * 5  # of their product, in chunks of 4


@pytest.fixture(scope="module")
def calm(job, tmp_path_factory):
    result = job.gemm(tmp_path_factory.mktemp("calm") / "out")
    job.check(result)
    return result


def test_a_killed_run_looks_unfinished_and_then_redoes_only_what_was_in_flight(
    job, calm, tmp_path, out, capsys, monkeypatch
):
    with held_process(Hold(tmp_path / "hold", RECORD, after=3), job.command(out)) as process:
        wait_until(lambda: len(records(out)) == 3)
        assert f"process {process.pid} " in info(out, capsys)["writer"]
        process.kill()
    assert_does_not_open(out)
    facts = info(out, capsys)
    assert (facts["finished"], facts["writer"], facts["shape"]) == (False, None, [512, 512])
    regions = [json.loads(path.read_text())["region"] for path in records(out)]
    done = sum((bottom - top) * (right - left) for (top, bottom), (left, right) in regions) / 512**2
    assert facts["progress"] == done

    monkeypatch.setattr(
        "dcgemm.io.checkpoint.keeper.SILENCE", 3600
    )  # a wait for the dead owner would be a hang
    result = job.gemm(out)

    assert_same_bits(result, calm)
    assert_partly_resumed(result)
    assert 0 < result.report.blocks_resumed < result.report.blocks
    assert result.report.flops_resumed == done * result.report.flops
    assert result.report.bytes_written == (1 - done) * result.array.nbytes
    assert result.report.bytes_read < calm.report.bytes_read
    assert sorted(path.name for path in out.iterdir()) == ["c", "zarr.json"]


@pytest.mark.parametrize("replacing", [False, True])
def test_wherever_a_run_is_killed_nothing_wrong_opens_and_the_same_call_finishes_it(tmp_path, replacing):
    out, old = tmp_path / "group.zarr/out", random((8, 8), seed=3)
    if replacing:
        zarr.create_group(out.parent)
        stored(out, old, chunks=(4, 4))

    def gemm():
        return dcgemm.gemm(A, B, out, chunks=(4, 8), overwrite=replacing)

    for _ in kill_points(out.parent, gemm):
        if (out / "zarr.json").exists() and not np.array_equal(values_at(out), old):
            assert_product(values_at(out), A, B)
        gemm()
        assert_product(zarr.open_group(out.parent, mode="r")["out"][...], A, B)
        assert {name for name, data in snapshot(out).items() if data} == {"zarr.json", "c/0/0", "c/1/0"}


def test_a_finished_job_returns_its_result_without_a_worker_or_a_write(job, out):
    first = job.gemm(out)
    with started(0) as client, before_writes("", pytest.fail):
        again = job.gemm(out, client=client, timeout=0, memory="64MiB")
    assert_same_bits(again, first)
    report = again.report
    assert (report.tasks, report.bytes_read, report.flops_resumed) == (0, 0, report.flops)
    assert report.blocks_resumed == report.blocks


def test_overwrite_resumes_a_matching_run_and_replaces_a_finished_one(job, calm, out):
    with cut_off(after=2):
        job.gemm(out)
    assert_partly_resumed(job.gemm(out, overwrite=True))
    again = job.gemm(out, overwrite=True)
    assert again.report.flops_resumed == 0
    assert_same_bits(again, calm)


def test_a_dry_run_leaves_an_unfinished_output_alone(job, out):
    with cut_off(after=2):
        job.gemm(out)
    before = snapshot(out)
    job.gemm(out, dry_run=True)
    job.gemm(out, dry_run=True, alpha=2, overwrite=True)
    assert snapshot(out) == before


def test_each_resume_may_have_another_budget_and_other_threads(job, out):
    with cut_off(after=1):
        job.gemm(out, chunks=None)
    with cut_off(after=1):
        job.gemm(out, chunks=None, memory="9MiB", threads=1)
    result = job.gemm(out, chunks=None, memory="1GiB", threads=3)
    assert_partly_resumed(result)
    assert result.array.chunks != job.gemm(out.with_name("fresh"), chunks=None, memory="1GiB").array.chunks
    job.check(result)


# Partial sums

LONG = random((4, 6 * 4096), seed=3)
LONG_KEYWORDS = {"op_b": "C", "alpha": 0.7 - 0.9j, "c": 1e5 * random((4, 4), seed=4), "beta": 1.3 - 1.1j}


@pytest.fixture
def long_gemm(tmp_path, monkeypatch):
    """A tiny output, whose partial sums are stored after a few steps instead of after seconds of work."""
    monkeypatch.setattr("dcgemm.algorithms.product.plan.cost.MOST_STEPS", 2)
    a = stored(tmp_path / "long", LONG, chunks=(4, 4096), compressors=None)

    def gemm(out, **options):
        result = dcgemm.gemm(a, a, out, **{"memory": "8MiB", "threads": 2, **LONG_KEYWORDS, **options})
        assert_product(result, LONG, LONG, **LONG_KEYWORDS)
        return result

    return gemm


def test_a_tiny_output_with_a_huge_k_keeps_its_partial_sums(tmp_path, out, capsys):
    a = zarr.create_array(
        tmp_path / "a", shape=(8, 130 * 8192), chunks=(8, 8192), dtype="complex64", fill_value=1
    )
    options = {"op_b": "T", "memory": "10MiB", "threads": 2}
    with cut_off(after=1):
        dcgemm.gemm(a, a, out, **options)
    progress = info(out, capsys)["progress"]
    result = dcgemm.gemm(a, a, out, **options)
    assert (result.array[...] == a.shape[1]).all()
    assert_partly_resumed(result)
    assert progress == result.report.flops_resumed / result.report.flops


def test_wherever_partial_sums_are_killed_the_bits_are_the_same(long_gemm, tmp_path, out):
    calm, resumed = long_gemm(tmp_path / "calm"), set()
    for _ in kill_points(out, lambda: long_gemm(out)):
        assert_same_bits(result := long_gemm(out), calm)
        resumed.add(result.report.flops_resumed)
    assert len(resumed) > 2


def test_partial_sums_serve_a_plan_that_cuts_k_elsewhere(long_gemm, out):
    with cut_off(after=1):
        long_gemm(out)
    result = long_gemm(out, memory="1GiB", threads=1)
    assert_partly_resumed(result)
    assert len(list(result.plan.assignments())) == 1


# Power cuts

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:20] + bytes(8) + path.read_bytes()[28:]),
}
damages = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@pytest.mark.parametrize(
    "damage",
    [*DAMAGE.values(), lambda path: shutil.copy(path.with_name("1"), path)],
    ids=[*DAMAGE, "another sound chunk"],
)
def test_a_damaged_chunk_alone_is_redone(out, damage):
    with cut_off(METADATA):
        dcgemm.gemm(A, B, out, chunks=4)
    damage(out / "c/1/0")
    result = dcgemm.gemm(A, B, out, chunks=4)
    assert_product(result, A, B)
    assert result.report.flops_resumed == 3 * UNIT_FLOPS


@damages
def test_the_work_of_a_damaged_record_is_redone(job, calm, out, damage):
    with cut_off(METADATA):
        job.gemm(out)
    damage(records(out)[1])
    assert_same_bits(result := job.gemm(out), calm)
    assert_partly_resumed(result)


@damages
def test_a_damaged_partial_sum_is_redone(long_gemm, out, damage):
    with cut_off(after=1):
        long_gemm(out)
    [record] = records(out)
    damage(record.parent.with_name("sums") / record.name)
    assert long_gemm(out).report.flops_resumed == 0


@pytest.mark.parametrize("damage", list(DAMAGE.values())[1:], ids=list(DAMAGE)[1:])
def test_after_a_damaged_marker_only_overwrite_goes_on(out, damage):
    with cut_off(METADATA):
        dcgemm.gemm(A, B, out)
    damage(out / ".dcgemm/run.json")
    with raises(FileExistsError, "damaged.*overwrite"):
        dcgemm.gemm(A, B, out)
    assert_product(dcgemm.gemm(A, B, out, overwrite=True), A, B)


# Kinds of output


@pytest.mark.parametrize(
    ("storage", "key"),
    [
        ({"chunks": (4, 4), "compressors": None}, "c/1/0"),
        ({"chunks": (4, 4), "compressors": zarr.codecs.Crc32cCodec()}, "c/1/0"),
        ({"chunks": (4, 4), "compressors": zarr.codecs.ZstdCodec()}, "c/1/0"),
        ({"chunks": (2, 2), "shards": (4, 4)}, "c/1/0"),
        ({"chunks": (4, 4), "zarr_format": 2, "order": "F"}, "1.0"),
    ],
    ids=["plain", "checksummed", "compressed", "sharded", "v2"],
)
def test_an_existing_arrays_old_chunk_is_not_taken_for_the_result(out, storage, key):
    stored(out, random((8, 8), seed=3), **storage)
    old = (out / key).read_bytes()
    with cut_off(r"/(zarr\.json|\.zattrs)$", after=1):
        dcgemm.gemm(A, B, zarr.open_array(out))
    (out / key).write_bytes(old)  # its write never reached the disk
    assert zarr.open_array(out).attrs["dcgemm"]["unfinished"] is True

    result = dcgemm.gemm(A, B, zarr.open_array(out))

    assert_product(values_at(out), A, B)
    assert result.report.flops_resumed == 3 * UNIT_FLOPS
    assert "unfinished" not in zarr.open_array(out).attrs["dcgemm"]
    assert dcgemm.gemm(A, B, zarr.open_array(out)).report.tasks == 0


@pytest.mark.parametrize("version", [2, 3])
def test_wherever_filling_is_killed_a_mixture_is_marked_and_the_same_call_finishes_it(out, version):
    old = random((8, 8), seed=3)
    stored(out, old, chunks=(4, 8), zarr_format=version, attributes={"units": "Jy"})
    for _ in kill_points(out, lambda: dcgemm.gemm(A, B, zarr.open_array(out))):
        array = zarr.open_array(out)
        if not array.attrs.get("dcgemm", {}).get("unfinished") and not np.array_equal(array[...], old):
            assert_product(array[...], A, B)
        dcgemm.gemm(A, B, array)
        assert_product(values_at(out), A, B)
        assert zarr.open_array(out).attrs["units"] == "Jy"
        assert not (out / ".dcgemm/run.json").exists()


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ((9, 5), (5,), {"chunks": 4}),
        ((5,), (5, 9), {"chunks": 4}),
        ((5,), (3, 5, 9), {"chunks": 2}),
        ((3, 1, 5, 4), (2, 4, 3), {"chunks": 2}),
        ((9, 5), (5, 7), {"chunks": 2, "shards": 4, "compressors": "zstd"}),
        ((9, 0), (0, 7), {"chunks": 4}),
    ],
    ids=["matrix-vector", "vector-matrix", "vector-batch", "batches", "shards", "empty sum"],
)
def test_every_shape_resumes_with_just_the_chunk_that_it_lacks(out, a, b, options):
    a, b = random(a, seed=1), random(b, seed=2)
    with cut_off(METADATA):
        dcgemm.gemm(a, b, out, **options)
    max(path for path in (out / "c").rglob("*") if path.is_file()).unlink()
    written = []
    with before_writes("/out/c/", written.append):
        assert_product(dcgemm.gemm(a, b, out, **options), a, b)
    assert len(written) == 1


@pytest.mark.parametrize(("a", "b"), [((5,), (5,)), ((0,), (0,)), ((0, 5), (5, 3)), ((0, 2, 5), (5, 3))])
def test_a_scalar_or_empty_result_resumes_and_is_recognised(out, a, b):
    a, b = random(a, seed=1), random(b, seed=2)
    with cut_off(METADATA):
        dcgemm.gemm(a, b, out)
    for _ in range(2):
        assert_product(result := dcgemm.gemm(a, b, out), a, b)
        assert result.report.bytes_written == 0


def test_a_conversion_resumes_unless_its_source_has_changed(tmp_path, out, capsys, monkeypatch):
    monkeypatch.setattr("dcgemm.algorithms.rechunk.passes.CLEAR_GAIN", np.inf)  # each chunk is a block
    np.save(source := tmp_path / "a.npy", A)
    command, written = ["convert", str(source), str(out), "--chunks", "2,5"], []

    def fill_the_disk(path):
        raise OSError(28, "No space left on device")

    with before_writes(RECORD, fill_the_disk, after=3):
        assert main(command) == 1
    assert_does_not_open(out)
    assert info(out, capsys)["progress"] == 0.75
    with before_writes("/out/c/", written.append):
        assert main(command) == main(command) == 0
    assert written == [out / "c/3/0"]
    assert_same_bits(values_at(out), A)

    np.save(source, 2 * A)
    assert main(command) == 2
    assert "source has changed" in capsys.readouterr().err


# With verification


def spoil_one_element(values, factor):
    values[0, 0] += 1
    return values


def test_a_result_that_fails_its_check_does_not_open_and_is_computed_again(out, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr("dcgemm.algorithms.product.epilogues.scale.scale", spoil_one_element)
        with raises(RuntimeError, "failed its check"):
            dcgemm.gemm(A, B, out, chunks=4, verify=True)
    assert_does_not_open(out)
    assert_product(dcgemm.gemm(A, B, out, chunks=4), A, B)  # even unchecked, the bad blocks are not kept


def test_a_resume_checks_what_the_earlier_run_computed(job, out, monkeypatch):
    with monkeypatch.context() as faulty, cut_off(after=1):
        faulty.setattr("dcgemm.algorithms.product.epilogues.scale.scale", spoil_one_element)
        job.gemm(out)
    with raises(RuntimeError, "failed its check"):
        job.gemm(out, verify=True, memory="64MiB")
    assert_does_not_open(out)
    job.check(job.gemm(out, verify=True, memory="64MiB"))


def test_a_verified_result_says_so_and_is_not_checked_twice(out):
    verdict = dcgemm.gemm(A, B, out, verify=True).report.verification
    assert verdict["ok"]
    assert zarr.open_array(out).attrs["dcgemm"]["verification"] == verdict
    assert dcgemm.gemm(A, B, out, verify=True).report.verification == verdict  # fresh probes would differ


def test_a_result_that_was_finished_unchecked_is_checked_when_that_is_asked(tmp_path, monkeypatch):
    dcgemm.gemm(A, B, tmp_path / "right")
    with monkeypatch.context() as faulty:
        faulty.setattr("dcgemm.algorithms.product.epilogues.scale.scale", spoil_one_element)
        dcgemm.gemm(A, B, tmp_path / "wrong")
    assert dcgemm.gemm(A, B, tmp_path / "right", verify=True).report.verification["ok"]
    with raises(RuntimeError, "fails its check"):
        dcgemm.gemm(A, B, tmp_path / "wrong", verify=True)
