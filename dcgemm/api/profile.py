"""Measures from what size a GPU pays on this machine, beside what the cost model expects."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dcgemm.api.gemm import gemm
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.timing import STAGES, time_stages
from dcgemm.core.arrays import Array, DType

T = TypeVar("T")

SMALLEST = 8
_MOST_REPEATS, _ENOUGH_SECONDS = 7, 1.0
_CLEAR_GAIN = 1.1  # small calls are all scheduling, and either device may win by chance


@dataclass(frozen=True)
class Timing:
    """A product of two square matrices in memory, as a whole call of `gemm`."""

    seconds: float
    modelled_seconds: float
    kernel: str


@dataclass(frozen=True)
class Point:
    size: int
    auto: str  # the device that "auto" takes
    cpu: Timing
    cuda: Timing | None = None
    stages: dict[str, float] | None = None  # seconds, for one block on one stream


def sizes_up_to(largest: int) -> list[int]:
    return sorted({largest, *(SMALLEST << power for power in range((largest // SMALLEST).bit_length()))})


def profile(sizes: Sequence[int], dtype: DType, gpu: Gpu | None, options: dict[str, Any]) -> Iterator[Point]:
    random = np.random.default_rng(0)
    for size in sizes:
        a, b = (_noise(size, dtype, random) for _ in range(2))
        call = partial(gemm, a, b, progress=False, **options)
        auto, cpu = call(dry_run=True).plan.device, _timed(call, "cpu")
        if gpu is None:
            yield Point(size, auto, cpu)
            continue
        backend = CudaBackend.for_shape(dtype, gpu, a.shape, size, options.get("precision") == "fast")
        runs = _repeated(partial(time_stages, backend, a, b, np.empty_like(a)))
        stages = {stage: statistics.median(run[stage] for run in runs) for stage in STAGES}
        yield Point(size, auto, cpu, _timed(call, "cuda"), stages)


def crossover(points: Sequence[Point], on_gpu: Callable[[Point], bool]) -> int | None:
    """The size from which the GPU is the choice at every size."""
    found = None
    for point in reversed(points):
        if not on_gpu(point):
            break
        found = point.size
    return found


def gpu_is_faster(point: Point) -> bool:
    return point.cuda is not None and point.cuda.seconds * _CLEAR_GAIN < point.cpu.seconds


def _timed(call: Callable[..., Any], device: str) -> Timing:
    plan = call(device=device, dry_run=True).plan
    seconds = _repeated(lambda: call(device=device).report.seconds)
    return Timing(statistics.median(seconds), plan.seconds, plan.kernel.name)


def _repeated(run: Callable[[], T]) -> list[T]:
    """After a run to warm up, which may compile."""
    run()
    results, deadline = [run()], time.perf_counter() + _ENOUGH_SECONDS
    while len(results) < _MOST_REPEATS and time.perf_counter() < deadline:
        results.append(run())
    return results


def _noise(size: int, dtype: DType, random: np.random.Generator) -> Array:
    part = np.finfo(dtype).dtype
    values: Array = random.standard_normal((size, size * dtype.itemsize // part.itemsize), part)
    return values.view(dtype)
