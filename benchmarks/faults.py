"""The fault campaign. Each seed picks a job, and faults that strike it at random moments.

The same call is then repeated until it succeeds. Whatever looks finished, at any point, must be right.
"""

import contextlib
import math
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from benchmarks.cases import Case
from benchmarks.harness import Bench, heading, row
from benchmarks.rig import HANG, Cluster, HangError, as_a_command, end, s3_server, send, spawn
from benchmarks.trials import OUTPUTS, SHAPES, STORES, Trial

RUNS = 200
_RIGS = 3  # side by side, since each spends most of its time waiting
_FAILURES = "wrong results", "other bits", "harmed inputs", "hangs", "errors", "tasks left behind"


class Run:
    """One job, from its first call to the one that succeeds."""

    def __init__(self, trial: Trial, cluster: Cluster, seed: int, log: Path) -> None:
        self.trial, self.cluster, self.random, self.log = trial, cluster, random.Random(seed), log
        self.options: dict[str, Any] = {"memory": trial.case.memory, "verify": self.random.random() < 0.3}
        self.found: Counter[str] = Counter()
        self.frozen: list[BaseProcess] = []
        self.same_plan = True
        self.slowest_stop = 0.0

    def start(self) -> None:
        self.cluster.restore()
        call = partial(self.trial.call, client=self.cluster.address, **self.options)
        self.client = spawn(as_a_command, call, str(self.log))

    def wait(self, process: BaseProcess) -> int:
        process.join(HANG)
        if process.exitcode is None:
            error = self.cluster.hang(client=process)
            end(process)
            raise error
        return process.exitcode

    def finished(self) -> bool:
        values = self.trial.visible()
        if values is None or self.trial.is_untouched(values):
            return False
        self.found["wrong results"] += not self.trial.is_right(values)
        return not self.trial.marker()

    def complete(self) -> None:
        """As a requeued script would. Only an update without a run_id must not be repeated when finished."""
        if not (self.finished() and self.trial.output == "in place"):
            self.start()
            self.rides_out()
        self.thaw()
        self.found["errors"] += not self.finished()

    def rides_out(self) -> None:
        self.found["errors"] += self.wait(self.client) != 0

    def freeze(self, process: BaseProcess) -> None:
        send(process, signal.SIGSTOP)
        self.frozen.append(process)

    def thaw(self) -> None:
        for process in self.frozen:
            send(process, signal.SIGCONT)
        time.sleep(1.5 * bool(self.frozen))  # for their late writes
        self.frozen = []

    def victim(self) -> str:
        # One that is lost before the plan is made gives another plan. A marker may be an earlier call's.
        self.same_plan &= self.trial.is_leased_by(self.client.pid)
        return self.random.choice(sorted(self.cluster.workers))


def kill_client(run: Run) -> None:
    end(run.client)


def stop_client(number: int, run: Run) -> None:
    start = time.monotonic()
    send(run.client, number)
    run.wait(run.client)
    run.slowest_stop = max(run.slowest_stop, time.monotonic() - start)
    with run.cluster.client() as observer:
        while observer.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            if time.monotonic() > start + 10:
                run.found["tasks left behind"] += 1
                break
            time.sleep(0.1)


def kill_scheduler(run: Run) -> None:
    assert run.cluster.scheduler
    end(run.cluster.scheduler)
    run.wait(run.client)


def freeze_scheduler(run: Run) -> None:
    assert run.cluster.scheduler
    send(run.cluster.scheduler, signal.SIGSTOP)
    run.wait(run.client)
    run.cluster.close()


def kill_everything(run: Run) -> None:
    run.client.kill()
    run.cluster.close()
    run.client.join()


def cut_power(run: Run) -> None:
    """Also tears, zeroes or loses a third of the files that were not synced."""
    kill_everything(run)
    marker, trial = run.trial.marker(), run.trial
    if not marker or marker["copying"] or trial.visible() is not None:
        return
    out = f"{trial.root}/{trial.case.name}/out"
    for folder in [f"{out}/.dcgemm/{marker['run']}"] + [f"{out}/c"] * (not trial.updates):
        for path in trial.files.find(folder):
            if run.random.random() < 1 / 3:
                data = trial.files.cat_file(path)
                half = data[: len(data) // 2]
                trial.files.rm_file(path)
                if torn := run.random.choice([half, half.ljust(len(data), b"\0"), b""]):
                    trial.files.pipe_file(path, torn)


def change_budget(run: Run) -> None:
    end(run.client)
    run.options["memory"], run.same_plan = run.random.choice(["20MiB", "32MiB", "64MiB"]), False


def freeze_client(run: Run) -> None:
    """A second run takes over, and the first wakes up after it."""
    first = run.client
    run.freeze(first)
    if run.trial.output == "in place" and not run.trial.marker():  # two calls would rightly apply it twice
        run.thaw()
    else:
        run.start()
        run.rides_out()
        run.thaw()
    run.wait(first)


def kill_worker(run: Run) -> None:
    end(run.cluster.workers.pop(run.victim()))
    if run.random.random() < 0.5:
        run.cluster.add_worker()
    run.rides_out()


def retire_worker(run: Run) -> None:
    name = run.victim()
    with run.cluster.client() as operator:
        operator.retire_workers([name], close_workers=True)
    run.rides_out()
    end(run.cluster.workers.pop(name))


def freeze_worker(run: Run) -> None:
    """For a moment, or until the job is over."""
    run.freeze(run.cluster.workers[run.victim()])
    if run.random.random() < 0.5:
        run.client.join(1)
        run.thaw()
    run.rides_out()
    run.thaw()


# With how often each is picked. Those that have to be waited out are rarer.
FAULTS: dict[str, tuple[Callable[[Run], None], int]] = {
    "client killed": (kill_client, 6),
    "Ctrl-C": (partial(stop_client, signal.SIGINT), 3),
    "SIGTERM": (partial(stop_client, signal.SIGTERM), 3),
    "scheduler killed": (kill_scheduler, 3),
    "everything killed": (kill_everything, 4),
    "power cut": (cut_power, 4),
    "killed, then another budget": (change_budget, 4),
    "worker killed": (kill_worker, 4),
    "worker retired": (retire_worker, 2),
    "worker frozen": (freeze_worker, 2),
    "client frozen": (freeze_client, 1),
    "scheduler frozen": (freeze_scheduler, 1),
}


def campaign(bench: Bench) -> None:
    seeds = [int(name) for name in bench.only if name.isdecimal()] or range(max(RUNS // bench.shrink, 1))
    # Seeds of one job stay together, since they share its undisturbed result.
    jobs = sorted({_job(random.Random(seed)) for seed in seeds}, key=repr)
    rigs = min(_RIGS, math.ceil(len(seeds) / 10))
    dealt = [[s for s in seeds if jobs.index(_job(random.Random(s))) % rigs == rig] for rig in range(rigs)]
    with ProcessPoolExecutor(rigs, multiprocessing.get_context("spawn")) as pool:
        counts, stops = zip(*pool.map(partial(_on_one_rig, bench.folder), dealt), strict=True)
    total = sum(counts, Counter())

    heading("fault", "struck a live job", "of those, while its output was unfinished")
    for fault in FAULTS:
        row(fault, total[fault], total[f"{fault}, midway"])
    print()
    heading(
        "runs", *(f"on {store}" for store in STORES), "compared bit for bit", *_FAILURES, "slowest stop, s"
    )
    row(*(total[key] for key in ("runs", *STORES, "compared", *_FAILURES)), max(stops))
    if any(total[failure] for failure in _FAILURES):
        sys.exit("the campaign found failures")


def _job(pick: random.Random) -> tuple[Case, str, str]:
    return pick.choice(SHAPES), pick.choice(OUTPUTS), pick.choices(STORES, (5, 2, 1))[0]


def _on_one_rig(parent: Path, seeds: list[int]) -> tuple[Counter[str], float]:
    """What happened, and the longest that a signal took to stop a run."""
    folder, total, slowest_stop = Path(tempfile.mkdtemp(dir=parent)), Counter[str](), 0.0
    undisturbed: dict[tuple[Case, str, str], tuple[Any, float]] = {}
    with s3_server() as s3, contextlib.closing(Cluster()) as cluster:
        fsspec.filesystem("s3", **s3).mkdir("campaign")
        for seed in seeds:
            job = case, output, store = _job(pick := random.Random(seed))
            place = ("s3://campaign", s3) if store == "S3" else (str(folder), None)
            trial, log = Trial(*job, *place), folder / f"{seed}.log"
            if job not in undisturbed:
                undisturbed[job] = _undisturbed(Run(trial, cluster, seed, log))
            weights = [weight for _, weight in FAULTS.values()]
            faults = pick.choices(list(FAULTS), weights, k=pick.randint(1, 4))
            run, (expected, seconds) = Run(trial, cluster, seed, log), undisturbed[job]
            while not (hits := _disturbed(run, faults, expected, seconds)) and not +run.found:
                undisturbed[job] = expected, (seconds := 0.7 * seconds)  # it was over before the first fault
            struck = [fault for fault, _ in hits]
            total.update([*struck, *(f"{fault}, midway" for fault, midway in hits if midway), "runs", store])
            total.update(run.found + Counter(compared=run.same_plan))
            slowest_stop = max(slowest_stop, run.slowest_stop)
            outcome = f"{dict(+run.found)}\n{log.read_text()}" if +run.found else "ok"
            print(f"{seed}: {case.name}, {output}, {store}, {struck}: {outcome}", file=sys.stderr, flush=True)
    return total, slowest_stop


def _undisturbed(run: Run) -> tuple[Any, float]:
    """The result, and the seconds that it takes."""
    run.trial.prepare()
    run.start()
    start = time.monotonic()
    assert run.wait(run.client) == 0, run.log.read_text()
    return run.trial.visible(), time.monotonic() - start


def _disturbed(run: Run, faults: list[str], expected: Any, seconds: float) -> list[tuple[str, bool]]:
    """Each fault that struck, and whether the output was under way then."""
    trial, hits = run.trial, []
    trial.prepare()
    inputs = trial.inputs()
    try:
        for fault in faults:
            if run.finished():
                break
            run.start()
            run.client.join(run.random.uniform(0, seconds))
            if run.client.is_alive():
                hits.append((fault, bool(trial.marker())))
                FAULTS[fault][0](run)
            else:
                run.rides_out()
        run.complete()
    except HangError:
        run.found["hangs"] += 1
        run.cluster.close()
        run.same_plan = False  # there is no result to compare
    run.found["harmed inputs"] += trial.inputs() != inputs
    run.found["other bits"] += run.same_plan and not np.array_equal(trial.visible(), expected)
    return hits
