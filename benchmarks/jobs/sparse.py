"""CSR transposition and sparse × dense, beside SciPy and cuSPARSE. docs/performance.md gives the method."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import zarr

import dcgemm
from benchmarks.gpu.products import bursts
from benchmarks.harness import Bench, heading, noise, row
from dcgemm.backends.cuda.kernels.transposition import transposed
from dcgemm.backends.cuda.library import cupy

MEMBERS = "indptr", "indices", "data"
SKEWS = {"uniform": 1, "power-law": 5}
LEAST_BUDGET = 12 << 20


def matrices(bench: Bench, n: int, entries: int, dtype: str = "complex64") -> Iterator[tuple[str, Any]]:
    """n × n. The first r rows, and columns, in some random order hold (r / n)^(1 / skew) of the entries."""
    n, entries = n // bench.shrink**2, entries // bench.shrink**2
    for name, skew in SKEWS.items():
        random = np.random.default_rng(0)
        lengths = np.diff(np.round(entries * np.linspace(0, 1, n + 1) ** (1 / skew)))
        indptr = np.cumsum([0, *random.permutation(lengths)]).astype(np.int32)
        indices = random.permutation(n).astype(np.int32)[(n * random.random(entries) ** skew).astype(int)]
        yield name, scipy.sparse.csr_array((values((entries,), dtype), indices, indptr), (n, n))


def values(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Any:
    drawn = noise(shape, "complex64", seed)
    return drawn if dtype == "complex64" else drawn.real.astype(dtype)


def assert_equal(expected: Any, made: Any) -> None:
    made = getattr(made, "array", made)
    for member in MEMBERS:
        found = made[member][...] if isinstance(made, zarr.Group) else getattr(made, member)
        assert np.array_equal(found, getattr(expected, member)), f"{member} differs from SciPy's"


def transpose(bench: Bench) -> None:
    heading("seconds", "SciPy", "dcgemm", "× SciPy", "Zarr to Zarr", "the same in a quarter of its size")
    path, out = (str(bench.folder / name) for name in ("a", "out"))
    for name, a in matrices(bench, 2_000_000, 50_000_000):
        group = zarr.create_group(path, overwrite=True)
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": a.shape})
        for member in MEMBERS:
            array = getattr(a, member)
            group.create_array(member, data=array, chunks=(min(len(array), 1 << 18),), compressors=None)
        quarter = max(sum(getattr(a, member).nbytes for member in MEMBERS) // 4, LEAST_BUDGET)
        run = partial(dcgemm.transpose, progress=False)
        run(a[:1])  # which compiles the kernels
        t = bench.race(
            {
                "scipy": lambda a=a: a.T.tocsr(),
                "dcgemm": partial(run, a),
                "stored": partial(run, path, out),
                "quarter": partial(run, path, out, memory=quarter),
            },
            partial(assert_equal, a.T.tocsr()),
        )
        row(name, t["scipy"], t["dcgemm"], t["scipy"] / t["dcgemm"], t["stored"], t["quarter"])
        shutil.rmtree(path)


def product(bench: Bench) -> None:
    heading("seconds", "type", "op", "SciPy", "dcgemm", "× SciPy")
    for dtype in ("complex64", "float32"):
        for name, a in matrices(bench, 500_000, 10_000_000, dtype):
            x = values((a.shape[0], 64), dtype, seed=1)
            dcgemm.gemm(a[:1], x)
            for op, operator in (("N", a), ("C", a.conj().T)):
                expected = operator @ x[:, -1].astype(np.complex128)

                def check(made: Any, expected: Any = expected) -> None:
                    np.testing.assert_allclose(
                        np.asarray(made)[:, -1], expected, atol=1e-4 * abs(expected).max()
                    )

                ours = partial(dcgemm.gemm, a, x, op_a=op, progress=False, device="cpu")
                t = bench.race({"scipy": partial(operator.__matmul__, x), "dcgemm": ours}, check)
                row(name, dtype, op, *t.values(), t["scipy"] / t["dcgemm"])


def on_gpu(bench: Bench) -> None:
    from cupyx import cusparse
    from cupyx.scipy.sparse import csr_matrix

    heading("milliseconds", "type", "cuSPARSE", "dcgemm", "× cuSPARSE", "from and to the host")
    for dtype in ("complex64", "float32"):
        for name, a in matrices(bench, 2_000_000, 50_000_000, dtype):
            arrays, expected = [cupy.asarray(getattr(a, member)) for member in MEMBERS], a.T.tocsr()
            ours = partial(transposed, *arrays, a.shape[1])
            theirs = partial(cusparse.csr2cscEx2, csr_matrix(tuple(arrays[::-1]), shape=a.shape))
            assert_equal(expected, scipy.sparse.csr_array(tuple(x.get() for x in ours()[::-1]), a.shape))
            assert np.array_equal(theirs().indices.get(), expected.indices)
            t = bursts({"cusparse": theirs, "dcgemm": ours}, bench.repeats)
            whole = partial(dcgemm.transpose, a, device="cuda", progress=False)
            t |= bench.race({"whole": whole}, partial(assert_equal, expected))
            row(
                name,
                dtype,
                1e3 * t["cusparse"],
                1e3 * t["dcgemm"],
                t["cusparse"] / t["dcgemm"],
                1e3 * t["whole"],
            )
