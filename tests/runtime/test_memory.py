"""`memory=` bounds what a job adds to the resident memory of a warmed-up process."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import zarr

from dcgemm.runtime.workers.pool import Pool
from tests.oracle import assert_product, random, stored

pytestmark = pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK),
    reason="resetting the peak of resident memory needs Linux",
)

MiB = 1 << 20
BUDGET = 48 * MiB
M, N, K = 2048, 2048, 4096  # each operand takes 64 MiB
SAMPLE = slice(None, None, 89)

MEASURE = """
import re
from pathlib import Path

import numpy as np
import zarr

import dcgemm
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.target import host_target

def status(name):
    return int(re.search(name + r":\\s+(\\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

small = zarr.create_array("small.zarr", data=np.ones((64, 64), "complex64"))
dcgemm.gemm(small, small, "warm.zarr", threads=2, compressors="zstd")
CpuBackend.for_shape(small.dtype, host_target(), 1, *{sizes}).prepare()

Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
result = dcgemm.gemm({arguments}, memory={memory}, threads=2)
print(status("VmHWM") - before)
np.save("sample.npy", result.array[{sample}, {sample}])
"""


def assert_within_budget(folder, arguments, a, b, memory=BUDGET):
    """`arguments` are those of `gemm`, as source code."""
    script = MEASURE.format(sizes=(len(a), *b.shape[::-1]), arguments=arguments, memory=memory, sample=SAMPLE)
    added = int(subprocess.check_output([sys.executable, "-c", script], cwd=folder))
    assert_product(np.load(folder / "sample.npy"), a[SAMPLE], b[:, SAMPLE])
    assert added / MiB <= memory / MiB


@pytest.fixture(scope="module")
def operands():
    return random((M, K), seed=1), random((K, N), seed=2)


@pytest.fixture(scope="module")
def files(operands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operands")
    for name, values in zip("ab", operands, strict=True):
        stored(folder / f"{name}.zarr", values, chunks=(512, 512), compressors=zarr.codecs.ZstdCodec())
        np.save(folder / f"{name}.npy", values)
    return list(folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "memory"),
    [
        pytest.param("'a.zarr', 'b.zarr', 'out.zarr'", BUDGET, id="compressed operands"),
        pytest.param("'a.npy', 'b.npy', 'out.zarr'", BUDGET, id="npy files"),
        pytest.param("np.load('a.npy', 'r'), np.load('b.npy', 'r'), 'out.zarr'", BUDGET, id="memmaps"),
        pytest.param("'a.zarr', 'b.zarr'", BUDGET + M * N * 8, id="result in memory"),
        pytest.param(
            "'a.zarr', 'b.zarr', 'out.zarr', chunks=(128, 128), shards=(512, 512), compressors='zstd'",
            BUDGET,
            id="sharded and compressed output",
        ),
    ],
)
def test_operands_larger_than_the_budget(operands, files, tmp_path, arguments, memory):
    for file in files:
        (tmp_path / file.name).symlink_to(file)
    assert_within_budget(tmp_path, arguments, *operands, memory)


@pytest.mark.parametrize("k", [1 << 13, 1 << 17])
def test_memory_does_not_grow_with_k(tmp_path, k):
    a = np.tile(random((256, 1 << 13)), k >> 13)
    stored(tmp_path / "a.zarr", a, chunks=(256, 1024), compressors=None)
    assert_within_budget(tmp_path, "'a.zarr', 'a.zarr', 'out.zarr', op_b='T'", a, a.T, 32 * MiB)


def test_a_pool_takes_back_a_buffer_that_only_a_cycle_holds():
    pool, byte = Pool(1 << 20), np.dtype(np.uint8)
    cycle = [pool.allocate((pool.limit,), byte)]
    cycle.append(cycle)
    gc.collect()  # which makes it old, so that no collection comes by itself
    del cycle
    pool.allocate((pool.limit,), byte)
    assert pool.held == pool.limit
