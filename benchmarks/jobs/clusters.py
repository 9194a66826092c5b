"""All of a machine's cores, as one worker and as several processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.cases import cube
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.jobs.stores import Ours
from benchmarks.peak import fma_peak

_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@contextmanager
def processes(workers: int) -> Iterator[Client]:
    """Share the cores among so many worker processes."""
    with (
        LocalCluster(n_workers=workers, threads_per_worker=CPU_COUNT // workers, **_LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Pads and combines would otherwise borrow the idle cores."""
    cores = os.sched_getaffinity(0)

    def pin(to: set[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), to)

    pin({min(cores)})
    try:
        yield
    finally:
        pin(cores)


def scaling(bench: Bench) -> None:
    heading("slots", "n", "seconds", "simulated", "GFLOP/s", "÷ cores × one core", "occupancy", "simulated")
    small, large = (
        replace(cube(n, n, n, chunk=1024), memory="4GiB").shrunk(bench.shrink) for n in (8192, 16384)
    )
    operands = bench.stored(small)
    with _on_one_core():
        one = small.flops / bench.race({"": Ours(operands, threads=1)}, operands.check)[""]
    row("1", small.a[0], small.flops / one, "", round(one / 1e9), "", "", "")

    operands, workers = bench.stored(large), min(4, CPU_COUNT)
    with processes(workers) as client:
        ours = {
            f"{CPU_COUNT} in 1 worker": Ours(operands),
            f"{CPU_COUNT} in {workers} processes": Ours(operands, client=client, memory="2GiB"),
        }
        theirs = {
            "dask.array, threads, 2048² blocks": partial(peers.dask_array, operands, 2048 // bench.shrink)
        }
        times = bench.race(ours | theirs, operands.check)
    for name, seconds in times.items():
        rate, plan = large.flops / seconds, ours[name].results[0].plan.to_dict() if name in ours else None
        busy = (f"{ours[name].median('occupancy'):.1%}", f"{plan['occupancy']:.1%}") if plan else ("", "")
        row(
            name,
            large.a[0],
            seconds,
            plan["seconds"] if plan else "",
            round(rate / 1e9),
            f"{rate / CPU_COUNT / one:.1%}",
            *busy,
        )
    print(
        f"\nOn all cores, OpenBLAS in RAM reaches {_blas_scaling(bench):.1%} of cores × one core's rate,",
        end="",
    )
    peak = partial(fma_peak, shrink=bench.shrink)
    print(f" and the FMA peak {peak(CPU_COUNT) / peak(1) / CPU_COUNT:.1%}.")


def _blas_scaling(bench: Bench) -> float:
    """Shows how far the cores are independent: hyperthreads share their arithmetic, and all share a clock."""
    large = noise((8192 // bench.shrink,) * 2, "complex64")
    small = np.ascontiguousarray(large[::3, ::3])
    alone = threadpool_limits.wrap(limits=1)(lambda: small @ small)
    times = bench.race({"one": alone, "all": lambda: large @ large})
    return (len(large) / len(small)) ** 3 * times["one"] / times["all"] / CPU_COUNT
