"""Operands and outputs on S3: its refusals, its outages and its credentials."""

import json
import logging
import re
import traceback

import numpy as np
import pytest
import s3fs
import xarray
import zarr
from distributed import get_task_stream
from fsspec.implementations.dirfs import DirFileSystem
from obstore.store import S3Store
from zarr.storage import FsspecStore, ObjectStore, WrapperStore

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import started
from tests.io.servers import CREDENTIALS, s3_server
from tests.mishaps import assert_partly_resumed, assert_same_bits, info
from tests.oracle import assert_product, raises, random

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)


@pytest.fixture(scope="module")
def s3():
    with s3_server("moto") as server:
        yield server


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


@pytest.fixture
def out(bucket):
    return f"{bucket}/out"


def test_the_doctor_tries_a_bucket_and_leaves_nothing_in_it(s3, bucket, capsys):
    flags = "--threads", "2", "--json", "--storage-options", json.dumps(s3.options)
    assert main(["doctor", bucket, *flags]) == 0
    [worker] = json.loads(capsys.readouterr().out)["workers"]
    assert (worker["can_read"], worker["can_write"]) == (True, True)
    with s3.ruled_by(lambda request, _: re.search(r"^PUT .*/[0-9a-f]{32}$", request) and 403):
        assert main(["doctor", bucket, *flags]) == 1
    assert "AccessDenied" in capsys.readouterr().err
    assert not s3.objects(bucket)
    assert main(["doctor", f"{bucket}-absent", *flags]) == 2


def test_an_output_in_a_group_opens_in_xarray(s3, bucket):
    s3.gemm(A, B, f"{bucket}/vis.zarr/vis")
    dataset = xarray.open_zarr(f"{bucket}/vis.zarr", consolidated=False, storage_options=s3.options)
    assert_product(dataset["vis"].values, A, B)


def test_an_outage_that_outlasts_the_s3_librarys_retries_is_ridden_out(s3, bucket, out, monkeypatch):
    s3.store(f"{bucket}/a", A)
    assert_product(calm := s3.gemm(f"{bucket}/a", B), A, B)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    options, refused = s3.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}, []

    def rule(request, key):
        if "/c/" in request and request not in refused:
            refused.append(request)
            return 503
        return None

    with s3.ruled_by(rule):
        s3.gemm(f"{bucket}/a", B, out, storage_options=options)
    assert_same_bits(s3.open(out), calm)
    assert {request.split()[0] for request in refused} >= {"GET", "BEGIN", "PUT", "COMPLETE"}


def test_a_missing_bucket_or_a_server_without_conditional_writes_is_named(s3, out):
    with raises(FileNotFoundError, "^a: .*s3://no-such-bucket/a"):
        s3.gemm("s3://no-such-bucket/a", B)
    with raises(OSError, "^out: .*bucket does not exist"):
        s3.gemm(A, B, "s3://no-such-bucket/out")
    with (
        s3.ruled_by(lambda request, _: request.startswith("PUT") and 501),
        raises(OSError, "conditional writes"),
    ):
        s3.gemm(A, B, out)


@pytest.mark.parametrize("version", [2, 3])
def test_an_operand_needs_no_right_to_list(s3, bucket, tmp_path, monkeypatch, capsys, version):
    handle = s3.store(a := f"{bucket}/a", A, chunks=(4, 5), zarr_format=version)
    s3.files.rm_file(f"{a}/.zattrs")  # older versions of Zarr leave it out
    s3.store(f"{bucket}/gap", 0 * A)
    monkeypatch.setattr(s3, "may_list", False)
    for given in (a, handle):
        assert_product(s3.gemm(given, B, tmp_path / "out", overwrite=True), A, B)
    assert info(a, capsys, "--storage-options", json.dumps(s3.options))["shape"] == [8, 5]
    with raises(FileExistsError, "a cannot be identified"):
        s3.gemm(a, B, tmp_path / "out")
    for name in ("gap", "absent"):
        with raises(OSError, "^a: .*AccessDenied.*right to list"):
            s3.gemm(f"{bucket}/{name}", B)


def test_a_requester_pays_bucket_holds_operands_and_outputs(s3, bucket, out, monkeypatch):
    s3.store(f"{bucket}/a", A)
    s3.store(out, C, chunks=(4, 8))
    monkeypatch.setattr(s3, "requester_pays", True)
    with raises(OSError, "AccessDenied"):
        s3.gemm(A, B, out, overwrite=True)
    paying = {"storage_options": s3.options | {"requester_pays": True}}
    s3.gemm(f"{bucket}/a", B, out, overwrite=True, **paying)
    assert_product(s3.gemm(f"{bucket}/a", B, out, c=out, beta=1, **paying), A, B, alpha=2)


def test_a_listing_may_take_several_pages(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    a, requests = s3.store(f"{bucket}/a", A, chunks=(1, 5)), []
    s3.gemm(a, B, tmp_path / "out")
    a[7, 4] = 0
    with s3.ruled_by(lambda request, _: requests.append(request)), raises(FileExistsError, "a has changed"):
        s3.gemm(a, B, tmp_path / "out")
    assert sum(request.startswith("LIST") for request in requests) >= 5


def test_a_folder_that_a_console_made_counts_as_empty(s3, out):
    s3.files.call_s3("put_object", Bucket=out.split("/")[2], Key="out/", Body=b"")
    assert_product(s3.gemm(A, B, out), A, B)


def through_obstore(s3, url):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    settings = {
        "access_key_id": "DUMMY",
        "secret_access_key": "dummy",
        "client_options": {"allow_http": True},
    }
    return ObjectStore(S3Store(bucket, prefix=prefix, endpoint=s3.endpoint, region="us-east-1", **settings))


def through_dirfs(s3, url):
    bucket, _, name = url.rpartition("/")
    files = s3fs.S3FileSystem(**s3.options, asynchronous=True)
    return FsspecStore(DirFileSystem(bucket, files, asynchronous=True), path=name)


SPELLINGS = {
    "s3a": lambda s3, url: url.replace("s3:", "s3a:") + "/",
    "simplecache": lambda s3, url: f"simplecache::{url}",
    "filecache": lambda s3, url: f"filecache::{url}",
    "blockcache": lambda s3, url: f"blockcache::{url}",
    "dir": lambda s3, url: zarr.open_array(through_dirfs(s3, url)),
    "obstore": lambda s3, url: zarr.open_array(through_obstore(s3, url)),
    "wrapper": lambda s3, url: zarr.open_array(WrapperStore(s3.open(url).store)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_another_spelling_of_an_operand_on_s3_is_not_overwritten(s3, bucket, out, spelling):
    s3.store(out, C)
    before = s3.objects(out)
    with raises(ValueError, "is, holds or lies inside a "):
        dcgemm.gemm(SPELLINGS[spelling](s3, out), C, out, overwrite=True)
    assert s3.objects(out) == before
    s3.store(copy := f"{bucket}/copy", C)
    assert_product(dcgemm.gemm(SPELLINGS[spelling](s3, out), C, copy, overwrite=True), C, C)


@pytest.mark.parametrize(("spelling", "name"), [("obstore", "out"), ("wrapper", "out"), ("wrapper", "o[u]t")])
def test_a_store_that_cannot_fence_is_named_in_a_warning_and_works(s3, bucket, spelling, name):
    s3.store(out := f"{bucket}/{name}", C)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"out: {re.escape(out)} is in a store that cannot fence"):
            dcgemm.gemm(A, B, array := SPELLINGS[spelling](s3, out), c=array, beta=1)
    assert_product(s3.open(out)[...], A, B, alpha=2, c=C, beta=1)
    assert s3.objects(out).keys() == {"zarr.json", "c/0/0"}


@pytest.mark.filterwarnings("ignore:.*cannot fence")
def test_a_refusal_inside_a_reply_that_succeeds_is_an_error(s3, out):
    s3.store(out, C)
    with (
        s3.ruled_by(lambda request, _: re.search("DELETE .*/run.json", request) and 403),
        raises(OSError, "did not delete .dcgemm/run.json"),
    ):
        dcgemm.gemm(A, B, SPELLINGS["wrapper"](s3, out))


# Credentials


def assert_no_credentials(*seen):
    for text in map(str, seen):
        for secret in CREDENTIALS.values():
            assert secret not in text, text[max(text.find(secret) - 500, 0) :][:600]


def told(caught):
    return "".join(traceback.format_exception(caught.value))


def test_worker_processes_use_s3_and_show_its_credentials_nowhere(s3, bucket, out, caplog, capfd):
    for name in ("dcgemm", "distributed", "zarr"):
        caplog.set_level(logging.INFO, name)
    seen = []
    s3.store(f"{bucket}/a", A, chunks=(4, 5))
    handle = s3.store(f"{bucket}/b", B)
    with started(1, fresh=True) as client, get_task_stream(client) as stream:

        def gemm():
            return s3.gemm(f"{bucket}/a", handle, out, chunks=(4, 8), client=client)

        looks = iter(range(10**6))  # the client's own come first
        for rule in (
            lambda request, _: request.endswith("/a/zarr.json") and next(looks) > 0 and 403,
            lambda request, _: re.search("GET .*/a/c/1/0", request) and 403,
            lambda request, _: re.search("PUT .*/out/c/1/0", request) and 403,
            lambda request, _: re.search("PUT .*/out/zarr.json", request) and 403,
        ):
            with s3.ruled_by(rule), raises(OSError, "AccessDenied|Forbidden") as caught:
                gemm()
            seen += told(caught), s3.objects(out)
        s3.files.rm_file(f"{out}/c/0/0")
        result = gemm()
        worker_logs, scheduler = client.get_worker_logs(), client.cluster.scheduler
        seen += client.get_scheduler_logs(), client.get_events(), list(scheduler.transition_log)
    assert_product(result, A, B)
    assert_partly_resumed(result)
    assert stream.data
    assert "Compute Failed" in str(worker_logs)
    assert_no_credentials(*seen, worker_logs, stream.data, caplog.text, capfd.readouterr(), s3.objects(out))
    assert_no_credentials(repr(result), result.report.to_dict(), result.plan, result.plan.to_dict())


def test_the_command_line_shows_no_credentials(s3, bucket, out, tmp_path, capsys):
    s3.store(f"{bucket}/a", A)
    np.save(b := tmp_path / "b.npy", B)
    options = json.dumps(s3.options)
    command = ["gemm", f"{bucket}/a", str(b), out, "--storage-options"]
    assert main([*command, options, "--json"]) == 0
    assert main(["info", out, "--storage-options", options]) == 0
    assert main([*command, options, "--alpha", "2"]) == 2
    assert main([*command, options[:-1]]) == 2
    printed = capsys.readouterr()
    assert f"{bucket}/a" in printed.out
    assert_no_credentials(printed)


def test_credentials_in_a_url_are_refused_without_being_shown(s3, bucket):
    url = bucket.replace("://", f"://{CREDENTIALS['key']}:{CREDENTIALS['secret']}@")
    with raises(ValueError, "storage_options") as caught:
        s3.gemm(f"{url}/a", B)
    assert_no_credentials(told(caught))
