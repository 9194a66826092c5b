"""3M beside 4M on one core: speed, bytes and error. At full size it also draws docs/3m.png."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import dcgemm
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.kernels.products import Stages
from benchmarks.openblas import routine
from benchmarks.peak import fma_peak

PICTURE = Path(__file__).parents[2] / "docs" / "3m.png"

_TYPES, _METHODS = ("complex64", "complex128"), ("4m", "3m")
_SIDES = (16, 32, 64, 128, 256, 512, 1024)
_SMALLNESS = 10.0 ** -np.arange(9)

# The factors of the real and the imaginary part, in A and in B.
LOPSIDED = {
    "noise": ((1, 1), (1, 1)),
    "Im A × 1e-6": ((1, 1e-6), (1, 1)),
    "Im A and Re B × 1e-6": ((1, 1e-6), (1e-6, 1)),
    "Re A and Im B × 1e-6": ((1e-6, 1), (1, 1e-6)),
    "Im A and Im B × 1e-6": ((1, 1e-6), (1, 1e-6)),
    "Re A and Re B × 1e-6": ((1e-6, 1), (1e-6, 1)),
}


def study(bench: Bench) -> None:
    _block(bench)
    gains = _sizes(bench)
    _accuracy(bench)
    errors = [_errors(*_operands(bench, "complex64", (1, small), (1, small))) for small in _SMALLNESS]
    _draw(gains, np.array(errors), PICTURE if bench.shrink == 1 else bench.folder / PICTURE.name)


def _race(bench: Bench, contenders: dict[str, Callable[[], Any]], expected: Any) -> dict[str, float]:
    def check(result: Any) -> None:
        assert abs(result - expected).max() < 1e-5 * abs(expected).max()

    with threadpool_limits(1):
        return bench.race(contenders, check, repeats=2 * bench.repeats - 1)


def _openblas(name: str, a: Any, b: Any) -> Callable[[], Any] | None:
    blas, out, n = routine(name, a.dtype), np.zeros_like(a), len(a)
    zero, one = np.arange(2, dtype=a.dtype)

    def run() -> Any:
        blas(b"N", b"N", n, n, n, one, b, n, a, n, zero, out, n)  # in Fortran's order, Cᵀ = Bᵀ·Aᵀ
        return out

    return blas and run


def _megabytes(stages: Stages) -> tuple[int, int]:
    """Written by the pads, and loaded from their results by all tiles together."""
    a, b = stages.packed
    loaded = a.nbytes * math.ceil(b.rows / b.width) + b.nbytes * math.ceil(a.rows / a.width)
    return round((a.nbytes + b.nbytes) / 1e6), round(loaded / 1e6)


def _block(bench: Bench) -> None:
    n = math.ceil(2048 / bench.shrink)
    heading(f"{n}³", "method", "GFLOP/s", "÷ ?gemm", "share of the FMA peak", "packed, MB", "loaded, MB")
    for dtype in _TYPES:
        a, b = noise((n, n), dtype, 0), noise((n, n), dtype, 1)
        ours = {method.upper(): Stages(a, b, method) for method in _METHODS}
        theirs = {f"OpenBLAS ?{name}": _openblas(name, a, b) for name in ("gemm", "gemm3m")}
        contenders = {name: stages.all for name, stages in ours.items()}
        contenders |= {name: run for name, run in theirs.items() if run}
        before = fma_peak(1, dtype, bench.shrink)
        seconds = _race(bench, contenders, a @ b)
        peak = max(before, fma_peak(1, dtype, bench.shrink))
        for name, time in seconds.items():
            done = (6 if "3M" in name.upper() else 8) * n**3 / time
            ratio = seconds.get("OpenBLAS ?gemm", math.nan) / time
            moved = _megabytes(ours[name]) if name in ours else ("", "")
            row(dtype, name, 8 * n**3 / time / 1e9, ratio, f"{done / peak:.1%}", *moved)


def _sizes(bench: Bench) -> dict[str, list[float]]:
    """Batches of square products, with 32 MiB to an operand."""
    sides, gains = [math.ceil(n / bench.shrink) for n in _SIDES], {dtype: [] for dtype in _TYPES}
    print()
    heading("speed of 3M ÷ 4M, batches of n³", *map(str, sides))
    for dtype in _TYPES:
        for n in sides:
            batch = math.ceil((32 << 20) / np.dtype(dtype).itemsize / (n * bench.shrink) ** 2 / bench.shrink)
            a, b = noise((batch, n, n), dtype, 0), noise((batch, n, n), dtype, 1)
            seconds = _race(bench, {method: Stages(a, b, method).all for method in _METHODS}, a @ b)
            gains[dtype].append(seconds["4m"] / seconds["3m"])
        row(dtype, *gains[dtype])
    return gains


def _operands(bench: Bench, dtype: str, *factors: tuple[float, float]) -> tuple[Any, Any]:
    depth = math.ceil(2048 / bench.shrink)
    a, b = noise((64, depth), dtype, 0), noise((depth, 64), dtype, 1)
    for x, (real, imaginary) in zip((a, b), factors, strict=True):
        x.real *= real
        x.imag *= imaginary
    return a, b


def _errors(a: Any, b: Any) -> list[float]:
    """Of the real and the imaginary part of each method's result, each relative to that part's own norm."""
    wide = np.complex128 if a.dtype == np.complex64 else np.clongdouble
    exact = a.astype(wide) @ b.astype(wide)
    return [
        float(np.linalg.norm(part(result - exact)) / np.linalg.norm(part(exact)))
        for result in (Stages(a, b, method).out for method in _METHODS)
        for part in (np.real, np.imag)
    ]


def _accuracy(bench: Bench) -> None:
    print()
    heading("operands", "type", "4M, real", "4M, imaginary", "3M, real", "3M, imaginary", "verify on 3M")
    for dtype in _TYPES:
        for name, factors in LOPSIDED.items():
            a, b = _operands(bench, dtype, *factors)
            verdict = dcgemm.verify(a, b, Stages(a, b, "3m").out, progress=False)
            row(name, dtype, *(f"{x:.1e}" for x in _errors(a, b)), "passes" if verdict.ok else "fails")


def _draw(gains: dict[str, list[float]], errors: Any, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    speed, real, imaginary = figure.subplots(1, 3)
    for (dtype, gain), color in zip(gains.items(), ("C2", "C4"), strict=True):
        speed.plot(range(len(_SIDES)), gain, "o-", color=color, label=dtype)
    speed.axhline(1, color="gray", linewidth=0.8)
    speed.axhline(4 / 3, color="gray", linestyle=":", label="4/3")
    speed.set(title="Speed of 3M ÷ 4M, with pad and combine", xlabel="n, in batches of n × n × n")
    speed.set_xticks(range(len(_SIDES)), map(str, _SIDES))
    for part, (axes, name) in enumerate(((real, "real"), (imaginary, "imaginary"))):
        axes.loglog(_SMALLNESS, errors[:, part], "o-", label="4M")
        axes.loglog(_SMALLNESS, errors[:, 2 + part], "x--", label="3M")
        axes.set(title=f"Relative error of the {name} part", ylim=(1e-8, 1e2))
        axes.set(xlabel="|Im| ÷ |Re| in both operands, complex64", xlim=(3, _SMALLNESS[-1] / 3))
    for axes in figure.axes:
        axes.legend()
    figure.savefig(path, dpi=90)
