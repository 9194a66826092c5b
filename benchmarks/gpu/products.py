"""The GPU suites. docs/performance.md gives the method."""

import contextlib
import shutil
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import dask.array as da
import numpy as np
import zarr

import dcgemm
from benchmarks.cases import SHAPES, Case, cube
from benchmarks.harness import Bench, Operands, heading, row
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import find_gpu
from dcgemm.backends.cuda.library import cupy
from dcgemm.core.region import ceil_div

SQUARES = [cube(n, n, n) for n in (4096, 8192, 16384)]
# The Hermitian products of the users' shapes stand here as general ones.
OTHER_SHAPES = [
    Case("correlator", (1024, 128, 8192), (), (1024, 8192, 128), ()),
    Case("visibilities", (700, 200_000), (), (200_000, 700), ()),
    *SHAPES,
    Case("complex128", (8192, 8192), (), (8192, 8192), (), dtype="complex128"),
]
STORED = cube(32768, 32768, 32768, chunk=2048)
_BURST_SECONDS = 0.3  # tensor cores slow down at the power limit, which a single call would not reach
_PEER_CHUNKS = 4  # along each side of a block


def noise(shape: tuple[int, ...], dtype: str, seed: int, uniform: bool = False) -> Any:
    random = cupy.random.default_rng(seed)
    draw = random.random if uniform else random.standard_normal
    parts = 2 if "complex" in dtype else 1
    return draw((*shape, parts), dtype=np.finfo(dtype).dtype).view(dtype)[..., 0]


def backend_for(a: Any, b: Any, fast: bool = False, method: str = "4m") -> CudaBackend:
    shape = *a.shape[:-1], b.shape[-1]
    backend = CudaBackend.for_shape(a.dtype, find_gpu().kind, shape, a.shape[-1], fast, method)
    backend.prepare()
    return backend


def ours(backend: CudaBackend, a: Any, b: Any, diagonal: int | None = None) -> Any:
    """Pad, product and the device's part of combine, with the operands already on the device."""
    left, right = backend.pad(a, cupy.empty), backend.pad(b.mT, cupy.empty)
    total, queue = backend.product(left, right, None, cupy.empty, diagonal)
    queue()
    return total.data[..., : a.shape[-2], : b.shape[-1]]


def bursts(contenders: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The median seconds per call of each. They take turns, in bursts."""

    def burst(run: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) / calls

    calls = {
        name: 1 + int(_BURST_SECONDS / min(burst(run, 1), burst(run, 1))) for name, run in contenders.items()
    }
    turns = [{name: burst(run, calls[name]) for name, run in contenders.items()} for _ in range(repeats)]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def errors(result: Any, exact: Any) -> tuple[float, float]:
    """Normwise, and in the worst row."""
    wrong, size = ((abs(x) ** 2).sum(axis=-1) for x in (result - exact, exact))
    return float(wrong.sum() / size.sum()) ** 0.5, float((wrong / size).max()) ** 0.5


def _race_cublas(bench: Bench, case: Case, fast: bool = False) -> tuple[CudaBackend, dict[str, float]]:
    a, b = noise(case.a, case.dtype, 0), noise(case.b, case.dtype, 1)
    backend, expected = backend_for(a, b), a @ b
    contenders = {"ours": partial(ours, backend, a, b), "cuBLAS": partial(cupy.matmul, a, b, out=expected)}
    assert errors(contenders["ours"](), expected)[1] < 1e-4
    if fast:
        contenders["fast"] = partial(ours, backend_for(a, b, fast), a, b)
    return backend, bursts(contenders, bench.repeats)


def kernel(bench: Bench) -> None:
    heading(find_gpu().kind.name, "cuBLAS, TFLOP/s", "ours", "× cuBLAS", '`"fast"`', "× cuBLAS")
    gains = []
    for case in bench.cases(SQUARES):
        _, seconds = _race_cublas(bench, case, fast=True)
        peer, full, fast = (case.flops / seconds[name] / 1e12 for name in ("cuBLAS", "ours", "fast"))
        row(case.name, f"{peer:.1f}", f"{full:.0f}", full / peer, f"{fast:.0f}", f"{fast / peer:.1f}")
        gains.append((full / peer, fast / peer))
    full, fast = map(statistics.geometric_mean, zip(*gains, strict=True))
    row("geometric mean", "", "", full, "", f"{fast:.1f}")


def shapes(bench: Bench) -> None:
    heading("case", "batch × M × N × K", "route", "cuBLAS, ms", "ours", "× cuBLAS")
    for case in bench.cases(OTHER_SHAPES):
        backend, seconds = _race_cublas(bench, case)
        sizes = " × ".join(map(str, (*case.a[:-1], case.b[-1], case.a[-1])))
        peer, mine = 1e3 * seconds["cuBLAS"], 1e3 * seconds["ours"]
        row(case.name, sizes, backend.route.value, f"{peer:.3f}", f"{mine:.3f}", peer / mine)


def _data(n: int) -> Iterator[tuple[str, Any, Any]]:
    a, b = (noise((n, n), "complex64", seed) for seed in range(2))
    scales = 10 ** cupy.random.default_rng(2).uniform(-1, 1, (2, n))
    yield "normal", a, b
    yield "uniform on [0, 1)", *(noise((n, n), "complex64", seed, uniform=True) for seed in range(2))
    yield "A by 1e30, B by 1e-30", a * 1e30, b * 1e-30
    yield "rows and columns by 1e±15", a * scales[0, :, None] ** 15, b * scales[1] ** 15
    yield "K by 1e±8", a * scales[0] ** 8, b / scales[0, :, None] ** 8


def accuracy(bench: Bench) -> None:
    heading("data", "n", "cuBLAS: normwise, worst row", "ours", '`"fast"`')
    for n in (ceil_div(n, bench.shrink) for n in (4096, 16384)):
        for name, *wide in _data(n):
            a, b = (x.astype("complex64") for x in wide)
            exact = a.astype("complex128") @ b.astype("complex128")
            results = a @ b, *(ours(backend_for(a, b, fast), a, b) for fast in (False, True))
            row(name, n, *("{:.1e}, {:.1e}".format(*errors(result, exact)) for result in results))


def dask_with_cupy(operands: Operands) -> Any:
    """Chunks travel singly and are joined on the device, which is much faster than reading whole blocks."""
    chunks = operands.case.a_chunks
    block = tuple(_PEER_CHUNKS * n for n in chunks)
    a, b = (da.from_zarr(path).map_blocks(cupy.asarray).rechunk(block) for path in (operands.a, operands.b))
    product = (a @ b).rechunk(chunks).map_blocks(cupy.asnumpy, meta=np.empty((0, 0), a.dtype))
    out = zarr.create_array(operands.out, shape=product.shape, chunks=chunks, dtype=a.dtype, compressors=None)
    product.store(out, lock=False, scheduler="threads")
    return out


class Watch:
    """When each stream of a run had a task in the back end, and the most device memory that it added."""

    def __init__(self) -> None:
        self.spans: dict[str, list[tuple[float, float]]] = {"pack": [], "multiply": [], "unpack": []}
        self.peak = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        free, done = cupy.cuda.Device().mem_info[0], threading.Event()

        def sample() -> None:
            while not done.wait(0.1):  # seldom, as it holds the GIL; a job's pool does not shrink
                self.peak = max(self.peak, free - cupy.cuda.Device().mem_info[0])

        sampler = threading.Thread(target=sample)
        with mock.patch.multiple(CudaBackend, **{name: self._timed(name) for name in self.spans}):
            sampler.start()
            try:
                yield
            finally:
                done.set()
                sampler.join()

    def hidden(self, name: str) -> float:
        """The share of this stream's time in which a product was queued or running."""
        spans = np.array([span for spans in self.spans.values() for span in spans])
        moments = np.linspace(spans.min(), spans.max(), 10_000)[:, None]
        mine, products = (
            ((starts <= moments) & (moments < stops)).any(axis=1)
            for starts, stops in (np.transpose(self.spans[stream]) for stream in (name, "multiply"))
        )
        return float((mine & products).sum() / mine.sum())

    def _timed(self, name: str) -> Callable[..., Any]:
        method = getattr(CudaBackend, name)

        @contextlib.contextmanager
        def span() -> Iterator[None]:
            start = time.perf_counter()
            yield
            self.spans[name].append((start, time.perf_counter()))

        def generator(*arguments: Any) -> Iterator[Any]:
            with span():
                yield from method(*arguments)

        return generator if name == "unpack" else span()(method)


def stored(bench: Bench) -> None:
    """Give it a RAM disk with --folder."""
    case = STORED.shrunk(bench.shrink)
    operands = bench.stored(case)
    budgets = {"dcgemm": None, 'dcgemm, `device_memory="8GiB"`': (8 << 30) // bench.shrink}
    call = partial(
        dcgemm.gemm, operands.a, operands.b, operands.out, device="cuda", method="4m", progress=False
    )

    def fresh(run: Callable[[], Any]) -> Any:
        cupy.get_default_memory_pool().free_all_blocks()
        return run()

    a = noise(case.a, case.dtype, 0)
    alone = bursts({"cuBLAS": partial(cupy.matmul, a, a)}, 1)["cuBLAS"]
    del a
    heading("watched run", "GPU memory, GiB", "GPU busy", "pads hidden", "combines hidden")
    for name, budget in budgets.items():
        fresh(lambda: dcgemm.gemm(*[np.ones((2048, 2048), case.dtype)] * 2, device="cuda"))  # compiles
        with (watch := Watch()).watching():
            report = call(device_memory=budget).report
        shutil.rmtree(operands.out)
        shares = report.device_seconds / report.seconds, watch.hidden("pack"), watch.hidden("unpack")
        row(name, watch.peak / 2**30, *(f"{share:.0%}" for share in shares))

    contenders = {name: partial(call, device_memory=budget) for name, budget in budgets.items()}
    dcgemm.gemm(*[np.ones((512, 512), case.dtype)] * 2, device="cuda", method="residues")  # compiles
    contenders['dcgemm, `method="residues"`'] = partial(call, method="residues")
    contenders[peer := "dask.array with CuPy blocks"] = partial(dask_with_cupy, operands)
    seconds = bench.race(
        {name: partial(fresh, run) for name, run in contenders.items()},
        lambda result: operands.check(getattr(result, "array", result)),
    )
    print()
    heading(case.name, "seconds", "TFLOP/s", "× dask.array")
    for name, taken in (seconds | {"cuBLAS alone, operands on the device": alone}).items():
        row(name, taken, f"{case.flops / taken / 1e12:.0f}", seconds[peer] / taken)
