"""What monitoring costs a job."""

import contextlib
import itertools
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock
from urllib.request import urlopen

from dask.system import CPU_COUNT

import dcgemm
from benchmarks.cases import SQUARE
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.jobs.stores import Ours
from dcgemm.dashboard.own_server import own_server
from dcgemm.runtime.workers.meter import Meter


@contextlib.contextmanager
def _deaf(*_: Any) -> Iterator[Callable[[Any], None]]:
    yield lambda event: None


@contextlib.contextmanager
def _unmonitored() -> Iterator[None]:
    with (
        mock.patch("dcgemm.api.call.monitoring", _deaf),
        mock.patch.multiple(Meter, _catch_up=lambda _: None, _reading=lambda meter: meter._totals),
    ):
        yield


@contextlib.contextmanager
def _watched() -> Iterator[None]:
    """Asks each second for what the page asks for, and every 15 for the metrics."""
    site, over = own_server().address.removesuffix("dcgemm"), threading.Event()

    def watch() -> None:
        newest = ""
        for second in itertools.takewhile(lambda _: not over.wait(1), itertools.count()):
            with contextlib.suppress(IndexError):  # no job has been shown yet
                newest = json.load(urlopen(f"{site}dcgemm.json?job={newest}"))["jobs"][0]["id"]
            if not second % 15:
                urlopen(f"{site}metrics").read()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


class _Accounted:
    """A contender that notes the processor time that the process spends outside its tasks."""

    def __init__(self, ours: Ours, setting: Callable[[], Any]) -> None:
        self._ours, self._setting, self.outside = ours, setting, list[float]()

    def __call__(self) -> Any:
        start = time.process_time()
        with self._setting():
            array = self._ours()
        report = self._ours.results[-1].report
        in_tasks = report.pad_seconds + report.product_seconds + report.combine_seconds
        self.outside.append(time.process_time() - start - in_tasks)
        return array


def cost(bench: Bench) -> None:
    heading("what", "not monitored", "monitored", "cost")
    for case in bench.cases([SQUARE]):
        operands = bench.stored(case)
        contenders = {
            "bare": _Accounted(Ours(operands), _unmonitored),
            "watched": _Accounted(Ours(operands, report=bench.folder / "run.html"), _watched),
        }
        bare, watched = bench.race(contenders, operands.check).values()
        row(f"{case.name}: seconds", bare, watched, f"{watched / bare - 1:.1%}")
        less, more = (statistics.median(contender.outside) for contender in contenders.values())
        share = (more - less) / (CPU_COUNT * bare)
        row(f"{case.name}: processor seconds outside tasks", less, more, f"{share:.1%} of the cores' time")

    small, settings = noise((64, 64), "complex64"), (_unmonitored, contextlib.nullcontext)

    def milliseconds(setting: Callable[[], Any]) -> float:
        with setting():
            start = time.process_time()
            dcgemm.gemm(small, small)
            return 1e3 * (time.process_time() - start)

    turns = [list(map(milliseconds, settings)) for _ in range(1 + 200 // bench.shrink)]
    bare, ours = map(statistics.median, zip(*turns, strict=True))
    row("64 × 64: processor milliseconds", bare, ours, f"{ours / bare - 1:.1%}")
