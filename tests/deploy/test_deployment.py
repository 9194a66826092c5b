"""Clusters as operators start them, with TLS: scheduler files, `dcgemm doctor`, and the files in deploy/."""

import contextlib
import json
import os
import re
import resource
import shutil
import socket
import ssl
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import psutil
import pytest
import yaml
from distributed import Client
from distributed.comm import get_address_host_port

import dcgemm
from dcgemm.backends.cpu.target import host_target
from dcgemm.cli.main import build_parser, main
from dcgemm.core.options import Options
from dcgemm.core.resources import budget_within
from dcgemm.io.access import Access, trial_of
from tests.clusters import wait_until
from tests.gpus import gpu
from tests.mishaps import cut_off, values_at
from tests.oracle import raises, snapshot

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make certificates")

ROOT = Path(__file__).resolve().parents[2]
WORKER = "--no-nanny", "--nthreads", "1", "--memory-limit", "1GiB"


def make_tls(file):
    subprocess.run([ROOT / "deploy/make-tls.sh", file], check=True)
    return yaml.safe_load(file.read_text())["distributed"]


@contextlib.contextmanager
def daemon(role, settings, file, *flags, inside=()):
    common = "--scheduler-file", file, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    command = [*inside, sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *flags]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"DASK_CONFIG": str(settings)}) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two workers on loopback, which require TLS; and this process has their settings."""
    folder = tmp_path_factory.mktemp("cluster")
    settings, file, host = folder / "tls.yaml", folder / "scheduler.json", ("--host", "127.0.0.1")
    with (
        dask.config.set(distributed=dask.config.merge(dask.config.get("distributed"), make_tls(settings))),
        daemon("scheduler", settings, file, "--protocol", "tls", "--port", "0", *host),
        daemon("worker", settings, file, *WORKER, *host),
        daemon("worker", settings, file, *WORKER, *host),
        Client(scheduler_file=file, set_as_default=False) as client,
    ):
        client.wait_for_workers(2)
        client.run(
            lambda: bool(__import__("dcgemm.runtime.dask.checkup"))
        )  # now, and not within a short timeout
        address, workers = client.scheduler.address, sorted(client.nthreads())
        yield SimpleNamespace(client=client, file=file, address=address, workers=workers)


@pytest.fixture
def doctor(cluster, capsys):
    """Returns the exit status, the workers' findings and the message."""

    def doctor(*arguments):
        status = main(["doctor", "--json", "--scheduler", cluster.address, *map(str, arguments)])
        out, message = capsys.readouterr()
        found = json.loads(out) if out else {"ok": False, "workers": None}
        assert found["ok"] == (status == 0)
        return status, found["workers"], message

    return doctor


# TLS and scheduler files


def test_a_product_runs_over_tls_through_a_scheduler_file(cluster, job, out):
    assert cluster.address.startswith("tls://")
    result = dcgemm.gemm(job.a, job.b, out, scheduler_file=cluster.file, chunks=128, memory="8MiB")
    job.check(result)
    assert result.report.workers == 2


def test_the_settings_are_private_and_never_overwritten(tmp_path):
    make_tls(file := tmp_path / "it's mine.yaml")
    before = file.read_bytes()
    with pytest.raises(subprocess.CalledProcessError):
        make_tls(file)
    assert (file.stat().st_mode & 0o777, file.read_bytes()) == (0o600, before)


def test_a_client_without_the_certificate_is_turned_away(cluster, job, tmp_path, out):
    other = make_tls(tmp_path / "other.yaml")["comm"]["tls"]["ca-file"]
    for scheme, changes, cause in [
        ("tls", {"tls.client.cert": None}, "this client has none. Set ca-file"),
        ("tls", {"tls.client.cert": other}, "refused this client's certificate"),
        ("tls", {"tls.client.cert": other, "tls.ca-file": other}, "its certificate is not trusted"),
        ("tls", {"tls.client.cert": str(tmp_path / "absent")}, "cannot be loaded.*No such file"),
        ("tcp", {"require-encryption": False}, "its address begins with tls://"),
    ]:
        with (
            dask.config.set({f"distributed.comm.{key}": value for key, value in changes.items()}),
            raises(ConnectionError, cause),
        ):
            job.gemm(out, client=cluster.address.replace("tls", scheme))
    assert not out.exists()


def test_it_is_the_scheduler_that_insists_on_a_certificate(cluster):
    """Dask's client would not even try without one."""
    context = ssl.create_default_context(cadata=dask.config.get("distributed.comm.tls.ca-file"))
    context.check_hostname = False
    greeting = b""
    with (
        context.wrap_socket(socket.create_connection(get_address_host_port(cluster.address), 30)) as line,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        greeting = line.recv(1)
    assert not greeting


def test_a_bad_scheduler_file_is_named(tmp_path):
    def run(file, **options):
        dcgemm.gemm([[1]], [[1]], scheduler_file=file, timeout=0, **options)

    (other := tmp_path / "other.json").write_text("[1]")
    with raises(FileNotFoundError, "no scheduler has written .*absent"):
        run(tmp_path / "absent")
    with raises(ValueError, "other.json: it names no scheduler"):
        run(other)
    with raises(ValueError, "Is a directory"):
        run(tmp_path)
    with raises(ValueError, "scheduler_file cannot be given with"):
        run(other, threads=1)


@contextlib.contextmanager
def hosts(count):
    """Network namespaces at 192.0.2.1 and up, with a bridge in the first. Gives the way into each."""
    names = [f"dcgemm-{uuid.uuid4().hex[:8]}" for _ in range(count)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    with contextlib.ExitStack() as stack:
        for number, name in enumerate(names, 1):
            try:
                ip(f"netns add {name}")
            except (FileNotFoundError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need root and iproute2")
            stack.callback(ip, f"netns delete {name}")
            if number == 1:
                ip(f"-n {name} link add wire type bridge")
            else:
                ip(f"-n {names[0]} link add port{number} up master wire type veth peer wire netns {name}")
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [("ip", "netns", "exec", name) for name in names]


def test_workers_on_separate_hosts_share_a_product_and_the_doctor_finds_a_disk_that_they_do_not(
    job, tmp_path, out
):
    make_tls(settings := tmp_path / "tls.yaml")
    (local := tmp_path / "local").mkdir()
    file, own_disk = tmp_path / "scheduler.json", ("sh", "-c", 'mount -t tmpfs own "$0" && exec "$@"', local)

    def run(*arguments):
        command = [*head, sys.executable, "-m", "dcgemm", *arguments, "--scheduler-file", file, "--json"]
        environment = os.environ | {"DASK_CONFIG": str(settings)}
        return json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE).stdout)

    with (
        hosts(3) as (head, first, second),
        daemon("scheduler", settings, file, "--protocol", "tls", "--host", "192.0.2.1", inside=head),
        daemon("worker", settings, file, *WORKER, inside=first),
        daemon("worker", settings, file, *WORKER, inside=second + own_disk),
    ):
        wait_until(file.exists)
        workers = run("doctor", local, "--workers", "2")["workers"]
        seen = {worker["address"].rpartition(":")[0]: worker["can_read"] for worker in workers}
        assert seen == {"tls://192.0.2.2": True, "tls://192.0.2.3": False}
        assert run("gemm", job.a, job.b, out, "--chunks", "128", "--memory", "8MiB")["workers"] == 2
    job.check(values_at(out))


# The doctor


def test_the_doctor_describes_each_worker_and_leaves_a_folder_as_it_was(doctor, cluster, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    status, workers, _ = doctor(tmp_path)
    assert (status, [worker["address"] for worker in workers]) == (0, cluster.workers)
    expected = {
        "version": dcgemm.__version__,
        "threads": 1,
        "cores": dask.system.CPU_COUNT,
        "vector_bits": 8 * host_target().vector_bytes,
        "memory_limit": 1 << 30,
        "budget": budget_within(1 << 30),
        "can_read": True,
        "can_write": True,
    }
    for worker in workers:
        assert expected.items() <= worker.items()
        assert min(worker["read_rate"], worker["write_rate"]) > 0
    assert snapshot(tmp_path) == {"notes.txt": b"mine"}


def test_the_doctor_only_reads_an_array(doctor, job, tmp_path):
    np.save(tmp_path / "a.npy", job.values[0])
    shutil.copytree(job.a, tmp_path / "a")
    for path in (tmp_path / "a.npy", tmp_path / "a"):
        times = tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns
        status, workers, _ = doctor(path)
        assert (status, [(w["read_rate"] > 0, w["can_write"]) for w in workers]) == (0, [(True, None)] * 2)
        assert (tmp_path.stat().st_mtime_ns, path.stat().st_mtime_ns) == times


def test_the_doctor_refuses_a_path_that_it_cannot_try(doctor, job, tmp_path, out):
    with cut_off():
        job.gemm(out)
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for name, cause in {"absent": "no folder", "notes.txt": "neither", "out": "never finished"}.items():
        status, _, message = doctor(tmp_path / name)
        assert (status, cause in message) == (2, True)
    assert snapshot(tmp_path) == before


def test_the_doctor_finds_a_worker_that_cannot_write(doctor, cluster, tmp_path):
    limit, only = resource.RLIMIT_FSIZE, cluster.workers[:1]
    usual = resource.getrlimit(limit)
    cluster.client.run(lambda: resource.setrlimit(limit, (2 << 20, usual[1])), workers=only)
    try:
        status, workers, message = doctor(tmp_path)
    finally:
        cluster.client.run(lambda: resource.setrlimit(limit, usual), workers=only)
    assert (status, [(w["can_read"], w["can_write"]) for w in workers]) == (1, [(True, False), (True, True)])
    assert re.search(f"{only[0]}: writing .*File too large", message)
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(
    ("module", "problem"),
    [(None, "it lacks dcgemm"), (SimpleNamespace(__version__="0.0.1"), "it has dcgemm 0.0.1")],
)
def test_the_doctor_finds_a_worker_without_this_dcgemm(doctor, cluster, module, problem):
    cluster.client.run(
        lambda: sys.modules.update(real=__import__("dcgemm"), dcgemm=module), workers=cluster.workers[:1]
    )
    try:
        status, (odd, sound), message = doctor()
    finally:
        cluster.client.run(
            lambda: sys.modules.update(dcgemm=sys.modules.pop("real")), workers=cluster.workers[:1]
        )
    assert (status, sound["problem"], sound["threads"]) == (1, None, 1)
    assert f"{odd['address']}: {problem}" in message


def test_the_doctor_does_not_wait_for_a_frozen_or_absent_worker(doctor, cluster, tmp_path):
    process = psutil.Process(cluster.client.run(os.getpid)[cluster.workers[0]])
    process.suspend()
    try:
        status, (frozen, sound), message = doctor(tmp_path, "--timeout", 1, "--workers", 3)
    finally:
        process.resume()
    assert (status, frozen["problem"], sound["version"]) == (
        1,
        "it did not answer in 1 s",
        dcgemm.__version__,
    )
    assert "2 of 3 workers came" in message
    assert snapshot(tmp_path) == {}


def test_the_doctor_does_not_wait_for_a_store_that_hangs(doctor, job, tmp_path):
    chunk = shutil.copytree(job.a, tmp_path / "a") / "c/0/0"
    chunk.unlink()
    os.mkfifo(chunk)
    status, workers, _ = doctor(tmp_path / "a", "--timeout", 1)
    os.close(os.open(chunk, os.O_RDWR))  # lets the workers' threads go
    assert (status, {worker["problem"] for worker in workers}) == (
        1,
        {"it did not finish with the store in 1 s"},
    )


def test_a_worker_that_wakes_after_the_doctor_has_left_writes_nothing(tmp_path):
    with trial_of(str(tmp_path), Options()) as trial:
        pass
    with raises(OSError, "does not see"):
        trial.run(Access())
    assert snapshot(tmp_path) == {}


def test_the_doctor_prints_a_table_for_this_machine(tmp_path, capsys):
    assert main(["doctor", str(tmp_path), "--threads", "2"]) == 0
    heading, row = (re.split("  +", line) for line in capsys.readouterr().out.splitlines()[1:])
    cells = dict(zip(heading, row, strict=True))
    assert (cells["dcgemm"], cells["threads"], cells["write"][-4:]) == (dcgemm.__version__, "2", "MB/s")


def test_the_doctor_names_the_gpu(capsys):
    name = gpu().name
    assert main(["doctor", "--threads", "2"]) == 0
    assert name in capsys.readouterr().out


# The files


def test_no_file_publishes_a_scheduler_without_tls():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}
    assert "--protocol tls" in services["scheduler"]["command"]

    scheduler = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())["spec"]["cluster"]["spec"][
        "scheduler"
    ]
    assert "--protocol tls --dashboard-address 127.0.0.1:" in " ".join(
        scheduler["spec"]["containers"][0]["command"]
    )
    assert scheduler["service"]["type"] == "ClusterIP"


def test_the_manifest_waits_for_its_workers_with_flags_that_exist():
    spec = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())["spec"]
    containers = spec["job"]["spec"]["initContainers"] + spec["job"]["spec"]["containers"]
    doctor, _ = (build_parser().parse_args(each["command"][1:] + each["args"]) for each in containers)
    assert doctor.workers == spec["cluster"]["spec"]["worker"]["replicas"]
