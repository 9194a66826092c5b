"""Five products on all of a machine's cores, beside the best that a user would write."""

import importlib.util
import statistics
from functools import partial
from typing import Any

import numpy as np
import zarr
from dask.system import CPU_COUNT

from benchmarks import peers
from benchmarks.cases import MANY_CORES
from benchmarks.harness import Bench, heading, row
from benchmarks.jobs.clusters import processes
from benchmarks.jobs.stores import Ours


def in_ram(a: Any, b: Any) -> dict[str, Any]:
    """OpenBLAS, and MKL through PyTorch if that is installed."""
    contenders = {"OpenBLAS": partial(np.matmul, a, b)}
    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(CPU_COUNT)  # Dask has set the variables that would leave it one
        contenders["MKL"] = partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b))
    return contenders


def many_cores(bench: Bench) -> None:
    """Give it a RAM disk with --folder."""
    names, ratios = ("BLAS in RAM", "thread pool", "dask.array", "processes"), []
    heading("seconds", *names, "dcgemm", "its estimate", *(f"× {name}" for name in names))
    with processes(workers := min(4, CPU_COUNT)) as client:
        for case in bench.cases(MANY_CORES):
            operands, blocks = bench.stored(case), [n // bench.shrink for n in (1024, 2048)]
            groups = [
                in_ram(*(zarr.open_array(path, mode="r")[...] for path in (operands.a, operands.b))),
                {f"pool {n}": partial(peers.thread_pool, operands, n) for n in blocks},
                {f"dask {n}": partial(peers.dask_array, operands, n) for n in blocks},
                {f"{workers} processes": Ours(operands, client=client)},
                {"dcgemm": (ours := Ours(operands))},
            ]
            seconds = bench.race(
                {name: run for group in groups for name, run in group.items()}, operands.check
            )
            *others, own = (min(map(seconds.get, group)) for group in groups)
            ratios.append([other / own for other in others])
            row(case.name, *others, own, ours.results[0].plan.seconds, *ratios[-1])
    if ratios:
        row(
            "geometric mean",
            *[""] * (len(names) + 2),
            *map(statistics.geometric_mean, zip(*ratios, strict=True)),
        )
