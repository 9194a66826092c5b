"""The resident memory that each kind of job adds to a warmed-up process, at two sizes ten times apart."""

import ctypes
import itertools
import math
import multiprocessing
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import zarr

import dcgemm
from benchmarks.cases import Shape
from benchmarks.harness import Bench, heading, noise, row
from dcgemm import workflows
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.api.convert import RawFormat, convert
from dcgemm.core.region import cells, index, shape_of, whole

MIB = 1 << 20


class Folder(NamedTuple):
    """Stores the operands of one call."""

    path: Path

    def __call__(self, name: str, shape: Shape, chunks: Shape, value: float | None = None) -> Path:
        chunks, dtype = tuple(map(min, chunks, shape)), "complex64" if value is None else "float32"
        array = zarr.create_array(self.path / name, shape=shape, chunks=chunks, dtype=dtype, compressors=None)
        values = noise(chunks, dtype) if value is None else np.full(chunks, value, dtype)
        for region in cells(whole(shape), chunks):
            array[index(region)] = values[index(whole(shape_of(region)))]
        return self.path / name

    def permutation(self, rows: int) -> Path:
        """Store a CSR matrix with one entry in each row."""
        encoding: Any = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [rows, rows]}
        group = zarr.create_group(self.path / "csr", attributes=encoding)
        members = {
            "data": noise((rows,), "complex64"),
            "indices": np.random.default_rng(0).permutation(rows),
            "indptr": np.arange(rows + 1),
        }
        for name, values in members.items():
            group.create_array(name, data=values, chunks=(1 << 15,), compressors=None)
        return self.path / "csr"


Call = Callable[..., Any]  # takes `out` and the options


class Case(NamedTuple):
    size: int  # the usual one
    call: Callable[[Folder, int], Call]
    budget: int | None = None  # by default the least, as a refusal names it


def _square(stored: Folder, elements: int) -> Call:
    shape = (math.isqrt(elements),) * 2
    return partial(dcgemm.gemm, stored("a", shape, (1024, 1024)), stored("b", shape, (1024, 1024)))


def _deep(stored: Folder, k: int) -> Call:
    return partial(dcgemm.gemm, stored("a", (256, k), (256, 2048)), stored("b", (k, 256), (2048, 256)))


def _thin(op: str, stored: Folder, rows: int) -> Call:
    a, b = stored("a", (rows, 2048), (256, 1024)), stored("b", (2048 if op == "N" else rows, 16), (2048, 16))
    return partial(dcgemm.gemm, a, b, op_a=op)


def _batches(stored: Folder, count: int) -> Call:
    return partial(dcgemm.herk, stored("a", (count, 2, 3), (20_000, 2, 3)), method="3m", verify=True)


def _rows(operation: Any, stored: Folder, rows: int, **options: Any) -> Call:
    return partial(operation, stored("a", (rows, 4), (1 << 15, 4)), stored("b", (4, 4), (4, 4)), **options)


def _chunks(stored: Folder, count: int) -> Call:
    a = stored("a", (16 * count, 8), (16, 8))
    return partial(dcgemm.gemm, a, stored("b", (8, 8), (8, 8)), chunks=(16, 8))


def _powers(integrate: int | None, stored: Folder, columns: int) -> Call:
    operands = stored("a", (4, 4), (4, 4)), stored("b", (4, columns), (4, 1 << 15))
    return partial(dcgemm.gemm, *operands, reduce="power", integrate=integrate or columns)


def _transposition(stored: Folder, elements: int) -> Call:
    side = math.isqrt(elements)
    return partial(dcgemm.transpose, stored("a", (side, side), (8, side)), chunks=(8, side))


def _series(stored: Folder, length: int) -> Call:
    return partial(dcgemm.series, stored("x", (length,), (1 << 17,), 0.5), ["exp", "sin"])


def _sparse_product(stored: Folder, rows: int) -> Call:
    return partial(dcgemm.gemm, stored.permutation(rows), stored("b", (rows, 1), (1 << 15, 1)))


def _job(stored: Folder, count: int) -> Call:
    x = stored("x", (count, 2, 3), (20_000, 2, 3))

    def program(out: Path, **options: Any) -> None:
        with dcgemm.job(out, **options) as job:
            job.run(lambda job: job.map(np.conj, job.herk(x, "work/products"), "conjugates", key="v1"))

    return program


def _correlate(stored: Folder, integrations: int) -> Call:
    return partial(workflows.correlate.run, stored("x", (2 * integrations, 2), (1 << 15, 2)), integrate=2)


def _beamform(stored: Folder, beams: int) -> Call:
    x, angles = stored("x", (16, 4), (16, 4)), np.linspace(0, 90, 2 * beams).reshape(beams, 2)
    array = {"positions": np.eye(4, 3), "directions": angles, "frequency": 1e9}
    return partial(workflows.beamform.run, x, **array)


def _coils(stored: Folder, spokes: int) -> Call:
    kspace = stored("x", (8, spokes, 8), (8, 512, 8))
    return partial(workflows.coils.run, kspace, axes="coil,spoke,sample", virtual_coils=2)


def _empty_rows(stored: Folder, rows: int) -> Call:
    stored.path.mkdir()
    file = stored.path / "a.mtx"
    file.write_text(f"%%MatrixMarket matrix coordinate real general\n{rows} 1 1\n1 1 1")
    return lambda out, **options: convert(str(file), out, RawFormat(), **options)


def _filter_bank(stored: Folder, samples: int) -> Call:
    x = dcgemm.open(stored("x", (max(samples, 2048), 16), (1 << 14, 16)))
    return partial(dcgemm.herk, x.channelise(0, 256, taps=8).transpose(1, 2, 0))


def _gzipped(stored: Folder, columns: int) -> Call:
    stored.path.mkdir()
    with h5py.File(stored.path / "x.h5", "w") as file:
        values = np.resize(noise((64, 4096), "complex64"), (64, columns))
        file.create_dataset("x", data=values, chunks=(64, min(columns, 4096)), compression=1)
    return partial(dcgemm.herk, stored.path / "x.h5" / "x")


def _einsum(stored: Folder, length: int) -> Call:
    a, b = (stored(name, (length, 8, 4, 4), (4096, 8, 4, 4)) for name in "ab")
    return partial(dcgemm.einsum, "ijkl,imkl->ijm", a, b)


def _svd(stored: Folder, rows: int) -> Call:
    return partial(dcgemm.svd, stored("x", (max(rows, 64), 64), (1 << 13, 64)), 4, center=True, iterations=1)


def _cholesky(stored: Folder, elements: int) -> Call:
    side = math.isqrt(elements)
    zarr.create_array(
        stored.path / "a", data=np.eye(side, dtype="complex64"), chunks=(256, 256), compressors=None
    )
    return partial(dcgemm.cholesky, stored.path / "a")


CASES = {
    "square": Case(4096**2, _square, 256 * MIB),
    "deep": Case(65_536, _deep, 64 * MIB),
    "thin": Case(12_000, partial(_thin, "N"), 16 * MIB),
    "thin and deep": Case(12_000, partial(_thin, "C"), 16 * MIB),
    "batches": Case(10**6, _batches, 32 * MIB),
    "rows": Case(10**6, partial(_rows, dcgemm.gemm, verify=True)),
    "chunks": Case(5_000, _chunks),
    "integrations": Case(2 * 10**6, partial(_powers, 2)),
    "one integration": Case(2 * 10**6, partial(_powers, None)),
    "quadratic forms": Case(10**6, partial(_rows, dcgemm.quadform)),
    "transposition": Case(2048**2, _transposition, 32 * MIB),
    "series": Case(4 * 10**6, _series),
    "sparse product": Case(10**6, _sparse_product, 48 * MIB),
    "sparse transposition": Case(10**6, lambda stored, n: partial(dcgemm.transpose, stored.permutation(n))),
    "job with a map": Case(10**6, _job),
    "correlate's integrations": Case(10**6, _correlate, 32 * MIB),
    "beamform's beams": Case(10**5, _beamform, 32 * MIB),
    "coils' spokes": Case(10**4, _coils, 32 * MIB),
    "filter bank": Case(10**6, _filter_bank, 48 * MIB),
    "gzipped HDF5": Case(10**5, _gzipped, 32 * MIB),
    "einsum": Case(10**5, _einsum, 48 * MIB),
    "cov": Case(10**5, lambda stored, n: partial(dcgemm.cov, stored("x", (64, n), (64, 4096))), 32 * MIB),
    "svd": Case(10**5, _svd, 48 * MIB),
    "cholesky": Case(1300**2, _cholesky, 32 * MIB),
    "a file's empty rows": Case(5 * 10**7, _empty_rows, 64 * MIB),
}


def least_budget(call: Call) -> int:
    """Read the least budget from the refusal of a smaller one."""
    try:
        call(memory=MIB)
    except dcgemm.DcgemmError as error:
        if named := re.search(r'memory="(\d+)MiB"', str(error)):
            return int(named[1]) * MIB
        raise
    raise AssertionError("1 MiB was not refused")


def _status(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def _added(name: str, size: int, folder: Path) -> tuple[int, int, int]:
    """Give the bytes of the inputs and the output, the budget, and the peak that the call added."""
    case = CASES[name]
    call = partial(
        case.call(Folder(folder), size), out=folder / "out", threads=2, device="cpu", progress=False
    )
    budget = case.budget or least_budget(call)
    if isinstance(plan := getattr(call(memory=budget, dry_run=True), "plan", None), ProductPlan):
        plan.backend.prepare()  # another size may have another tile, and the compiler is outside the budget
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse what earlier ones have freed
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    call(memory=budget)
    added = _status("VmHWM") - before
    stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    shutil.rmtree(folder)
    return stored, budget, added


def measure(name: str, sizes: list[int], folder: Path) -> list[tuple[int, int, int]]:
    """Run a case at each size in one fresh process, in which a first call has compiled the kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return list(process.map(partial(_added, name, folder=folder / "case"), [sizes[0], *sizes]))[1:]


def memory(bench: Bench) -> None:
    heading("what grows", "from", "budget, MiB", "added", "ten times that: data, GiB", "budget, MiB", "added")
    chosen, over = (name for name in CASES if not bench.only or name in bench.only), []
    for name in itertools.islice(chosen, bench.most):
        size = max(CASES[name].size // bench.shrink**2 // 2 * 2, 2)
        usual, tenfold = measure(name, [size, 10 * size], bench.folder)
        mib = [round(nbytes / MIB) for nbytes in (*usual[1:], *tenfold[1:])]
        row(name, f"{size:,}", *mib[:2], tenfold[0] / 2**30, *mib[2:])
        over += [name] * any(added > budget for _, budget, added in (usual, tenfold))
    if over and bench.shrink == 1:
        sys.exit(f"over the budget: {', '.join(over)}")
