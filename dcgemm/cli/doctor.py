"""`dcgemm doctor`"""

import contextlib
from dataclasses import asdict
from typing import Any

from dask.utils import format_bytes

from dcgemm.cli.printing import show
from dcgemm.core.options import Options
from dcgemm.errors import ClusterError
from dcgemm.io.access import trial_of
from dcgemm.runtime.connect import connect
from dcgemm.runtime.dask.checkup import Checkup, examine, examine_threads, scheduler_version
from dcgemm.runtime.dask.cluster import DaskCluster
from dcgemm.runtime.workers.info import THIS_PROCESS
from dcgemm.version import __version__


def run(path: str | None, workers: int, as_json: bool, **given: Any) -> None:
    options = Options.parse(given)
    timeout = max(options.timeout, 1)
    store = contextlib.nullcontext() if path is None else trial_of(path, options)
    with store as trial, connect(options) as cluster:
        if isinstance(cluster, DaskCluster):
            address, version = cluster.health.scheduler, scheduler_version(cluster.client, timeout)
            found = examine(cluster.health, workers, trial, timeout)
        else:
            address, version = THIS_PROCESS, __version__
            found = [examine_threads(cluster.options["threads"], trial)]

    problems = [f"{worker.address}: {worker.problem}" for worker in found if worker.problem]
    if len(found) < workers:
        problems.append(f"{len(found)} of {workers} workers came in {timeout:g} s")
    scheduler = {"address": address, "version": version}
    heading = f"scheduler {address}: " + (f"dcgemm {version}" if version else "no dcgemm, so no live page")
    show(
        as_json,
        {"ok": not problems, "scheduler": scheduler, "workers": list(map(asdict, found))},
        "\n".join([heading, *_table(list(map(_row, found)))]),
    )
    if problems:
        raise ClusterError("\n  ".join(["the cluster is not in order:", *problems]))


def _row(worker: Checkup) -> dict[str, Any]:
    return {
        "worker": worker.address,
        "host": worker.host,
        "dcgemm": worker.version,
        "threads": worker.threads,
        "cores": worker.cores,
        "vectors": worker.vectors and f"{worker.vectors} ({worker.vector_bits} bits)",
        "GPU": f"{worker.gpu} ({_size(worker.gpu_memory)})" if worker.gpu else worker.no_gpu and "none",
        "memory limit": _size(worker.memory_limit),
        "budget": _size(worker.budget),
        "read": _speed(worker.can_read, worker.read_rate),
        "write": _speed(worker.can_write, worker.write_rate),
    }


def _size(nbytes: int | None) -> str | None:
    return format_bytes(nbytes) if nbytes else None


def _speed(can: bool | None, rate: float | None) -> str | None:
    return f"{rate / 1e6:,.0f} MB/s" if rate else {True: "yes", False: "NO", None: None}[can]


def _table(rows: list[dict[str, Any]]) -> list[str]:
    columns = [[name, *(str(row[name] or "-") for row in rows)] for name in (rows[0] if rows else ())]
    padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
