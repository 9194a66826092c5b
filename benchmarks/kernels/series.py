"""16 polynomials of 32 terms, beside Horner's rule. docs/performance.md gives the method."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np
from dask.system import CPU_COUNT
from numba.np.unsafe.ndarray import to_fixed_tuple

import dcgemm
from benchmarks.cases import Case
from benchmarks.gpu.products import bursts
from benchmarks.harness import Bench, heading, row
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.cuda.library import cupy
from dcgemm.backends.cuda.series import queue_polynomials
from dcgemm.backends.protocol import Cancellation
from dcgemm.backends.series.backend import PANEL_BYTES, SeriesBackend
from dcgemm.backends.series.expansions import Expansions
from dcgemm.core.region import ceil_div

FUNCTIONS, TERMS = 16, 32
TYPES = "float32", "float64", "complex64"
_BYTES, _GRAIN = 96 << 20, 16 * PANEL_BYTES  # of x
_STRIP_BYTES = 128 << 10  # NumPy's temporaries then stay in L2
_FUSED_STRIP, _UNROLLED = 512, 8

_FUSED_ON_A_GPU = """
#include <cupy/complex.cuh>
__constant__ REAL table[%d][%d];
extern "C" __global__ void horner(const VALUE* x, long long n, VALUE* out) {
    const long long at = blockIdx.x * 256LL + threadIdx.x;
    if (at >= n) return;
    const VALUE z = x[at];
#pragma unroll
    for (int f = 0; f < sizeof table / sizeof *table; f++) {
        constexpr int terms = sizeof *table / sizeof **table;
        VALUE sum = table[f][terms - 1];
#pragma unroll
        for (int k = terms - 2; k >= 0; k--) sum = sum * z + table[f][k];
        out[f * n + at] = sum;
    }
}
"""


def _cases(bench: Bench) -> Iterator[tuple[Any, Any]]:
    """x within the unit circle, and real coefficients. Each case is named by its type."""
    for case in bench.cases(Case(name, (), (), (), (), dtype=name) for name in TYPES):
        dtype = np.dtype(case.dtype)
        random, real = np.random.default_rng(0), np.finfo(dtype).dtype
        x = random.random(ceil_div(_BYTES // bench.shrink**2, _GRAIN) * _GRAIN // real.itemsize, real)
        yield (1.4 * x - 0.7).view(dtype), random.standard_normal((FUNCTIONS, TERMS), real)


def horner(table: Any, x: Any, out: Any) -> Any:
    """Vectorised, in place. For NumPy and CuPy alike."""
    for coefficients, values in zip(table, out, strict=True):
        values[...] = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            values *= x
            values += coefficient
    return out


def _in_strips(table: Any, x: Any, out: Any, start: int, stop: int) -> None:
    for at in range(start, stop, step := _STRIP_BYTES // x.itemsize):
        strip = slice(at, min(at + step, stop))
        horner(table, x[strip], out[:, strip])


@numba.njit(nogil=True, fastmath={"contract"})
def _fused_real(table: Any, x: Any, out: Any, start: int, stop: int) -> None:
    """The quickest of the forms tried: vectorised along strips of x in L1, eight terms to a pass."""
    for at in range(start, stop, _FUSED_STRIP):
        z = x[at : min(at + _FUSED_STRIP, stop)]
        for f in range(FUNCTIONS):
            values = out[f, at : at + len(z)]
            values[:] = 0
            for first in range(TERMS - _UNROLLED, -1, -_UNROLLED):
                c = to_fixed_tuple(table[f, first:], _UNROLLED)[::-1]
                for i in range(len(z)):
                    total = values[i]
                    for coefficient in c:
                        total = total * z[i] + coefficient
                    values[i] = total


@numba.njit(nogil=True, fastmath={"contract"})
def _fused_complex(table: Any, x: Any, out: Any, start: int, stop: int) -> None:
    """The same, on real and imaginary planes."""
    re, im = np.zeros(_FUSED_STRIP, table.dtype), np.zeros(_FUSED_STRIP, table.dtype)
    p, q = np.empty_like(re), np.empty_like(re)
    for at in range(start, stop, _FUSED_STRIP):
        z = x[at : min(at + _FUSED_STRIP, stop)]
        for i in range(len(z)):
            re[i], im[i] = z[i].real, z[i].imag
        for f in range(FUNCTIONS):
            p[:], q[:] = 0, 0
            for first in range(TERMS - _UNROLLED, -1, -_UNROLLED):
                c = to_fixed_tuple(table[f, first:], _UNROLLED)[::-1]
                for i in range(len(z)):
                    a, b = p[i], q[i]
                    for coefficient in c:
                        a, b = a * re[i] + (coefficient - b * im[i]), a * im[i] + b * re[i]
                    p[i], q[i] = a, b
            values = out[f, at : at + len(z)]
            for i in range(len(z)):
                values[i] = complex(p[i], q[i])


def _on_threads(loop: Callable[..., None], table: Any, x: Any) -> Any:
    out, edges = np.empty((FUNCTIONS, len(x)), x.dtype), np.linspace(0, len(x), CPU_COUNT + 1, dtype=int)
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(partial(loop, table, x, out), edges[:-1], edges[1:]))
    return out


def _check(table: Any, x: Any, result: Any) -> None:
    expected = np.polynomial.polynomial.polyval(x[-99:].astype(complex), table.T)
    np.testing.assert_allclose(getattr(result, "array", result)[:, -99:], expected, atol=1e-4)


def _race(bench: Bench, name: str, table: Any, x: Any, contenders: dict[str, Callable[[], Any]]) -> None:
    t = bench.race(contenders, partial(_check, table, x))
    row(
        name,
        x.dtype,
        *(seconds * 1e9 / len(x) for seconds in t.values()),
        t["NumPy"] / t["ours"],
        t["fused"] / t["ours"],
    )


def _into(out: Any, fill: Callable[[], object]) -> Any:
    fill()
    return out


def on_cores(bench: Bench) -> None:
    heading("ns for each x", "type", "NumPy", "fused", "dcgemm", "× NumPy", "× fused")
    for x, table in _cases(bench):
        fused = _fused_complex if x.dtype.kind == "c" else _fused_real
        _on_threads(fused, table, x[:99])  # these two compile
        dcgemm.series(x[:99], table)

        block = x[: len(x) // 16]
        out = np.ones((FUNCTIONS, len(block)), x.dtype)
        backend = SeriesBackend(Expansions((), x.dtype), x.dtype, host_target())
        kernels = {
            "NumPy": partial(_in_strips, table, block, out, 0, len(block)),
            "fused": partial(fused, table, block, out, 0, len(block)),
            "ours": partial(backend.evaluate, table, block, out, Cancellation()),
        }
        _race(
            bench,
            "kernel, one core",
            table,
            block,
            {name: partial(_into, out, run) for name, run in kernels.items()},
        )
        calls = {
            "NumPy": partial(_on_threads, _in_strips, table, x),
            "fused": partial(_on_threads, fused, table, x),
            "ours": partial(dcgemm.series, x, table, device="cpu", progress=False),
        }
        _race(bench, f"call, {CPU_COUNT} cores", table, x, calls)


def _by_multiplying(x: Any) -> Any:
    built = np.ones((TERMS, len(x)), x.dtype)
    for k in range(1, TERMS):
        np.multiply(built[k - 1], x, out=built[k])
    return built


def _by_logarithm(x: Any) -> Any:
    exponents = np.arange(TERMS, dtype=x.real.dtype)
    built = np.multiply.outer(exponents, np.log(x if x.dtype.kind == "c" else abs(x)))
    np.exp(built, out=built)
    if x.dtype.kind != "c":
        built[1::2] *= np.sign(x)
    return built


def powers(bench: Bench) -> None:
    """Two ways to build them, both in NumPy and in cache."""
    heading(
        "type", "multiplying, ns for each x", "by the logarithm", "worst error in eps", "by the logarithm"
    )
    for x, _ in _cases(bench):
        x, ways = x[abs(x) > 0.1][:2048], (_by_multiplying, _by_logarithm)
        t = bench.race({way.__name__: partial(way, x) for way in ways}, repeats=10 * bench.repeats)
        exact = _by_multiplying(x.astype(np.result_type(x, np.longdouble)))
        errors = (float(abs(way(x) / exact - 1).max() / np.finfo(x.dtype).eps) for way in ways)
        row(x.dtype, *(seconds * 1e9 / len(x) for seconds in t.values()), *errors)


def on_a_gpu(bench: Bench) -> None:
    heading("ps for each x", "CuPy", "fused", "dcgemm", "× CuPy", "× fused", "GB/s written")
    for values, table in _cases(bench):
        x, real = cupy.asarray(values), "float" if table.itemsize == 4 else "double"
        out = cupy.empty((FUNCTIONS, len(x)), x.dtype)
        types = f"-DREAL={real}", f"-DVALUE=complex<{real}>" if x.dtype.kind == "c" else f"-DVALUE={real}"
        module = cupy.RawModule(code=_FUSED_ON_A_GPU % table.shape, options=types)
        cupy.ndarray(table.shape, table.dtype, module.get_global("table")).set(table)
        contenders = {
            "CuPy": partial(horner, table, x, out),
            "fused": partial(
                module.get_function("horner"), (-(-len(x) // 256),), (256,), (x, np.int64(len(x)), out)
            ),
            "ours": partial(queue_polynomials, table, x, out),
        }
        for run in contenders.values():
            out.fill(0)
            run()
            _check(table, values, out[:, -99:].get())
        t = bursts(contenders, bench.repeats)
        figures = t["CuPy"] / t["ours"], t["fused"] / t["ours"], out.nbytes / t["ours"] / 1e9
        row(x.dtype, *(seconds * 1e12 / len(x) for seconds in t.values()), *figures)
