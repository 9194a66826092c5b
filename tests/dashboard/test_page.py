"""The live page, its JSON and its metrics, on real schedulers; and the report, offline."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest
from distributed import Client
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import dcgemm
from dcgemm.dashboard.page import render
from dcgemm.dashboard.publishing import SchedulerPublisher
from dcgemm.dashboard.serving import MOST_JOBS
from dcgemm.runtime.dask.health import WorkerHealth
from tests.browser import chromium, visiting
from tests.clusters import wait_until
from tests.mishaps import CHUNK, Hold, Patches, held_in_background, held_process
from tests.oracle import random
from tests.states import a_million_blocks

DEPLOY = Path(__file__).parents[2] / "deploy"
HOSTILE = "<img src=x onerror=alert(1)>\"'\\ ${x} <!--<script>"


@contextlib.contextmanager
def cluster(folder, *flags, before="pass"):
    """A client of a scheduler that first runs `before`, and of one worker."""
    file = folder / "scheduler.json"
    common = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file
    with contextlib.ExitStack() as stack:

        def start(role, first, *arguments):
            code = f"import sys; {first}; from distributed.cli.dask_{role} import main; main()"
            command = [sys.executable, "-c", code, *common, *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[2]))
            stack.callback(process.kill)
            return psutil.Process(process.pid)

        scheduler = start("scheduler", before, "--port", "0", *flags)
        start("worker", "pass", "--no-nanny", "--no-dashboard", "--nthreads", "1")
        client = stack.enter_context(Client(scheduler_file=file, set_as_default=False))
        client.wait_for_workers(1)
        site = f"http://127.0.0.1:{client.scheduler_info()['services']['dashboard']}"
        yield SimpleNamespace(client=client, scheduler=scheduler, site=site)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), "--dashboard-prefix", "behind/proxy") as started:
        started.site += "/behind/proxy"
        yield started


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def jobs(dask):
    return json.load(urlopen(f"{dask.site}/dcgemm.json"))["jobs"]


def metrics(dask, job):
    families = text_string_to_metric_families(urlopen(f"{dask.site}/metrics").read().decode())
    return {s.name: s for family in families for s in family.samples if s.labels.get("id") == job["id"]}


def picture(page):
    return page.locator("#map").evaluate("canvas => canvas.toDataURL()")


def test_the_page_follows_a_job_and_its_report_opens_offline(dask, browser, tmp_path, caplog):
    job = Patches(tmp_path, rows=2048)
    hold, report, out = (
        Hold(tmp_path / "hold", CHUNK, after=30),
        tmp_path / "run.html",
        tmp_path / HOSTILE / "script>",
    )
    out.parent.mkdir()
    caplog.set_level("INFO", "dcgemm.page")

    def call():
        return job.gemm(out, client=dask.client, report=report, run_id=f"</script>{HOSTILE}")

    with held_in_background(hold, call, dask.client) as running:
        wait_until(lambda: caplog.messages)
        assert caplog.messages == [f"watch it at {dask.site}/dcgemm"]
        with visiting(browser, f"{dask.site}/dcgemm") as page:
            expect(page.locator("#title")).to_have_text(f"gemm → {out} (</script>{HOSTILE})")
            expect(page.locator("#state")).to_have_text("running: multiply")
            expect(page.locator("#done")).to_have_text(re.compile(r"^\d\d% done"))
            expect(page.locator("#left")).to_contain_text("left")
            expect(page.locator(".written .value")).to_have_text(re.compile(r"^[1-7]\.\d\d MiB"))
            expect(page.locator("#limit")).to_contain_text("Limited by storage")  # the held write
            part_way = picture(page)

            hold.open_up()
            expect(page.locator("#state")).to_have_text("finished")
            expect(page.locator(".written .value")).to_have_text("8.00 MiB")
            assert picture(page) != part_way
            fills = page.locator("#timeline path").evaluate_all(
                "all => all.map(p => getComputedStyle(p).fill)"
            )
            assert len(set(fills)) == 3
            last = picture(page), page.locator("#job").inner_text()
    job.check(running.result())

    with visiting(browser, report.as_uri(), offline=True) as page:
        expect(page.locator("#notice")).to_contain_text("Report of a job")
        assert page.locator("#job").inner_text() == last[1]
        page.locator("#map").hover(position={"x": 200, "y": 20})
        expect(page.locator("#tip")).to_have_text(re.compile(r"^\[\d+:\d+, \d+:\d+\]\s+stored, worker 1$"))


def test_dasks_navigation_links_to_the_page_once(dask, job, tmp_path):
    for name in "ab":
        job.gemm(tmp_path / name, client=dask.client)
    assert urlopen(f"{dask.site}/status").read().decode().count('<a href="dcgemm">') == 1


def test_the_metrics_are_the_figures_of_the_json(dask, job, tmp_path):
    out = tmp_path / f"{HOSTILE}\n\udcff"
    report = job.gemm(out, client=dask.client).report
    samples = metrics(dask, newest := jobs(dask)[0])
    assert samples["dcgemm_job_info"].labels["out"] == f"{tmp_path}/{HOSTILE}\n\\udcff"
    assert samples["dcgemm_flops_total"].value == report.flops
    assert samples["dcgemm_read_bytes_total"].value == newest["bytes_read"] == report.bytes_read
    assert samples["dcgemm_occupancy_ratio"].value == newest["occupancy"] > 0
    assert samples["dcgemm_limit_info"].labels["cause"] == newest["limit"]["cause"]


def test_two_jobs_show_at_once_and_one_whose_client_is_killed_is_lost(dask, browser, job, tmp_path):
    hold, address = Hold(tmp_path / "hold", "/doomed/.*/records/"), dask.client.scheduler.address
    dask.client.run(hold.install)
    with held_process(hold, job.command(tmp_path / "doomed", "--scheduler", address)) as process:
        assert process.stderr.readline() == f"dcgemm: watch it at {dask.site}/dcgemm\n"
        job.check(job.gemm(tmp_path / "spared", client=dask.client))
        assert [shown["state"] for shown in jobs(dask)[:2]] == ["finished", "running"]
        with visiting(browser, f"{dask.site}/dcgemm") as page:
            expect(page.locator("#title")).to_contain_text("doomed")
            page.locator("#jobs a", has_text="spared").click()
            expect(page.locator("#title")).to_contain_text("spared")
            process.kill()
            page.locator("#jobs a", has_text="doomed").click()
            expect(page.locator("#state")).to_have_text("lost")


def test_a_frozen_scheduler_holds_up_no_update_and_its_list_is_bounded(dask, job, out):
    job.gemm(out, client=dask.client)
    publisher, example = SchedulerPublisher(WorkerHealth(dask.client)), jobs(dask)[0]
    publisher.close(example | {"id": "long", "state": "running"})
    dask.scheduler.suspend()
    try:
        began = time.monotonic()
        for number in range(100):
            publisher.offer(example | {"id": f"dropped {number}"})
        publisher.close(example)
        assert time.monotonic() - began < 15  # sooner than the job gives the scheduler up
    finally:
        dask.scheduler.resume()
    for number in range(MOST_JOBS):
        publisher.close(example | {"id": str(number)})
    assert len(jobs(dask)) == MOST_JOBS
    assert "long" in [shown["id"] for shown in jobs(dask)]


def test_a_scheduler_with_another_format_is_told_nothing(dask, job, out, monkeypatch):
    monkeypatch.setattr("dcgemm.dashboard.publishing.VERSION", 2)
    job.check(job.gemm(out, client=dask.client))
    assert str(out) not in [shown["out"] for shown in jobs(dask)]


def test_a_job_runs_on_a_scheduler_without_dcgemm(job, tmp_path, out, caplog):
    caplog.set_level("INFO", "dcgemm.page")
    with cluster(tmp_path, "--no-dashboard", before="sys.modules['dcgemm'] = None") as bare:
        job.check(
            job.gemm(out, client=bare.client, verify=True, memory="12MiB", report=tmp_path / "run.html")
        )
        with pytest.raises(HTTPError, match="404"):
            jobs(bare)
    assert "no live page" in caplog.text
    assert '"state": "finished"' in (tmp_path / "run.html").read_text()


def test_a_scheduler_from_deploy_has_the_page_before_its_first_job(browser, tmp_path):
    for name in "compose.yaml", "kubernetes.yaml", "slurm/dcgemm.sbatch", "slurm/jobqueue.py":
        assert re.search(r"preload\W+dcgemm\.dashboard\.serving", (DEPLOY / name).read_text())
    with cluster(tmp_path, "--preload", "dcgemm.dashboard.serving") as fresh:
        assert urlopen(f"{fresh.site}/dcgemm/").url == f"{fresh.site}/dcgemm"
        with visiting(browser, f"{fresh.site}/dcgemm") as page:
            expect(page.locator("#notice")).to_have_text("There is no job yet.")


def test_the_grafana_dashboard_uses_metrics_and_labels_that_are_exported(dask, job, out):
    job.gemm(out, client=dask.client)
    figures = metrics(dask, jobs(dask)[0])
    families = text_string_to_metric_families(urlopen(f"{dask.site}/metrics").read().decode())
    exported = {family.name + "_total" * (family.type == "counter") for family in families}
    targets = [
        x for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"] for x in panel["targets"]
    ]
    assert targets
    for target in targets:
        [name] = re.findall(r"dcgemm_\w+", target["expr"])
        assert name in exported
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(
            figures[name].labels if name in figures else ["id"]
        )


@pytest.mark.parametrize(
    ("ending", "state", "done"),
    [
        ("success", "finished", "100% done"),
        ("failure", "failed", r"\d+% kept; the same command resumes"),
        (signal.SIGINT, "interrupted", r"\d+% kept; the same command resumes"),
        (signal.SIGKILL, "lost", r"at most \d+% kept; the same command resumes"),
    ],
)
def test_the_page_follows_a_command_to_its_end(browser, job, out, tmp_path, ending, state, done):
    hold = Hold(tmp_path / "hold", CHUNK, after=8)
    with held_process(hold, job.command(out)) as process:
        address = process.stderr.readline().split()[-1]
        with visiting(browser, address, outlives_server=True) as page:
            expect(page.locator("#state")).to_have_text("running: multiply")
            if ending == "failure":
                shutil.rmtree(out / ".dcgemm/lease")
            if isinstance(ending, str):
                hold.open_up()
            else:
                process.send_signal(ending)
            expect(page.locator("#notice")).to_contain_text("The process has ended")
            expect(page.locator("#state")).to_have_text(state)
            expect(page.locator("#done")).to_have_text(re.compile(done))
            assert ("without a word" in page.locator("#error").inner_text()) == (state == "lost")


_LUMINANCES = """(badge) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const [card, own] = [badge.closest("section"), badge].map((x) => getComputedStyle(x));
  return [[card.backgroundColor, own.backgroundColor], [own.color]].map((layers) => {
    for (pen.fillStyle of layers) pen.fillRect(0, 0, 1, 1);
    const light = [...pen.getImageData(0, 0, 1, 1).data].map((x) => ((x / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * light[0] + 0.7152 * light[1] + 0.0722 * light[2];
  });
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_narrow_window_shows_everything_with_enough_contrast(browser, out, tmp_path, scheme):
    dcgemm.herk(random((512, 64)), out, chunks=128, memory="8MiB", threads=2, report=tmp_path / "run.html")
    window = {"viewport": {"width": 375, "height": 700}, "color_scheme": scheme}
    with visiting(browser, (tmp_path / "run.html").as_uri(), **window) as page:
        expect(page.locator("#map-note")).to_contain_text("one triangle")
        expect(page.locator("#map-scale")).to_have_text(re.compile(r"\d+ computed, in \d+ cells"))
        expect(page.locator(".speed")).to_contain_text("of a peak of")
        too_wide = (
            "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.outerHTML.slice(0, 60))"
        )
        assert page.locator("html, section, pre, .scrolling, #figures > div").evaluate_all(too_wide) == []
        for state in "running", "finished", "failed", "planned":
            page.locator("#job").evaluate("(job, state) => (job.className = state)", state)
            darker, lighter = sorted(page.locator("#state").evaluate(_LUMINANCES))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_the_page_draws_a_million_blocks(browser, tmp_path):
    plan, state = a_million_blocks(tmp_path, shares=1000)
    (report := tmp_path / "run.html").write_text(render(state), "utf-8")
    with visiting(browser, report.as_uri(), viewport={"width": 400, "height": 800}) as page:
        expect(page.locator("#map-scale")).to_contain_text(f"{plan.blocks:,} in ")
        assert page.evaluate("document.documentElement.scrollWidth") == 400
