"""`dcgemm plan`"""

from dask.system import CPU_COUNT
from dask.utils import format_bytes

from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.sizing import plan_sizes
from dcgemm.cli.printing import show
from dcgemm.core.limits import MOST_SLOTS, check_shape
from dcgemm.core.resources import Resources, limit_for
from dcgemm.errors import InputValueError


def run(
    shape: list[int],
    batch: int | None,
    workers: int,
    threads: int | None,
    memory: int,
    dtype: str,
    chunk: int,
    gflops: float | None,
    device_memory: int | None,
    as_json: bool,
) -> None:
    m, n, k = shape
    if workers * (threads := threads or CPU_COUNT) > MOST_SLOTS:
        raise InputValueError(f"--workers times --threads is past the limit of {MOST_SLOTS:,}")
    resources = Resources((threads,) * workers, memory, workers > 1, device_memory or 0, threads=workers == 1)
    sizes = (batch, m, n) if batch else (m, n)
    for name, lengths in ("a", (m, k)), ("b", (k, n)), ("the result", (m, n)):
        check_shape(name, (*sizes[:-2], *lengths))
    made = plan_sizes(sizes, k, result_dtype([], [], dtype), chunk, resources, gflops and gflops * 1e9)
    figures = made.to_dict()
    limit = limit_for(figures["peak_memory"])
    advice = f"{'request':<13}a Dask memory limit of {format_bytes(limit)} or more for each worker"
    show(as_json, figures | {"worker_memory_limit": limit}, f"{made}\n{advice}")
