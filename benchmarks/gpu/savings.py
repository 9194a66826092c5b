"""What 3M, HERK and the one-pass HEMV save on a GPU, with the operands on the device."""

import ctypes
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.cases import Case, cube
from benchmarks.gpu.products import backend_for, bursts, errors, noise, ours
from benchmarks.harness import Bench, heading, row
from benchmarks.kernels.methods import LOPSIDED
from dcgemm.backends.cuda.kernels import cublas, elements
from dcgemm.backends.cuda.kernels import hemv as hemv_kernels
from dcgemm.backends.cuda.library import cupy
from dcgemm.backends.cuda.streams import borrowed_stream
from dcgemm.core.region import ceil_div, cells, index, whole

_METHODS, _TYPES = ("4m", "3m"), ("complex64", "complex128")
_LARGE = [
    cube(8192, 8192, 8192),
    Case("complex128", (8192, 8192), (), (8192, 8192), (), dtype="complex128"),
    Case("visibilities", (700, 200_000), (), (200_000, 700), ()),
]
_HERKS = [*_LARGE, Case("correlator", (1024, 128, 8192), (), (1024, 8192, 128), ())]
_HEMVS = [("symv", dtype) for dtype in ("float32", "float64", *_TYPES)] + [("hemv", x) for x in _TYPES]
_PREFIXES = {"float32": "S", "float64": "D", "complex64": "C", "complex128": "Z"}


def three_products(bench: Bench) -> None:
    heading("M × N × K", "type", "route", "4M, TFLOP/s", "3M", "3M ÷ 4M")
    for case in bench.cases(_LARGE):
        a, b = noise(case.a, case.dtype, 0), noise(case.b, case.dtype, 1)
        backends = {method: backend_for(a, b, method=method) for method in _METHODS}
        runs = {method: partial(ours, backend, a, b) for method, backend in backends.items()}
        assert errors(runs["3m"](), a @ b)[1] < 1e-4
        four, three = (case.flops / time / 1e12 for time in bursts(runs, bench.repeats).values())
        sizes = f"{len(a)} × {b.shape[1]} × {len(b)}"
        row(sizes, case.dtype, backends["3m"].route.value, f"{four:.1f}", f"{three:.1f}", three / four)
    print()
    heading("operands", "type", "4M, real", "4M, imaginary", "3M, real", "3M, imaginary")
    for dtype in _TYPES:
        for name, factors in LOPSIDED.items():
            row(
                name,
                dtype,
                *(f"{x:.1e}" for x in _errors_of_parts(ceil_div(4096, bench.shrink), dtype, factors)),
            )


def _errors_of_parts(n: int, dtype: str, factors: Any) -> list[float]:
    """In one corner of each method's result, beside the host's product in higher precision."""
    a, b = noise((n, n), dtype, 0), noise((n, n), dtype, 1)
    for x, (real, imaginary) in zip((a, b), factors, strict=True):
        x.real *= real
        x.imag *= imaginary
    exact = a[:32].get().astype(np.clongdouble) @ b[:, :32].get()
    results = (ours(backend_for(a, b, method=method), a, b)[:32, :32].get() for method in _METHODS)
    return [
        float(np.linalg.norm(part(result - exact)) / np.linalg.norm(part(exact)))
        for result in results
        for part in (np.real, np.imag)
    ]


def _cublas(name: str, *arguments: Any) -> None:
    """A routine that CuPy links to but does not wrap, on the default stream. Arrays are passed by address."""
    cupy.cuda.cublas.setStream(cublas.handle(), 0)
    words = (
        x if isinstance(x, int) else x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
        for x in (cublas.handle(), *arguments)
    )
    assert not _library()[f"cublas{name}"](*map(ctypes.c_void_p, words))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(cupy.cuda.cublas.__file__)


def _race_herk(bench: Bench, case: Case) -> dict[str, float]:
    a, (n, k) = noise(case.a, case.dtype, 0), case.a[-2:]
    backend, out = backend_for(a, a.mT), cupy.zeros((*case.a[:-1], n), a.dtype)
    zero, one = (np.array(x, a.real.dtype) for x in (0, 1))

    def product(diagonal: int | None) -> Any:
        return ours(backend, a, elements.conjugated(a, cupy.empty).mT, diagonal)

    def theirs() -> None:
        """By columns, it is the upper triangle (1) of AᴴA (2)."""
        for matrix, result in zip(a.reshape(-1, n, k), out.reshape(-1, n, n), strict=True):
            _cublas(f"{_PREFIXES[case.dtype]}herk_v2", 1, 2, n, k, one, matrix, k, zero, result, n)

    theirs()
    assert errors(cupy.tril(product(0)), out)[0] < 1e-3  # cuBLAS's own error is over 1e-4 with a long K
    return bursts(
        {"herk": partial(product, 0), "whole": partial(product, None), "cuBLAS": theirs}, bench.repeats
    )


def herk(bench: Bench) -> None:
    heading("batch × N × K", "type", "ours, ms", "× our whole product", "× cuBLAS's ?herk")
    for case in bench.cases(_HERKS):
        mine, *others = _race_herk(bench, case).values()
        row(" × ".join(map(str, case.a)), case.dtype, 1e3 * mine, *(time / mine for time in others))


def _race_hemv(bench: Bench, name: str, dtype: str, side: int) -> dict[str, float]:
    """cuBLAS takes the whole matrix, by either triangle; we take the lower one's chunks."""
    n, conjugate = 16 * side, name == "hemv"
    a, x = noise((n, n), dtype, 0), cupy.ascontiguousarray(noise((8, n), dtype, 1))
    a = cupy.asfortranarray(a + (a.conj().T if conjugate else a.T))
    buffer, y = hemv_kernels.PieceBuffer(a.nbytes + (1 << 20), a.dtype, cupy.empty), cupy.empty_like(x)
    zero, one = (np.array(scalar, dtype) for scalar in (0, 1))
    cupy.cuda.Device().synchronize()
    with borrowed_stream() as copier:
        for rows, columns in cells(whole(a.shape), (side, side)):
            if rows.start >= columns.start:
                assert buffer.put(copier, rows.start, columns.start, a[index((rows, columns))].get())

    def one_pass(x: Any, y: Any) -> None:
        sums = hemv_kernels.new_sums(x, cupy.empty)
        buffer.add_to(sums, x, True, conjugate)
        hemv_kernels.round_sums(sums, y)

    contenders = {"ours": partial(one_pass, x[:1], y[:1]), "eight": partial(one_pass, x, y)}
    contenders |= {
        "LU"[uplo]: partial(_cublas, f"{_PREFIXES[dtype]}{name}_v2", uplo, n, one, a, n, x, 1, zero, y, 1)
        for uplo in range(2)
    }
    _cublas("SetAtomicsMode", 1)
    try:
        for run in contenders.values():
            y.fill(0)
            run()
            assert errors(y[0], a @ x[0])[0] < 1e-5
        return bursts(contenders, bench.repeats)
    finally:
        _cublas("SetAtomicsMode", 0)


def hemv(bench: Bench) -> None:
    side = ceil_div(1024, bench.shrink)
    n = 16 * side
    heading(f"n = {n}", "type", "ours, GB/s of one triangle", "cuBLAS", "ratio", "time of 8 vectors ÷ 1")
    for name, dtype in _HEMVS:
        mine, eight, *theirs = _race_hemv(bench, name, dtype, side).values()
        gigabytes, peer = n * (n + 1) / 2e9 * np.dtype(dtype).itemsize, min(theirs)
        row(name, dtype, round(gigabytes / mine), round(gigabytes / peer), peer / mine, eight / mine)
