"""Dense transposition, Zarr to Zarr. docs/performance.md gives the method."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.system import CPU_COUNT
from zarr.codecs import Crc32cCodec

import dcgemm
from benchmarks.cases import Case
from benchmarks.harness import Bench, Operands, heading, row
from dcgemm.core.region import Region, Shape, cells, index, whole


def _cases(shrink: int) -> list[Case]:
    """4 GiB each. `b` stands for the chunks that are asked of the result."""
    m, n = 16384 // shrink, 32768 // shrink
    return [
        Case("square", (m, n), (1024, 1024), (1024, 1024), (), "256MiB"),
        Case("mismatched", (m, n), (700, 900), (1000, 1000), (), "256MiB"),
        Case("rows", (m, n), (16, n), (32, m), (), "256MiB"),
    ]


def copy_files(operands: Operands) -> None:
    """The quickest copy there is: nothing is decoded, and the bytes never leave the kernel."""
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        shutil.copytree(operands.a, operands.out, copy_function=partial(pool.submit, shutil.copyfile))


def _target(operands: Operands, shape: Shape, chunks: Shape) -> Any:
    dtype = operands.case.dtype
    return zarr.create_array(operands.out, shape=shape, chunks=chunks, dtype=dtype, compressors=Crc32cCodec())


def copy_array(operands: Operands) -> None:
    """By Zarr, a chunk to a thread, into our output's codec."""
    source = zarr.open_array(operands.a, mode="r")
    target = _target(operands, source.shape, source.chunks).with_config({"write_empty_chunks": True})

    def copy(chunk: Region) -> None:
        target[index(chunk)] = source[index(chunk)]

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(copy, cells(whole(source.shape), source.chunks)))


def dask_array(operands: Operands) -> Any:
    target = _target(operands, operands.case.a[::-1], operands.case.b)
    da.from_zarr(operands.a).T.rechunk(target.chunks).store(target, lock=False, scheduler="threads")
    return target


def _check(operands: Operands, result: Any) -> None:
    if result is not None:
        expected = zarr.open_array(operands.a, mode="r")[-50:, -70:].T
        np.testing.assert_array_equal(getattr(result, "array", result)[-70:, -50:], expected)


def dense(bench: Bench) -> None:
    heading(
        "seconds", "passes", "files", "array", "dcgemm", "dask.array", "÷ files", "÷ array", "× dask.array"
    )
    dcgemm.transpose(np.ones((256, 256), np.complex64))  # compiles the kernel
    for case in replace(bench, shrink=1).cases(_cases(bench.shrink)):
        operands = bench.stored(case)
        ours = partial(dcgemm.transpose, operands.a, operands.out, chunks=case.b, memory=case.memory)
        contenders = {
            "files": partial(copy_files, operands),
            "array": partial(copy_array, operands),
            "ours": partial(ours, progress=False),
        }
        passes = ours(dry_run=True).plan.to_dict()["passes"]
        t = bench.race(contenders, partial(_check, operands))
        t |= bench.race({"dask": partial(dask_array, operands)}, partial(_check, operands), repeats=1)
        row(
            case.name,
            passes,
            *t.values(),
            t["ours"] / t["files"],
            t["ours"] / t["array"],
            t["dask"] / t["ours"],
        )
