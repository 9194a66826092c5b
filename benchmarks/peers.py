"""The other ways to do the job, each at its best: one BLAS thread per task, and our output's codec."""

from pathlib import Path
from typing import Any

import dask.array as da
import zarr
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits
from zarr.codecs import Crc32cCodec

from benchmarks.harness import Operands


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
