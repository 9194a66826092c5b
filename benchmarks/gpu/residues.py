"""Products from residues on a GPU, with the guard on, beside cuBLAS. The operands are on the device."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.products import OTHER_SHAPES, SQUARES, backend_for, bursts, noise
from benchmarks.harness import Bench, heading, row
from dcgemm.backends.cuda.int8.residues import CudaResidues
from dcgemm.backends.cuda.library import cupy
from dcgemm.backends.protocol import Cancellation


def _ours(backend: CudaResidues, a: Any, b: Any) -> Any:
    left, right = backend.pad(a, cupy.empty), backend.pad(b.mT, cupy.empty)
    total = backend.multiply(left, right, None, cupy.empty, Cancellation())
    assert not total.fell_back
    return total.data[..., : a.shape[-2], : b.shape[-1]]


def squares(bench: Bench) -> None:
    """The errors are those of a corner, against a product in extended precision."""
    heading("case", "type", "cuBLAS, TFLOP/s", "residues", "ratio", "cuBLAS's error", "ours")
    thin = [case for case in OTHER_SHAPES if case.name == "beamformer"]
    for dtype, cases in ("complex64", SQUARES + thin), ("complex128", SQUARES):
        for case in bench.cases(cases):
            a, b = noise(case.a, dtype, 0), noise(case.b, dtype, 1)
            backend = CudaResidues(backend_for(a, b), a.shape[-1])
            contenders = {
                "cuBLAS": partial(cupy.matmul, a, b, out=a @ b),
                "ours": partial(_ours, backend, a, b),
            }
            corner = (*[-1] * (a.ndim - 2), slice(-24, None), slice(-24, None))
            exact = a[corner[:-1]].get().astype(np.clongdouble) @ b[(*corner[:-2], ..., corner[-1])].get()
            errors = [
                np.linalg.norm(run()[corner].get() - exact) / np.linalg.norm(exact)
                for run in contenders.values()
            ]
            peer, ours = (case.flops / taken / 1e12 for taken in bursts(contenders, bench.repeats).values())
            row(
                case.name,
                dtype,
                f"{peer:.1f}",
                f"{ours:.1f}",
                ours / peer,
                *(f"{float(x):.1e}" for x in errors),
            )
            cupy.get_default_memory_pool().free_all_blocks()
