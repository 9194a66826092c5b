"""Hermitian products, Zarr to Zarr."""

import math
import shutil
from functools import partial

import numpy as np
import zarr

import dcgemm
from benchmarks import peers
from benchmarks.cases import HERMITIAN, TRIANGLE
from benchmarks.harness import Bench, heading, row


def herk(bench: Bench) -> None:
    heading("seconds", "dask.array", "gemm", "herk", "× dask.array", "× gemm", "read ÷ A")
    for case in bench.cases(HERMITIAN):
        operands = bench.stored(case)
        options = {"out": operands.out, "memory": case.memory, "progress": False}
        contenders = {
            "dask": partial(peers.dask_array, operands),
            "gemm": partial(dcgemm.gemm, operands.a, operands.a, op_b="C", **options),
            "herk": partial(dcgemm.herk, operands.a, **options),
        }
        report = dcgemm.herk(operands.a, **options).report  # which also compiles the kernels
        shutil.rmtree(operands.out)
        t = bench.race(contenders, lambda made, check=operands.check: check(getattr(made, "array", made)))
        read = report.bytes_read / (8 * math.prod(case.a))
        row(case.name, *t.values(), t["dask"] / t["herk"], t["gemm"] / t["herk"], read)


def hemv(bench: Bench) -> None:
    heading("seconds", "dask.array", "gemm", "hemm", "operator, all kept", "read ÷ the full matrix")
    for case in bench.cases([TRIANGLE]):
        operands = bench.stored(case)
        x, options = zarr.open_array(operands.b)[:, 0], {"memory": case.memory, "progress": False}
        report = dcgemm.hemm(operands.a, x, **options).report
        dcgemm.gemm(operands.a, x, **options)
        operator = dcgemm.operator(operands.a, hermitian=True, memory="2GiB")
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
