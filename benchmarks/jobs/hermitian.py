"""Hermitian products, Zarr to Zarr."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import dcgemm
from benchmarks import peers
from benchmarks.cases import HERMITIAN, TRIANGLE
from benchmarks.harness import Bench, Operands, heading, row
from benchmarks.openblas import routine


def herk(bench: Bench) -> None:
    heading("seconds", "dask.array", "gemm", "herk", "× dask.array", "× gemm", "read ÷ A", "floor", "÷ floor")
    for case in bench.cases(HERMITIAN):
        operands = bench.stored(case)
        options = {
            "out": operands.out,
            "memory": case.memory,
            "progress": False,
            "device": "cpu",
            "method": "4m",
        }
        contenders = {
            "dask": partial(peers.dask_array, operands),
            "gemm": partial(dcgemm.gemm, operands.a, operands.a, op_b="C", **options),
            "herk": partial(dcgemm.herk, operands.a, **options),
        }
        report = dcgemm.herk(operands.a, **options).report  # which also compiles the kernels
        shutil.rmtree(operands.out)
        t = bench.race(contenders, lambda made, check=operands.check: check(getattr(made, "array", made)))
        read = report.bytes_read / (8 * math.prod(case.a))
        floor = _floor(bench, operands)
        row(
            case.name,
            *t.values(),
            t["dask"] / t["herk"],
            t["gemm"] / t["herk"],
            read,
            floor,
            t["herk"] / floor,
        )


def _floor(bench: Bench, operands: Operands) -> float:
    """Reading A's files once and writing the result's bytes, plus OpenBLAS's `cherk` on A in memory."""
    files = [file for file in Path(operands.a, "c").rglob("*") if file.is_file()]
    a = zarr.open_array(operands.a)[...].reshape(-1, *operands.case.a[-2:])
    out, one, zero = np.zeros((len(a), a.shape[1], a.shape[1]), a.dtype), np.float32(1), np.float32(0)
    cherk, (_, n, k) = routine("herk", a.dtype), a.shape

    def read(share: int) -> None:
        room = bytearray(files[0].stat().st_size)
        for path in files[share::CPU_COUNT]:
            with path.open("rb", buffering=0) as file:
                file.readinto(room)

    def multiply(share: int) -> None:
        for matrix, result in zip(a[share::CPU_COUNT], out[share::CPU_COUNT], strict=True):
            cherk(b"L", b"C", n, k, one, matrix, k, zero, result, n)

    def all_of_it() -> None:
        with ThreadPoolExecutor(CPU_COUNT) as pool, threadpool_limits(1 if len(a) > 1 else None):
            for stage in (read, multiply):
                list(pool.map(stage, range(CPU_COUNT)))
        out.tofile(bench.folder / "written")

    return bench.race({"floor": all_of_it})["floor"]


def hemv(bench: Bench) -> None:
    heading("seconds", "dask.array", "gemm", "hemm", "operator, all kept", "read ÷ the full matrix")
    for case in bench.cases([TRIANGLE]):
        operands = bench.stored(case)
        x, options = (
            zarr.open_array(operands.b)[:, 0],
            {"memory": case.memory, "progress": False, "device": "cpu"},
        )
        report = dcgemm.hemm(operands.a, x, **options).report
        dcgemm.gemm(operands.a, x, **options)
        operator = dcgemm.operator(operands.a, hermitian=True, memory="2GiB", device="cpu")
        np.testing.assert_array_equal(operator @ x, dcgemm.hemm(operands.a, x, **options))
        t = bench.race(
            {
                "dask": partial(peers.dask_array, operands),
                "gemm": partial(dcgemm.gemm, operands.a, x, **options),
                "hemm": partial(dcgemm.hemm, operands.a, x, **options),
                "operator": partial(operator.matvec, x),
            }
        )
        row(f"n = {len(x):,}", *t.values(), f"{report.bytes_read / (8 * len(x) ** 2):.1%}")
