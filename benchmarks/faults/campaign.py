"""The fault campaign. Each seed picks a job, and faults that strike it at random moments.

The same call is then repeated until it succeeds. Whatever looks finished, at any point, must be right.
Consecutive seeds take the kinds of job in turn: first on a Dask cluster, then on the caller's threads.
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
from typing import Any, NamedTuple

import fsspec
import xxhash
from dask.utils import parse_bytes

from benchmarks.faults.kinds import KINDS, MEMBERS
from benchmarks.faults.rig import HANG, Cluster, HangError, as_a_command, end, s3_server, send, spawn
from benchmarks.faults.trials import STORES, Trial
from benchmarks.harness import Bench, heading, row

RUNS = 12 * len(KINDS)
_RIGS = 3  # side by side, since each spends much of its time waiting
_FAILURES = "wrong results", "other bits", "harmed inputs", "hangs", "errors", "tasks left", "files left"


class Job(NamedTuple):
    """Seeds that pick the same one share its undisturbed result."""

    number: int  # of its kind
    output: str
    store: str
    on_cluster: bool

    @classmethod
    def of(cls, seed: int) -> "Job":
        (turn, number), pick = divmod(seed, len(KINDS)), random.Random(f"job {seed}")
        return cls(
            number, pick.choice(KINDS[number].outputs), pick.choices(STORES, (5, 2, 1))[0], turn % 2 == 0
        )

    def __str__(self) -> str:
        return f"{KINDS[self.number].name}, {self.output}, {self.store}, {_PLACES[self.on_cluster]}"


_PLACES = {True: "on a cluster", False: "on threads"}


class Run:
    """One job, from its first call to the one that succeeds."""

    def __init__(self, trial: Trial, cluster: Cluster, on_cluster: bool, seed: int, log: Path) -> None:
        self.trial, self.cluster, self.on_cluster = trial, cluster, on_cluster
        self.random, self.log, self.arguments = random.Random(seed), log, trial.prepare()
        verify = trial.kind.verifiable and self.random.random() < 0.3
        self.options: dict[str, Any] = {"memory": trial.kind.memory, "verify": verify}
        self.found: Counter[str] = Counter()
        self.frozen: list[BaseProcess] = []
        self.same_plan, self.late_writes = True, False
        self.slowest_stop = 0.0

    def start(self) -> None:
        if self.on_cluster:
            self.cluster.restore()
        place = {"client": self.cluster.address} if self.on_cluster else {"threads": 2}
        call = partial(self.trial.call, self.arguments, **place, **self.options)
        self.client = spawn(as_a_command, call, str(self.log))

    def wait(self, process: BaseProcess) -> int:
        process.join(HANG)
        if process.exitcode is None:
            error = self.cluster.hang(client=process)
            end(process)
            raise error
        return process.exitcode

    def finished(self) -> bool:
        arrays = self.trial.visible()
        self.found["wrong results"] += not all(map(self.trial.is_right, arrays, arrays.values()))
        return arrays.keys() == self.trial.kind.result.keys() and not self.trial.is_under_way()

    def complete(self) -> None:
        """As a requeued script would. Only an update without a run_id must not be repeated when finished."""
        if not (self.finished() and self.trial.output == "in place"):
            self.start()
            self.rides_out()
        self.thaw()
        self.found["errors"] += not self.finished()
        self.found["files left"] += not self.late_writes and bool(self.trial.leftovers())

    def rides_out(self) -> None:
        self.found["errors"] += self.wait(self.client) != 0

    def freeze(self, process: BaseProcess) -> None:
        send(process, signal.SIGSTOP)
        self.frozen.append(process)
        self.late_writes = True

    def thaw(self) -> None:
        for process in self.frozen:
            send(process, signal.SIGCONT)
        time.sleep(1.5 * bool(self.frozen))  # for their late writes
        self.frozen = []

    def victim(self) -> str:
        # One that is lost before the plan is made gives another plan. A marker may be an earlier call's.
        self.same_plan &= self.trial.is_leased_by(self.client.pid) and not self.trial.kind.steps
        return self.random.choice(sorted(self.cluster.workers))


def kill_client(run: Run) -> None:
    end(run.client)


def stop_client(number: int, run: Run) -> None:
    start = time.monotonic()
    send(run.client, number)
    run.wait(run.client)
    run.slowest_stop = max(run.slowest_stop, time.monotonic() - start)
    if not run.on_cluster:
        return
    with run.cluster.client() as observer:
        while observer.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            if time.monotonic() > start + 10:
                run.found["tasks left"] += 1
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
    if run.on_cluster:
        run.cluster.close()
    run.client.join()


def cut_power(run: Run) -> None:
    """Also tears, zeroes or loses a third of the files that were not synced."""
    kill_everything(run)
    trial, files = run.trial, run.trial.files
    for place, marker in trial.markers().items():
        published = trial.visible() if place == trial.out else files.exists(f"{place}/zarr.json")
        if marker["copying"] or published:
            continue
        chunks = ("c", *(f"{member}/c" for member in MEMBERS)) * (not trial.updates)
        for path in (
            x for folder in (f".dcgemm/{marker['run']}", *chunks) for x in files.find(f"{place}/{folder}")
        ):
            if run.random.random() < 1 / 3:
                data = files.cat_file(path)
                half = data[: len(data) // 2]
                files.rm_file(path)
                if torn := run.random.choice([half, half.ljust(len(data), b"\0"), b""]):
                    files.pipe_file(path, torn)


def change_budget(run: Run) -> None:
    end(run.client)
    run.options["memory"], run.same_plan = (
        run.random.choice([3, 4, 8]) * parse_bytes(run.trial.kind.memory) // 2,
        False,
    )


def change_place(run: Run) -> None:
    end(run.client)
    run.on_cluster, run.same_plan = not run.on_cluster, False


def freeze_client(run: Run) -> None:
    """A second run takes over, and the first wakes up after it."""
    first = run.client
    run.freeze(first)
    if run.trial.output == "in place" and not run.trial.markers():  # two calls would rightly apply it twice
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


class Fault(NamedTuple):
    strike: Callable[[Run], None]
    weight: int  # those that have to be waited out are rarer
    needs_cluster: bool = False


FAULTS = {
    "client killed": Fault(kill_client, 12),
    "Ctrl-C": Fault(partial(stop_client, signal.SIGINT), 6),
    "SIGTERM": Fault(partial(stop_client, signal.SIGTERM), 6),
    "power cut": Fault(cut_power, 10),
    "killed, then another budget": Fault(change_budget, 8),
    "killed, then between threads and cluster": Fault(change_place, 4),
    "client frozen": Fault(freeze_client, 1),
    "scheduler killed": Fault(kill_scheduler, 6, True),
    "everything killed": Fault(kill_everything, 6, True),
    "worker killed": Fault(kill_worker, 10, True),
    "worker retired": Fault(retire_worker, 4, True),
    "worker frozen": Fault(freeze_worker, 3, True),
    "scheduler frozen": Fault(freeze_scheduler, 1, True),
}


def campaign(bench: Bench) -> None:
    seeds = bench.seeds or range(max(RUNS // bench.shrink, 1))
    seeds = [seed for seed in seeds if not bench.only or KINDS[Job.of(seed).number].name in bench.only]
    # Seeds of one kind stay together, since they share its inputs.
    rigs, began = max(1, min(_RIGS, len(seeds) // 5)), time.monotonic()
    dealt = [[seed for seed in seeds if Job.of(seed).number % rigs == rig] for rig in range(rigs)]
    with ProcessPoolExecutor(rigs, multiprocessing.get_context("spawn")) as pool:
        counts, stops = zip(*pool.map(partial(_on_one_rig, bench.folder), dealt), strict=True)
    total = sum(counts, Counter())

    heading("fault", "struck a live job", "of those, while its output was unfinished")
    for fault in FAULTS:
        row(fault, total[fault], total[f"{fault}, midway"])
    print()
    heading("kind of job", *_PLACES.values())
    for kind in KINDS:
        row(kind.name, *(total[f"{kind.name} {place}"] for place in _PLACES.values()))
    print()
    columns = "runs", *(f"on {store}" for store in STORES), "compared bit for bit", *_FAILURES
    heading(*columns, "slowest stop, s", "seconds a run")
    row(*(total[column] for column in columns), max(stops), (time.monotonic() - began) / max(len(seeds), 1))
    if any(total[failure] for failure in _FAILURES):
        sys.exit("the campaign found failures")


def _on_one_rig(parent: Path, seeds: list[int]) -> tuple[Counter[str], float]:
    """Count what happened, and give the longest that a signal took to stop a run."""
    folder, total, slowest_stop = Path(tempfile.mkdtemp(dir=parent)), Counter[str](), 0.0
    undisturbed: dict[Job, tuple[str, float]] = {}
    with s3_server() as s3, contextlib.closing(Cluster()) as cluster:
        fsspec.filesystem("s3", **s3).mkdir("campaign")
        for seed in seeds:
            job, log, began = Job.of(seed), folder / f"{seed}.log", time.monotonic()
            place = ("s3://campaign", s3) if job.store == "S3" else (str(folder), None)
            trial = Trial(job.number, job.output, job.store, str(folder), *place)
            new_run = partial(Run, trial, cluster, job.on_cluster, seed, log)
            bits, seconds = undisturbed.get(job) or _undisturbed(new_run())
            while not (hits := _disturbed(run := new_run(), bits, seconds)) and not +run.found:
                seconds *= 0.6  # it was over before the first fault
            undisturbed[job], struck = (bits, seconds), [fault for fault, _ in hits]
            total.update([*struck, *(f"{fault}, midway" for fault, midway in hits if midway)])
            total.update(["runs", f"on {job.store}", f"{trial.kind.name} {_PLACES[job.on_cluster]}"])
            total.update(run.found + Counter({"compared bit for bit": run.same_plan}))
            slowest_stop = max(slowest_stop, run.slowest_stop)
            outcome = f"{dict(+run.found)} {trial.leftovers()[:3]}\n{log.read_text()}" if +run.found else "ok"
            print(f"{seed}: {job}, {struck}, {time.monotonic() - began:.1f} s: {outcome}", file=sys.stderr)
    return total, slowest_stop


def _bits(trial: Trial) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(values.tobytes() for values in trial.visible().values()))


def _undisturbed(run: Run) -> tuple[str, float]:
    """Give a hash of the result, and the seconds from the first write to the end."""
    run.start()
    _wait_for_first_write(run)
    start = time.monotonic()
    assert (code := run.wait(run.client)) == 0, f"{run.trial} gave {code}: {run.log.read_text()}"
    seconds = time.monotonic() - start
    return _bits(run.trial), seconds


def _wait_for_first_write(run: Run) -> None:
    deadline = time.monotonic() + HANG
    while (
        run.client.is_alive() and not run.trial.is_leased_by(run.client.pid) and time.monotonic() < deadline
    ):
        run.client.join(0.05 if run.trial.store == "S3" else 0.01)


def _disturbed(run: Run, bits: str, seconds: float) -> list[tuple[str, bool]]:
    """List each fault that struck, and whether the output was under way then."""
    trial, hits, inputs = run.trial, [], run.trial.inputs()
    try:
        for left in range(run.random.randint(1, 3), 0, -1):
            if run.finished():
                break
            possible = [name for name, fault in FAULTS.items() if run.on_cluster or not fault.needs_cluster]
            [fault] = run.random.choices(possible, [FAULTS[name].weight for name in possible])
            run.start()
            if run.random.random() < 0.9:  # a fault before that has little to harm
                _wait_for_first_write(run)
            run.client.join(run.random.uniform(0, seconds / math.sqrt(left)))
            if run.client.is_alive():
                hits.append((fault, trial.is_under_way()))
                FAULTS[fault].strike(run)
            else:
                run.rides_out()
        run.complete()
    except HangError:
        run.found["hangs"] += 1
        run.cluster.close()
        run.same_plan = False  # there is no result to compare
    run.found["harmed inputs"] += trial.inputs() != inputs
    run.found["other bits"] += run.same_plan and _bits(trial) != bits
    return hits
