"""S3 servers on loopback: moto, and MinIO where it is installed. A test can hold or refuse any request."""

import contextlib
import http.client
import io
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from urllib.parse import parse_qs

import moto.server
import pytest
import s3fs
import zarr
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

import dcgemm
from tests.clusters import wait_until
from tests.oracle import raises, stored

CREDENTIALS = {"key": "DUMMYKEYOFTHETESTS", "secret": "dummy-secret-9f3a", "token": "dummy-token-51c7"}
LATE_KEY = "DUMMYKEYOFTHELATERUN"

_STEPS = {
    ("POST", "uploads"): "BEGIN",
    ("POST", "uploadId"): "COMPLETE",
    ("DELETE", "uploadId"): "ABORT",
    ("GET", "list-type"): "LIST",
}
_CODES = {403: "AccessDenied", 404: "NoSuchUpload", 501: "NotImplemented", 503: "SlowDown"}
_PER_CONNECTION = "authorization connection expect host transfer-encoding x-amz-security-token date server"


class Server:
    """A server behind a `rule(request, key)`, which may wait, or give a status with which to refuse."""

    def __init__(self, backend):
        self.rule, self._backend = None, backend
        self.requester_pays, self.may_list = False, True
        self.http = make_server("127.0.0.1", 0, Request.application(self._serve), threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.server_port}"
        self.options = CREDENTIALS | {"endpoint_url": self.endpoint}

    def _serve(self, request):
        query = parse_qs(request.query_string.decode(), keep_blank_values=True)
        step = next(
            (name for (verb, field), name in _STEPS.items() if verb == request.method and field in query),
            None,
        )
        batch = re.findall("<Key>(.*?)<", request.get_data(as_text=True)) if "delete" in query else []
        text = "DELETE /" + " /".join(batch) if batch else f"{step or request.method} {request.path}"
        request.get_data()
        status = (rule := self.rule) and rule(
            text, re.search(r"Credential=(\w+)", request.headers["Authorization"])[1]
        )
        if self.requester_pays and "x-amz-request-payer" not in request.headers:
            status = 403
        if status and batch:  # S3 then answers 200, and lists the keys that it has not deleted
            errors = "".join(f"<Error><Key>{key}</Key><Code>{_CODES[status]}</Code></Error>" for key in batch)
            return Response(f"<DeleteResult>{errors}</DeleteResult>", mimetype="application/xml")
        response = _refusal(status) if status else self._backend(request)
        # Without the right to list, S3 does not even tell that a key is absent.
        return (
            _refusal(403)
            if not self.may_list and (step == "LIST" or response.status_code == 404)
            else response
        )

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

    def new_bucket(self):
        self.files.mkdir(name := uuid.uuid4().hex)
        return f"s3://{name}"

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


def _refusal(status):
    body = f"<Error><Code>{_CODES[status]}</Code><Message>{_CODES[status]}</Message></Error>"
    return Response(body, status, mimetype="application/xml")


@contextlib.contextmanager
def _moto():
    application, ended, one_at_a_time = moto.server.create_backend_app("s3"), set(), threading.Lock()

    def answer(request):
        with one_at_a_time:  # moto's conditional writes are not atomic by themselves
            if (upload := request.args.get("uploadId")) in ended:
                return _refusal(404)  # moto would fail with 500, where S3 says this
            if upload and request.method != "PUT":
                ended.add(upload)
            environ = request.environ | {"wsgi.input": io.BytesIO(request.get_data())}
            return Response.from_app(application, environ, buffered=True)

    yield answer


@contextlib.contextmanager
def _minio():
    """Requests are signed again on their way to it, so that a test may use any credentials."""
    if not shutil.which("minio"):
        pytest.skip("needs `minio` on PATH, which is minio-server on conda-forge")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    root = Credentials("dcgemm-tests", uuid.uuid4().hex)

    def send(method, target, headers=None, body=None):
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request(method, target, body, headers or {})
            reply = connection.getresponse()
            response = Response([reply.read()], reply.status, _passed_on(reply.getheaders()))
            response.automatically_set_content_length = False  # the reply to HEAD has one, and no body
            return response

    def answer(request):
        target, body = request.environ["RAW_URI"], request.get_data()
        signed = AWSRequest(request.method, f"http://{address}{target}", _passed_on(request.headers), body)
        S3SigV4Auth(root, "s3", "us-east-1").add_auth(signed)
        return send(request.method, target, dict(signed.headers), body)

    def is_ready():
        assert process.poll() is None, "MinIO did not start"
        with contextlib.suppress(OSError):
            return send("GET", "/minio/health/cluster").status_code == 200

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "HOME": folder,
            "MINIO_ROOT_USER": root.access_key,
            "MINIO_ROOT_PASSWORD": root.secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [shutil.which("minio"), "server", f"{folder}/data", "--address", address, "--quiet"]
        with subprocess.Popen(command, env=settings) as process:
            try:
                wait_until(is_ready)
                yield answer
            finally:
                process.kill()


def _passed_on(headers):
    return {name: value for name, value in headers if name.lower() not in _PER_CONNECTION.split()}


@contextlib.contextmanager
def s3_server(kind):
    with {"moto": _moto, "minio": _minio}[kind]() as backend, pytest.MonkeyPatch.context() as patch:
        server = Server(backend)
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
        try:
            yield server
        finally:
            server.http.shutdown()
