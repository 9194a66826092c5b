"""The other ways to do the job, each at its best: one BLAS thread per task, and our output's codec."""

import functools
import operator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits
from zarr.codecs import Crc32cCodec

from benchmarks.harness import Operands
from dcgemm.core.region import Region, ceil_div, cell_index, cells, cut, index, shape_of, whole


def _target(like: Any, out: str) -> Any:
    return zarr.create_array(
        out, shape=like.shape, chunks=like.chunksize, dtype=like.dtype, compressors=Crc32cCodec()
    )


def dask_array(operands: Operands, block: int | None = None, scheduler: Any = "threads") -> Any:
    """With `block`, it reads as many whole chunks at a time as make about block²."""

    def lazy(path: str) -> Any:
        array = zarr.open_array(path, mode="r")
        *batch, rows, columns = array.chunks
        wide = [n * max(1, round(block / n)) for n in (rows, columns)] if block else (rows, columns)
        return da.from_zarr(array, chunks=(*batch, *wide))

    a = lazy(operands.a)
    product = a @ (lazy(operands.b) if operands.case.b_chunks else a.conj().swapaxes(-1, -2))
    return store(product, operands.out, scheduler)


def store(array: Any, out: str, scheduler: Any = "threads") -> Any:
    """Compute a Dask array."""
    target = _target(array, out)
    with threadpool_limits(1):
        array.rechunk(target.chunks).store(target, lock=False, scheduler=scheduler)
    return target


def thread_pool(operands: Operands, block: int) -> Any:
    """Read every chunk into memory, multiply blocks with the BLAS, and write each as a raw chunk file.

    It has no budget, checksum or journal. Where the blocks are fewer than the cores, it splits K too.
    """
    stored = [zarr.open_array(path, mode="r") for path in (operands.a, operands.b)]
    a, b = (np.empty(x.shape, x.dtype) for x in stored)
    shape, chunks = (
        (*a.shape[:-1], b.shape[-1]),
        (*[1] * (a.ndim - 2), min(block, a.shape[-2]), min(block, b.shape[-1])),
    )
    target = zarr.create_array(operands.out, shape=shape, chunks=chunks, dtype=a.dtype, compressors=None)
    blocks = list(cells(whole(shape), chunks))
    depths = list(cut(range(a.shape[-1]), ceil_div(a.shape[-1], max(1, CPU_COUNT // len(blocks)))))

    def file(array: Any, region: Region) -> Path:
        return array.store.root.joinpath("c", *map(str, cell_index(region, array.chunks)))

    def read(array: Any, values: Any, region: Region) -> None:
        chunk = np.fromfile(file(array, region), array.dtype).reshape(array.chunks)
        values[index(region)] = chunk[index(whole(shape_of(region)))]

    def multiply(region: Region, k: range) -> Any:
        return a[index((*region[:-1], k))] @ b[index((*region[:-2], k, region[-1]))]

    def write(region: Region, parts: list[Future[Any]]) -> None:
        values = (
            functools.reduce(operator.iadd, [part.result() for part in parts])
            if parts
            else multiply(region, depths[0])
        )
        file(target, region).parent.mkdir(parents=True, exist_ok=True)
        missing = [(0, n - length) for n, length in zip(chunks, values.shape, strict=True)]
        (values if values.shape == chunks else np.pad(values, missing)).tofile(file(target, region))

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        for array, values in zip(stored, (a, b), strict=True):
            list(pool.map(functools.partial(read, array, values), cells(whole(array.shape), array.chunks)))
        parts = [[pool.submit(multiply, region, k) for k in depths if len(depths) > 1] for region in blocks]
        list(pool.map(write, blocks, parts))
    return target


def cubed_array(operands: Operands) -> Any:
    import cubed  # only this peer needs it

    work = Path(operands.out).with_name("work")
    spec = cubed.Spec(
        str(work),
        allowed_mem="4GB",
        executor_name="threads",
        executor_options={"max_workers": CPU_COUNT},
        zarr_compressor=None,
    )
    product = cubed.from_zarr(operands.a, spec=spec) @ cubed.from_zarr(operands.b, spec=spec)
    target = _target(product, operands.out)
    with threadpool_limits(1):
        cubed.store(product, target)
    return target
