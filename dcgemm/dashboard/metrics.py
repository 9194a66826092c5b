"""The jobs' figures, for the `/metrics` that Dask serves from prometheus_client's registry."""

import weakref
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily as Count
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

# By the figure's key in the JSON.
_FIGURES: dict[str, tuple[type[Count | Gauge], str, str]] = {
    "seconds": (Gauge, "elapsed_seconds", "Since the job began"),
    "seconds_left": (Gauge, "remaining_seconds", "At the last minute's pace"),
    "age": (Gauge, "update_age_seconds", "Since the job was last heard of"),
    "progress": (Gauge, "progress_ratio", "The share of the work that is done, earlier runs included"),
    "flops": (Gauge, "planned_flops", "Floating-point operations in the whole job"),
    "flops_computed": (Count, "flops", "Floating-point operations done in this run"),
    "flops_per_second": (Gauge, "flops_per_second", "Over the last minute"),
    "peak_flops_per_second": (Gauge, "peak_flops_per_second", "The arithmetic peak of the job's workers"),
    "bytes_needed_per_second": (Gauge, "needed_bytes_per_second", "Read and written, to keep up with that"),
    "check_progress": (Gauge, "check_progress_ratio", "How far the verification has come"),
    "occupancy": (Gauge, "occupancy_ratio", "The share of the slots' time that tasks spend on a core"),
    "bytes_read": (Count, "read_bytes", "Decoded"),
    "bytes_written": (Count, "written_bytes", "Before encoding"),
    "memory": (Gauge, "memory_bytes", "The most that a worker's resident memory has grown"),
    "memory_budget": (Gauge, "memory_budget_bytes", "Of each worker"),
    "storage_retries": (Count, "storage_retries", "Requests to a store that workers tried again"),
    "work_retries": (Count, "work_retries", "Pieces of work given again after a worker dropped out"),
    "tasks": (Count, "tasks", "That have ended"),
    "workers": (Gauge, "workers", "That take part"),
}
_NAMES = "operation", "out", "run_id"


class _Jobs(Collector):
    """The registry is the process's, so one collector serves all schedulers in it."""

    def __init__(self) -> None:
        self.boards: weakref.WeakSet[Any] = weakref.WeakSet()

    def collect(self) -> Iterator[Metric]:
        jobs = [job for board in list(self.boards) for job in board.jobs()]

        def family(kind: type[Count | Gauge], name: str, text: str, *labels: str) -> Any:
            return kind(f"dcgemm_{name}", text, labels=["id", *labels])  # Prometheus has its own `job`

        for key, declared in _FIGURES.items():
            figure = family(*declared)
            for job in jobs:
                if job.get(key) is not None:
                    figure.add_metric([job["id"]], job[key])
            yield figure

        info = family(Gauge, "job_info", "What the job is, and its state", *_NAMES, "state")
        limit = family(Gauge, "limit_info", "What limits the job", "cause")
        streams = family(Count, "stream_seconds", "Processor time of each kind of task", "stream")
        for job in jobs:
            info.add_metric([job["id"], *(job[name] or "" for name in _NAMES), job["state"]], 1)
            if job["limit"]:
                limit.add_metric([job["id"], job["limit"]["cause"]], 1)
            for stream, seconds in job["stream_seconds"].items():
                streams.add_metric([job["id"], stream], seconds)
        yield from (info, limit, streams)


JOBS = _Jobs()
REGISTRY.register(JOBS)
