"""deploy/slurm on a real Slurm: `deploy/slurm/one-node.sh pytest -n0 tests/test_slurm.py`, as root."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import zarr

from dcgemm.core.resources import budget_within
from tests.clusters import wait_until
from tests.mishaps import assert_does_not_open, records
from tests.oracle import assert_product, random, stored

pytestmark = pytest.mark.skipif(
    "DCGEMM_TRIAL_SLURM" not in os.environ, reason="needs deploy/slurm/one-node.sh"
)

SCRIPTS = Path(__file__).resolve().parents[2] / "deploy" / "slurm"
OUT = Path("""C "1" $HOME's *.zarr""")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Stores A.zarr and B.zarr in the working folder, and checks rows from each block of their product."""
    (folder := tmp_path / "a user's folder").mkdir()
    monkeypatch.chdir(folder)
    a, b = random((6144, 2048), seed=1), random((2048, 4096), seed=2)
    for name, values in {"A.zarr": a, "B.zarr": b}.items():
        stored(name, values, chunks=(512, 512), compressors=None)

    def check():
        assert_product(zarr.open_array(OUT)[::127], a[::127], b)
        assert not list(folder.glob(".d*")), "a key was left behind"

    yield check
    slurm("scancel", "--me")


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def submit(*request, arguments=("gemm", "A.zarr", "B.zarr", OUT, "--verify", "--json")):
    tasks = "--ntasks-per-node=2", "--cpus-per-task=1"
    return slurm(
        "sbatch", "--parsable", "--output=log", *tasks, *request, SCRIPTS / "dcgemm.sbatch", *arguments
    )


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_for(job, *states):
    while field(job, "JobState") not in (*states, "FAILED", "COMPLETED"):
        time.sleep(0.5)
    assert field(job, "JobState") in states, Path("log").read_text()


@pytest.mark.parametrize(
    "requeue",
    [("scontrol", "requeue"), ("scancel", "--batch", "--signal=USR1")],
    ids=["by Slurm", "out of time"],
)
def test_the_batch_script_resumes_after_a_requeue(check, requeue):
    job = submit("--mem=2G")
    wait_until(lambda: records(OUT))
    slurm(*requeue, job)
    wait_for(job, "PENDING")
    assert_does_not_open(OUT)
    wait_for(job, "COMPLETED")
    print(log := Path("log").read_text())
    report = json.loads(re.search(r"^\{.*", log, re.MULTILINE)[0])
    assert field(job, "Restarts") == "1"
    assert 0 < report["flops_resumed"] < report["flops"]
    assert (
        len(re.findall(rf"^tls://.* 512.00 MiB +{budget_within(512 << 20) / 2**20:.2f} MiB", log, re.M)) == 4
    )
    check()


@pytest.mark.parametrize(
    ("memory", "said"), [("0", "1.50 GiB .*no Zarr array"), ("1G", "Ask for --mem=1824M")]
)
def test_a_mistake_fails_the_job_with_its_cause(tmp_path, monkeypatch, memory, said):
    monkeypatch.chdir(tmp_path)
    wait_for(job := submit(f"--mem={memory}", arguments=["herk", "absent", "out"]), "FAILED")
    assert field(job, "ExitCode") == "2:0"
    assert re.search(said, Path("log").read_text(), re.DOTALL)
    assert not list(tmp_path.glob(".*"))


def test_the_jobqueue_example_outlives_a_requeue_of_all_its_workers(check):
    pytest.importorskip("dask_jobqueue")
    request = "--jobs", "2", "--cores", "1", "--memory", "512MiB"
    with subprocess.Popen(
        [sys.executable, SCRIPTS / "jobqueue.py", "A.zarr", "B.zarr", OUT, *request]
    ) as run:
        wait_until(lambda: records(OUT))
        jobs = slurm("squeue", "--noheader", "--format=%i").split()
        slurm("scontrol", "requeue", ",".join(jobs))
        for job in jobs:
            wait_for(job, "PENDING")
        assert_does_not_open(OUT)
    assert (run.returncode, [field(job, "Restarts") for job in jobs]) == (0, ["1", "1"])
    check()
