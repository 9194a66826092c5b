"""Operands and outputs on a real S3 server, which listens on loopback."""

import contextlib
import io
import json
import logging
import os
import re
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray
import zarr
from distributed import get_task_stream

import dcgemm
from dcgemm.cli.main import main
from dcgemm.io.checkpoint import keeper
from tests.clusters import started, wait_until
from tests.mishaps import assert_partly_resumed, assert_same_bits, info
from tests.oracle import assert_product, raises, random, stored

s3fs = pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)
CREDENTIALS = {"key": "DUMMYKEYOFTHETESTS", "secret": "dummy-secret-9f3a", "token": "dummy-token-51c7"}
LATE_KEY = "DUMMYKEYOFTHELATERUN"
UPLOAD_STEPS = {
    ("POST", "uploads"): "BEGIN",
    ("POST", "uploadId"): "COMPLETE",
    ("DELETE", "uploadId"): "ABORT",
}


class Server:
    """moto, behind a `rule(request, key)` that may wait, or give a status with which to refuse."""

    def __init__(self):
        self.rule, self._aborted, self._one_at_a_time = None, set(), threading.Lock()
        self._moto = moto_server.create_backend_app("s3")
        self.http = serving.make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.server_port}"
        self.options = CREDENTIALS | {"endpoint_url": self.endpoint}

    def _serve(self, environ, start_response):
        method, query = environ["REQUEST_METHOD"], environ["QUERY_STRING"].partition("=")[0]
        request = f"{UPLOAD_STEPS.get((method, query), method)} {environ['PATH_INFO']}"
        if query == "delete":  # of the objects that its body lists
            body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            environ["wsgi.input"] = io.BytesIO(body)
            request = "DELETE " + " ".join(f"/{name}" for name in re.findall("<Key>(.*?)<", body.decode()))
        key = re.search(r"Credential=(\w+)", environ["HTTP_AUTHORIZATION"])[1]
        status = (rule := self.rule) and rule(request, key)
        if upload := re.search("uploadId=([^&]+)", environ["QUERY_STRING"]):
            if upload[1] in self._aborted:  # moto would fail with 500, where S3 says this
                status = 404
            elif method == "DELETE" and not status:
                self._aborted.add(upload[1])
        if status:
            code = {403: "AccessDenied", 404: "NoSuchUpload", 501: "NotImplemented", 503: "SlowDown"}[status]
            start_response(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        with self._one_at_a_time:  # moto's conditional writes are not atomic by themselves
            return list(self._moto(environ, start_response))

    @contextlib.contextmanager
    def ruled_by(self, rule):
        self.rule = rule
        try:
            yield
        finally:
            self.rule = None

    @contextlib.contextmanager
    def denying(self, pattern):
        with (
            self.ruled_by(lambda request, _: re.search(pattern, request) and 403),
            raises(OSError, "AccessDenied|Forbidden") as caught,
        ):
            yield caught

    def gemm(self, *arguments, **options):
        return dcgemm.gemm(*arguments, **{"storage_options": self.options, **options})

    def store(self, url, values, **options):
        return stored(url, values, storage_options=self.options, **options)

    def open(self, url):
        return zarr.open_array(url, mode="r+", storage_options=self.options)

    @property
    def files(self):
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def objects(self, url):
        root = url.removeprefix("s3://") + "/"
        return {path.removeprefix(root): self.files.cat_file(path) for path in self.files.find(root)}


@pytest.fixture(scope="module")
def s3():
    server = Server()
    with pytest.MonkeyPatch.context() as patch:
        # Whatever a test gets wrong, neither this process nor its children look for any other server.
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": server.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "DUMMYKEYOFTHEENVIRONMENT",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        threading.Thread(target=server.http.serve_forever, daemon=True).start()
        yield server
        server.http.shutdown()


@pytest.fixture
def bucket(s3):
    s3.files.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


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
    assert [request for request in requests if re.match("DELETE .*/c/", request)] == ["DELETE /out/c/1/0"]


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
