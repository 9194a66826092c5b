"""The journal, overwriting, updates and the lease, on two S3 servers that differ."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr

import dcgemm
from dcgemm.io.checkpoint import keeper
from dcgemm.io.storage.location import Location
from tests.clusters import wait_until
from tests.io.servers import LATE_KEY, s3_server
from tests.mishaps import info
from tests.oracle import assert_product, raises, random

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)


@pytest.fixture(scope="module", params=["moto", "minio"])
def s3(request):
    with s3_server(request.param) as server:
        yield server


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def out(bucket):
    return f"{bucket}/out"


def test_operands_and_output_may_be_on_s3(s3, bucket, out):
    s3.store(f"{bucket}/a", A, chunks=(2, 2), shards=(4, 4))
    b = s3.store(f"{bucket}/b", B, chunks=(3, 8), zarr_format=2)
    result = s3.gemm(f"{bucket}/a", b, out, chunks=(4, 8), verify=True)
    assert_product(s3.open(out)[...], A, B)
    assert result.report.verification["ok"]
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0", "c/1/0"}
    assert s3.gemm(f"{bucket}/a", b, out, chunks=(4, 8)).report.tasks == 0


def test_a_slow_beat_of_the_lease_is_not_left_in_the_output(s3, out, monkeypatch):
    monkeypatch.setattr(keeper, "BEAT", 0.05)
    beating, sealing = threading.Event(), threading.Event()

    def rule(request, _):
        if re.search(r"^PUT .*/0\.beat$", request) and not beating.is_set():
            beating.set()
            sealing.wait(2)
        elif re.search(r"^BEGIN .*/c/0/0$", request):
            assert beating.wait(60)
        elif re.search(r"^BEGIN .*/zarr\.json$", request):
            sealing.set()

    with s3.ruled_by(rule):
        s3.gemm(A, B, out)
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0"}


def test_a_run_looks_unfinished_and_resumes_without_its_damaged_chunk(s3, out, capsys):
    with s3.denying("PUT .*/zarr.json"):
        s3.gemm(A, B, out, chunks=(4, 8))
    with pytest.raises(FileNotFoundError):
        s3.open(out)
    facts = info(out, capsys, "--storage-options", json.dumps(s3.options))
    assert (facts["finished"], facts["progress"]) == (False, 1)
    s3.files.pipe_file(f"{out}/c/1/0", s3.files.cat_file(f"{out}/c/0/0"))
    assert_product(result := s3.gemm(A, B, out, chunks=(4, 8)), A, B)
    assert result.report.flops_resumed == result.report.flops / 2
    assert not s3.files.list_multipart_uploads(out.split("/")[2])  # they would be billed for


def test_overwrite_deletes_only_the_chunks_that_it_will_not_write(s3, out):
    s3.store(out, C, chunks=(4, 8))
    requests = []
    with s3.ruled_by(lambda request, _: requests.append(request)):
        assert_product(s3.gemm(A, B, out, overwrite=True), A, B)
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0"}
    # No lease could stop a late deletion from taking a successor's chunk.
    assert re.findall("DELETE .*/(c/.*)", "\n".join(requests)) == ["c/1/0"]


def test_a_name_is_not_a_pattern(s3, bucket):
    name = "[C]?*.zarr"
    for neighbour in ("C1.zarr", "[C]?1.zarr"):  # one that it matches, and one that differs only after "?"
        s3.store(f"{bucket}/{neighbour}", C, chunks=(4, 8))
    before = s3.objects(bucket)
    s3.store(out := f"{bucket}/{name}", C, chunks=(4, 8))
    s3.gemm(A, B, out, c=f"{bucket}/[C]?1.zarr", beta=1, overwrite=True)
    assert_product(s3.open(out)[...], A, B, c=C, beta=1)
    assert s3.objects(bucket).keys() == before.keys() | {f"{name}/zarr.json", f"{name}/c/0/0"}
    assert s3.objects(bucket).items() >= before.items()

    for tasks_expected in (True, False):  # as an operand, whose fingerprint is its own
        assert bool(s3.gemm(out, C, f"{bucket}/next").report.tasks) == tasks_expected
        s3.open(f"{bucket}/C1.zarr")[0, 0] += 1
    s3.open(out)[0, 0] += 1
    with raises(FileExistsError, "a has changed"):
        s3.gemm(out, C, f"{bucket}/next")


def test_a_deletion_that_is_refused_is_an_error_and_leaves_no_finished_output(s3, out):
    s3.store(out, C, chunks=(4, 8))
    with s3.denying("DELETE .*/c/1/0"):
        s3.gemm(A, B, out, overwrite=True)
    assert "zarr.json" not in s3.objects(out)
    assert_product(s3.gemm(A, B, out, overwrite=True), A, B)
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0"}


def test_an_array_with_fewer_axes_replaces_one_with_more(s3, out):
    s3.store(out, C, chunks=(4, 4))
    assert_product(s3.gemm(A, B[:, 0], out, overwrite=True), A, B[:, 0])
    assert s3.objects(out).keys() == {"zarr.json", "c/0"}


def test_uploads_may_be_asked_to_carry_a_checksum(s3, out):
    options = s3.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256"}}
    s3.gemm(A, B, out, storage_options=options)
    assert_product(s3.open(out)[...], A, B)


@pytest.mark.parametrize("length", [0, 40])
def test_a_shard_that_is_cut_short_is_named(s3, bucket, length):
    s3.store(f"{bucket}/a", A, chunks=(2, 5), shards=(4, 5))
    s3.files.pipe_file(f"{bucket}/a/c/1/0", s3.files.cat_file(f"{bucket}/a/c/1/0")[:length])
    with raises(ValueError, f"^a: chunk c/1/0 of {bucket}/a is damaged"):
        s3.gemm(f"{bucket}/a", B)


def test_an_etag_shows_that_an_operand_has_changed(s3, bucket, tmp_path):
    a = s3.store(f"{bucket}/a", A, chunks=(4, 5), compressors=None)
    s3.gemm(f"{bucket}/a", B, tmp_path / "out")
    a[7, 4] = 0
    with raises(FileExistsError, "a has changed"):
        s3.gemm(f"{bucket}/a", B, tmp_path / "out")


@pytest.mark.parametrize(
    "request_",
    ["PUT .*/staged/c/1/0", "PUT .*/out/c/1/0", "DELETE .*/run.json"],
    ids=["staging", "copying", "tidying"],
)
def test_an_update_that_is_cut_off_is_applied_once(s3, out, request_):
    s3.store(out, C, chunks=(4, 8))
    with s3.denying(request_):
        s3.gemm(A, B, out, c=out, beta=1)
    s3.gemm(A, B, out, c=out, beta=1)
    assert_product(s3.open(out)[...], A, B, c=C, beta=1)
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0", "c/1/0"}


# The lease


@contextlib.contextmanager
def held(s3, pattern, call):
    """Keeps a run's request on its way to the server, and all that follow, so that it falls silent."""
    arrived, go_on = threading.Event(), threading.Event()

    def rule(request, key):
        if key == LATE_KEY and (re.search(pattern, request) or arrived.is_set()):
            arrived.set()
            go_on.wait()

    with s3.ruled_by(rule), ThreadPoolExecutor(1) as pool:
        try:
            run = pool.submit(call, s3.options | {"key": LATE_KEY})
            wait_until(lambda: arrived.is_set() or (run.done() and run.result()))
            assert not run.done()
            yield run
        finally:
            go_on.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(keeper, "SILENCE", 0.2)


def array_objects(s3, out):
    return {key: data for key, data in s3.objects(out).items() if not key.startswith(".dcgemm")}


def test_a_second_run_is_refused_while_the_first_lives(s3, out):
    writing, looked, refused = (threading.Event() for _ in range(3))

    def rule(request, key):
        if key != LATE_KEY and "/lease/" in request:
            looked.set()
        elif re.search(r"PUT .*\.beat", request):  # the first comes after the second run's listing
            looked.wait()
        elif key == LATE_KEY and re.search("PUT .*/c/", request):
            writing.set()
            refused.wait()

    with s3.ruled_by(rule), ThreadPoolExecutor(1) as pool:
        try:
            first = pool.submit(s3.gemm, A, B, out, storage_options=s3.options | {"key": LATE_KEY})
            assert writing.wait(60)
            with raises(FileExistsError, "another run"):
                s3.gemm(A, B, out, alpha=2, overwrite=True)
        finally:
            looked.set()
            refused.set()
    assert_product(first.result(), A, B)


@pytest.mark.parametrize(
    "request_", ["BEGIN .*/c/0/0", "PUT .*/c/0/0", "COMPLETE .*/zarr.json", "COMPLETE .*/run.json"]
)
def test_a_superseded_runs_request_changes_nothing_though_it_was_on_its_way(s3, out, impatient, request_):
    s3.store(out, C)

    def late(options):
        return s3.gemm(A, B, out, alpha=3, overwrite=True, storage_options=options)

    with held(s3, request_, late) as run:
        s3.gemm(A, B, out, overwrite=True)
        finished = array_objects(s3, out)
    with raises(OSError, "another run"):
        run.result()
    assert array_objects(s3, out) == finished
    assert_product(s3.gemm(A, B, out), A, B)


def test_a_late_write_changes_nothing_though_the_successor_wrote_the_old_bytes_again(s3, out, impatient):
    s3.gemm(A, B, out)

    def late(options):
        return dcgemm.gemm(A, B, zarr.open_array(out, mode="r+", storage_options=options), alpha=3)

    with held(s3, "COMPLETE .*/c/0/0", late) as run:
        dcgemm.gemm(A, B, s3.open(out), overwrite=True)
    with raises(OSError, "another run"):
        run.result()
    assert_product(s3.open(out)[...], A, B)


def test_a_superseded_updates_late_copy_does_not_undo_the_next_update(s3, out, impatient):
    s3.store(out, C)

    def update(options, run_id=1):
        return dcgemm.gemm(A, B, out, c=out, beta=1, run_id=run_id, storage_options=options)

    with held(s3, "COMPLETE .*/out/c/0/0", update) as run:
        update(s3.options)
        update(s3.options, run_id=2)
    with raises(OSError, "another run"):
        run.result()
    assert_product(s3.open(out)[...], A, B, alpha=2, c=C, beta=1)


@pytest.mark.parametrize("request_", ["BEGIN .*/x/c/0", "PUT .*/x/c/0", "COMPLETE .*/x/c/0"])
def test_a_lease_on_a_group_fences_the_writes_to_its_members(s3, out, impatient, request_):
    def late(options):
        with keeper.held(Location.parse(out, options)) as first:
            first.lease.within("x").put("c/0", b"late")

    with held(s3, request_, late) as run, keeper.held(Location.parse(out, s3.options)) as second:
        second.lease.within("x").put("c/1", b"in time")
    with raises(OSError, "another run"):
        run.result()
    assert s3.objects(out) == {"x/c/1": b"in time"}
    assert not s3.files.list_multipart_uploads(out.split("/")[2])
