"""One run at a time writes an output, and one that has been superseded changes nothing."""

import contextlib
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import zarr

import dcgemm
from dcgemm.io.checkpoint import keeper
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.storage.location import Location
from tests.clusters import wait_until
from tests.mishaps import (
    CHUNK,
    METADATA,
    Hold,
    Patches,
    before_writes,
    cut_off,
    held_in_background,
    held_process,
    messages,
    values_at,
)
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)
NOBODY = 2**22 + 1  # no process has such a number


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(keeper, "SILENCE", 0.2)
    monkeypatch.setattr(keeper, "BEAT", 0.05)


def array_files(out):
    return {name: data for name, data in snapshot(out).items() if data and not name.startswith(".dcgemm")}


def test_a_second_run_is_refused_while_the_first_lives(tmp_path, out, monkeypatch):
    monkeypatch.setattr(keeper, "BEAT", 0.05)
    with held_in_background(Hold(tmp_path / "hold"), lambda: dcgemm.gemm(A, B, out)) as first:
        for options in ({}, {"alpha": 2, "overwrite": True}):
            with raises(FileExistsError, rf"another run \(process {os.getpid()} on {socket.gethostname()}\)"):
                dcgemm.gemm(A, B, out, **options)
    assert_product(first.result(), A, B)


def test_of_runs_that_start_together_each_that_returns_has_added_its_part(out, monkeypatch):
    monkeypatch.setattr(keeper, "BEAT", 0.05)
    stored(out, C, chunks=(4, 4))
    start = threading.Barrier(4)

    def attempt(alpha):
        with contextlib.suppress(FileExistsError):
            return dcgemm.gemm(A, B, out, c=out, beta=1, alpha=alpha, run_id=alpha)

    def update(alpha):
        start.wait()
        wait_until(lambda: attempt(alpha))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, [1, 2, 4, 8]))
    assert_product(values_at(out), A, B, alpha=15, c=C, beta=1)


@pytest.mark.parametrize("elsewhere", [{"host": "another-node"}, {"pids": "another container's"}], ids=str)
def test_an_owner_elsewhere_is_not_taken_for_dead_because_its_number_is_free_here(
    tmp_path, out, monkeypatch, elsewhere
):
    monkeypatch.setattr(keeper, "BEAT", 0.05)
    with held_in_background(Hold(tmp_path / "hold"), lambda: dcgemm.gemm(A, B, out)) as first:
        lease = out / ".dcgemm/lease/0"
        moved = json.loads(lease.read_text()) | {"pid": NOBODY} | elsewhere
        (tmp_path / "lease").write_text(json.dumps(moved))
        (tmp_path / "lease").rename(lease)
        with raises(FileExistsError, f"process {NOBODY} "):
            dcgemm.gemm(A, B, out)
    assert_product(first.result(), A, B)


@pytest.mark.parametrize(
    "lease",
    [json.dumps({"token": "0", "host": "another-node", "pids": "", "pid": 1}), ""],
    ids=["whole", "torn"],
)
def test_a_silent_owner_on_another_host_is_outwaited(out, impatient, lease):
    with cut_off(METADATA):
        dcgemm.gemm(A, B, out)
    (out / ".dcgemm/lease").mkdir(exist_ok=True)
    (out / ".dcgemm/lease/7").write_text(lease)
    assert_product(result := dcgemm.gemm(A, B, out), A, B)
    assert result.report.flops_resumed == result.report.flops


def test_the_wait_for_a_silent_owner_is_under_half_a_minute_and_spans_many_beats():
    assert 10 * keeper.BEAT <= keeper.SILENCE < 30


def test_a_frozen_process_is_superseded_and_changes_nothing_when_it_wakes(tmp_path, out, impatient):
    job, hold = Patches(tmp_path), Hold(tmp_path / "hold", CHUNK, after=3)
    with held_process(hold, job.command(out)) as frozen:
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
        job.check(job.gemm(out, alpha=2, overwrite=True), alpha=2)
        finished = array_files(out)
        hold.open_up()
        frozen.send_signal(signal.SIGCONT)
        [message] = messages(frozen.communicate(timeout=60)[1])
    assert (frozen.returncode, "another run has taken it over" in message) == (1, True)
    assert array_files(out) == finished
    assert job.gemm(out, alpha=2).report.tasks == 0


def create(out, late):
    return dcgemm.gemm(A, B, out, chunks=(4, 8), alpha=3 if late else 1, overwrite=True)


def fill(out, late):
    return dcgemm.gemm(A, B, zarr.open_array(out), alpha=3 if late else 1, overwrite=True)


def update(out, late):
    return dcgemm.gemm(A, B, out, c=out, beta=1, run_id=1)


@pytest.mark.parametrize("call", [create, fill, update])
def test_no_write_of_a_superseded_run_lands_though_it_has_looked_at_its_lease(
    tmp_path, impatient, monkeypatch, call
):
    writes, replace = [], os.replace
    stored(tmp_path / "counted", C, chunks=(4, 8))
    with before_writes(r"(?<!\.beat)$", writes.append):
        call(tmp_path / "counted", late=True)
    assert len(writes) >= 5

    for count in range(len(writes)):
        stored(out := tmp_path / f"out{count}", C, chunks=(4, 8))
        monkeypatch.setattr(keeper, "BEAT", 3600)  # so it is silent
        hold = Hold(tmp_path / f"hold{count}", "", after=count)
        with held_in_background(hold, lambda out=out: call(out, late=True)) as late:
            monkeypatch.setattr(keeper, "BEAT", 0.05)
            with mock.patch("os.replace", replace):
                call(out, late=False)
            finished = array_files(out)
        with raises(OSError, "another run"):
            late.result()
        assert array_files(out) == finished
        assert not (out / ".dcgemm/run.json").exists()
        assert_product(values_at(out), A, B, c=C, beta=call is update)


CHANGES = {
    "put": lambda lease: lease.put("c/0", b"late"),
    "delete": lambda lease: lease.delete(["c/0"]),
    "delete_all": lambda lease: lease.delete_all(".dcgemm/work"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_lease_on_a_group_fences_the_changes_to_its_members(out, impatient, monkeypatch, change):
    group = Location.parse(str(out), None)
    monkeypatch.setattr(keeper, "BEAT", 3600)  # so it is silent
    with keeper.held(group) as first:
        late = first.lease.within("x")
        monkeypatch.setattr(keeper, "BEAT", 0.05)
        with keeper.held(group) as second:
            for key in ("c/0", ".dcgemm/work/0"):
                second.lease.within("x").put(key, b"in time")
            before = snapshot(out / "x")
            looks = iter([change != "put"])  # a deletion looks first, and did so just in time
            with (
                mock.patch.object(Lease, "held", lambda lease: lease is late and next(looks, False)),
                raises(OSError, "another run"),
            ):
                CHANGES[change](late)
            assert snapshot(out / "x") == before
            CHANGES[change](second.lease.within("x"))
            assert snapshot(out / "x") != before
