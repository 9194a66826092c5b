"""What a job tells of itself: its report file, its logs, and their bounds."""

import dataclasses
import errno
import functools
import http.server
import json
import re
import threading
from collections import Counter
from html.parser import HTMLParser
from unittest import mock
from urllib.request import urlopen

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import dcgemm
from dcgemm.cli.main import main
from dcgemm.dashboard.blocks import MOST_CELLS, State
from dcgemm.dashboard.limit import find_limit
from dcgemm.dashboard.logs import JobLog
from dcgemm.dashboard.state import JobState
from dcgemm.dashboard.timeline import BINS, Timeline
from dcgemm.workflows import correlate
from tests.mishaps import CHUNK, before_writes, cut_off
from tests.oracle import raises, random
from tests.states import a_million_blocks


@pytest.fixture
def report(tmp_path):
    return tmp_path / "run.html"


@pytest.fixture
def logged(caplog):
    caplog.set_level("DEBUG", "dcgemm")
    return caplog


def reported(report):
    given = json.loads(re.search(r'<script id="given"[^>]*>(.*?)</script>', report.read_text())[1])
    assert given["version"] == 1
    return given["jobs"][0]


def area(job, state):
    """The share of the output whose cells are in this state."""
    shown = job["detail"]["map"]
    sizes = functools.reduce(np.multiply.outer, map(np.diff, shown["edges"])).ravel()
    return sizes[np.array(shown["state"]) == state].sum() / sizes.sum()


# Reports


def test_the_report_file_agrees_with_the_report(job, out, report):
    figures, shown = job.gemm(out, report=report).report.to_dict(), reported(report)
    same = "flops", "bytes_read", "bytes_written", "blocks", "tasks", "workers", "occupancy", "seconds"
    assert [shown[key] for key in same] == [figures[key] for key in same]
    assert (shown["state"], shown["out"], shown["operands"]["a"]) == ("finished", str(out), str(job.a))
    assert (shown["flops_computed"], shown["memory_budget"]) == (figures["flops"], 8 << 20)
    assert len(shown["detail"]["map"]["state"]) == figures["blocks"]
    assert area(shown, State.STORED) == 1
    for stream in ("pad", "product", "combine"):
        assert shown["stream_seconds"][stream] == pytest.approx(figures[f"{stream}_seconds"])
        assert stream in shown["detail"]["timeline"]["lanes"]


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        ("herk", [(400, 16)]),
        ("gemm", [(5, 3, 90, 8), (3, 8, 90)]),
        ("gemm", [(8, 40_000), (40_000, 8)]),
        ("gemm", [(9, 0), (0, 9)]),
    ],
)
def test_each_kind_of_product_fills_its_map(operation, shapes, out, report):
    getattr(dcgemm, operation)(*map(random, shapes), out, memory="8MiB", threads=2, report=report)
    assert area(reported(report), State.STORED) == 1
    assert set(reported(report)["detail"]["map"]["percent"]) == {100}


def test_a_report_follows_a_failure_a_resume_and_a_call_with_nothing_to_do(job, out, report):
    with cut_off(CHUNK, after=12):
        job.gemm(out, report=report)
    failed = reported(report)
    assert (failed["state"], "cut off" in failed["error"]) == ("failed", True)
    assert 0 < area(failed, State.STORED) <= failed["progress"] <= 12 / 16
    assert (area(failed, State.COMPUTING), failed["resumes"]) == (0, True)

    figures, resumed = job.gemm(out, report=report, verify=True, memory="12MiB").report, reported(report)
    assert failed["progress"] <= area(resumed, State.RESUMED) == figures.flops_resumed / figures.flops
    assert area(resumed, State.RESUMED) + area(resumed, State.STORED) == 1
    assert {"recheck", "verify"} < resumed["detail"]["timeline"]["lanes"].keys()
    assert resumed["bytes_read"] == figures.bytes_read

    job.gemm(out, report=report)
    assert reported(report) == resumed
    job.gemm(out, report=(other := report.with_stem("other")))
    assert (area(reported(other), State.RESUMED), reported(other)["tasks"]) == (1, 0)


def test_nothing_is_kept_of_a_job_that_cannot_resume(job, out, report):
    with cut_off(CHUNK, after=12):
        dcgemm.gemm(
            da.from_array(job.values[0]), job.b, out, chunks=128, memory="8MiB", threads=2, report=report
        )
    assert (reported(report)["progress"], reported(report)["resumes"]) == (0, False)


@pytest.mark.parametrize("flags", [["--op-a", "X"], ["--a-slice", "?"], ["--method", "5m"], ["--alpha", "2"]])
def test_a_refused_command_says_so_in_its_report_and_the_earlier_one_is_moved_aside(job, out, report, flags):
    command = list(map(str, job.command(out, "--report", report)))
    assert main(command) == 0
    earlier = reported(report)
    for _ in range(2):
        assert main(command + flags) == 2
        assert (reported(report)["state"], bool(reported(report)["error"])) == ("failed", True)
        assert reported(report.with_name("run.earlier.html")) == earlier


def test_a_workflow_is_one_job_with_its_steps(out, report):
    outcome = correlate.run(random((64, 3)), out, exclude=[1], report=report)
    shown = reported(report)
    assert (shown["operation"], shown["progress"]) == ("correlate", 1)
    assert [step["name"] for step in shown["steps"]] == [
        "work/weight",
        "work/means",
        "weight",
        "vis",
        "start",
    ]
    assert shown["flops"] == sum(step.flops for step in outcome.reports.values())
    with cut_off("/vis/c/"):
        correlate.run(random((64, 3)), out, exclude=[1], report=report, overwrite=True)
    assert [step["progress"] for step in reported(report)["steps"]] == [1, 1, 1, 0, 0]
    assert 0 < reported(report)["progress"] < 1


def test_a_transposition_has_progress_a_map_and_a_lane(out, report):
    transpose = functools.partial(dcgemm.transpose, random((1024, 1024)), chunks=64, threads=2, report=report)
    with cut_off(CHUNK, after=224):
        transpose(out)
    failed = reported(report)
    assert 0 < area(failed, State.STORED) == pytest.approx(failed["progress"])
    transpose(out)
    assert area(reported(report), State.RESUMED) >= area(failed, State.STORED)
    assert set(reported(report)["detail"]["map"]["percent"]) == {100}
    transpose(None, chunks=None)
    assert (reported(report)["flops"], area(reported(report), State.STORED)) == (0, 1)
    assert "transpose" in reported(report)["detail"]["timeline"]["lanes"]


def test_a_sparse_product_counts_its_flops(out, report):
    matrix = scipy.sparse.random_array((300, 200), density=0.1, format="csr", rng=0)
    flops = dcgemm.gemm(matrix, random((200, 4)), out, threads=2, report=report).report.flops
    assert reported(report)["flops_computed"] == pytest.approx(flops, rel=0.01) != 0
    assert (reported(report)["detail"]["map"]["of"], area(reported(report), State.STORED)) == ("tasks", 1)


def test_a_check_that_fails_is_reported_as_failed(report):
    verdict = dcgemm.verify([[2.0]], [[3.0]], [[7.0]], threads=2, report=report)
    assert (reported(report)["state"], reported(report)["verification"]) == ("failed", str(verdict))


def test_a_dry_run_reports_its_plan(job, out, report):
    plan = job.gemm(out, report=report, dry_run=True).plan
    assert (reported(report)["state"], reported(report)["detail"]["plan"]) == ("planned", repr(plan))
    assert not out.exists()


@pytest.mark.parametrize(
    "name", ["A.npy", "absent/run.html", "folder.html", "file/run.html", "s3://b/r.html"]
)
def test_a_report_that_cannot_be_written_is_refused_first(job, out, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "file").touch()
    with raises(ValueError, "report"):
        job.gemm(out, report=name)
    assert not out.exists()


def test_credentials_are_in_neither_report_nor_log(job, report, logged):
    serve = functools.partial(http.server.SimpleHTTPRequestHandler, directory=job.a.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            place = f"127.0.0.1:{server.server_port}/a"
            dcgemm.gemm(f"http://me:sesame@{place}", job.b, report=report, threads=2)
        finally:
            server.shutdown()
    assert reported(report)["operands"]["a"] == f"http://{place}"
    assert "sesame" not in report.read_text() + logged.text


def test_retries_are_counted(job, out, report):
    failures = [OSError(errno.EIO, "a hiccup")] * 3

    def fail(_):
        if failures:
            raise failures.pop()

    with before_writes(CHUNK, fail):
        job.check(job.gemm(out, report=report))
    assert reported(report)["storage_retries"] == 3


# What limits a job


@pytest.mark.parametrize(
    ("on_cores", "running", "cause", "advice"),
    [
        ({"product": 180, "pad": 15}, {"product": 195, "pad": 30}, "arithmetic", "more cores"),
        ({"product": 80, "pad": 10}, {"product": 195, "pad": 30}, "arithmetic", "what else runs"),
        ({"product": 2, "device": 95}, {"product": 200, "pad": 90}, "arithmetic", "GPUs"),
        ({"product": 70, "pad": 125}, {"product": 160, "pad": 190}, "storage", "codec"),
        ({"product": 40, "pad": 5}, {"product": 40, "pad": 300}, "storage", "faster store"),
        ({"product": 30, "pad": 10}, {"product": 30, "pad": 10}, "scheduler", "larger tasks"),
        ({"copy": 190}, {"copy": 200}, "storage", "more cores"),
    ],
)
def test_the_limit_of_two_slots_over_a_hundred_seconds(on_cores, running, cause, advice):
    totals = Counter(on_cores | {f"running {stream}": wall for stream, wall in running.items()})
    moving = min(100, running.get("pad") or running["copy"])
    totals.update(clock=100, slots=200, computing=running.get("product", 0), moving=moving)
    limit = find_limit(totals)
    assert (limit.cause, advice in limit.sentence) == (cause, True)


# Bounds


def test_a_timeline_keeps_its_size_and_its_area():
    timeline, spans = Timeline(), np.sort(np.random.default_rng(0).uniform(0, 1e6, (300, 2)))
    for start, stop in spans[np.argsort(spans[:, 1])]:
        timeline.add("pad", start, stop, 2)
    shown = timeline.to_dict(2**20 * 15 / 8, ended=True)
    assert len(shown["lanes"]["pad"]) == BINS
    assert sum(shown["lanes"]["pad"]) * shown["step"] == pytest.approx(2 * np.diff(spans).sum(), rel=1e-4)


def test_a_million_blocks_and_hundreds_of_workers_take_little_room(tmp_path):
    plan, job = a_million_blocks(tmp_path, shares=3000)
    assert plan.blocks > 1e6
    assert len(job["detail"]["map"]["state"]) <= MOST_CELLS
    assert len(json.dumps(job)) < 100_000
    assert job["work_retries"] == 300
    assert job["progress"] == pytest.approx(0.9 * 3000 / plan.patches, rel=0.02)
    assert np.mean(job["detail"]["map"]["percent"]) == pytest.approx(100 * job["progress"], rel=0.05)
    assert job["seconds_left"] == pytest.approx((plan.patches - 2700) * 60 / 0.9, rel=0.05)
    assert State.COMPUTING not in job["detail"]["map"]["state"]


# The job comes first


def test_a_monitor_that_breaks_does_not_stop_the_job(job, out, report):
    with (
        mock.patch.object(JobLog, "event", side_effect=RuntimeError("a bug")),
        mock.patch("dcgemm.dashboard.monitor.log") as log,
    ):
        job.check(job.gemm(out, report=report))
    log.exception.assert_called_once()
    assert reported(report)["state"] == "finished"


def test_a_report_that_fails_at_the_end_does_not_fail_the_job(job, out, tmp_path, logged):
    (folder := tmp_path / "reports").mkdir()
    with before_writes(CHUNK, lambda _: folder.exists() and folder.rmdir()):
        job.check(job.gemm(out, report=folder / "run.html"))
    assert "the report was not written" in logged.text


def test_a_brief_job_on_the_embedded_cluster_keeps_no_state(monkeypatch):
    monkeypatch.setattr("dcgemm.dashboard.monitor._BRIEF", 300)
    with mock.patch.object(JobState, "apply") as apply:
        assert dcgemm.gemm([[2j]], [[3]], dtype="complex64", threads=2).array == 6j
    apply.assert_not_called()


# Logs and notebooks


def test_logs_tell_the_jobs_course_and_quote_its_path(job, tmp_path, logged):
    logged.set_level("INFO", "dcgemm")
    job.gemm(tmp_path / "a\x1b[2J\nforged", verify=True, memory="12MiB")
    lines = [record.getMessage() for record in logged.records if record.name == "dcgemm.job"]
    assert all(line.startswith(f"gemm to '{tmp_path}/a\\x1b[2J\\nforged': ") for line in lines)
    told = [re.search(r"': ([a-z ]+)", line)[1].strip() for line in lines]
    assert told == ["planned", "starting to multiply", "starting to verify", "finished after"]


@pytest.mark.parametrize("verbose", [False, True])
def test_the_command_line_prints_the_pages_address(job, out, report, monkeypatch, capsys, verbose):
    monkeypatch.setattr("dcgemm.dashboard.monitor._BRIEF", 0)
    flags = "--json", "--report", report, *["--verbose"] * verbose
    assert main(list(map(str, job.command(out, *flags)))) == 0
    printed = capsys.readouterr()
    assert ("finished after" in printed.err) == verbose
    [address] = re.findall(
        r"dcgemm: watch it at (http://127\.0\.0\.1:\d+/dcgemm)$", printed.err, re.MULTILINE
    )
    live = json.load(urlopen(f"{address}.json"))["jobs"][0]
    assert (live["id"], live["state"]) == (reported(report)["id"], "finished")
    assert live["tasks"] == json.loads(printed.out)["tasks"]


def texts(html):
    found, parser = [], HTMLParser()
    parser.handle_data = found.append
    parser.feed(html)
    return found


def test_a_notebook_shows_plans_and_reports_as_tables(job, out):
    result = job.gemm(out)
    assert texts(result.plan._repr_html_())[1:] == re.split(r"\n|  +", repr(result.plan))
    assert "2.00 MiB" in texts(result.report._repr_html_())
    assert {" (512, 512) complex64", "2.00 MiB", "peak memory"} < set(texts(result._repr_html_()))
    assert job.gemm(None, dry_run=True, chunks=None, memory="32MiB")._repr_html_().count("<table>") == 1
    marked = dataclasses.replace(result.report, without_checksums=("<b>&",))
    assert texts(marked._repr_html_())[-1].endswith("; no checksums in <b>&")
