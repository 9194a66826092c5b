"""The thin product, whose large factor is streamed: its kernel, and whole jobs."""

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.cpu.target import AVX2, AVX512, NEON
from dcgemm.backends.cpu.thin import CpuThin
from dcgemm.backends.model import Side
from dcgemm.core.region import cells, index, whole
from tests.backends.test_contract import STORAGE, dirty, pack, unpack
from tests.clusters import started
from tests.mishaps import cut_off
from tests.oracle import assert_product, random, stored

# The type, the vector unit, the large side, and the number of vectors.
KINDS = [("f4", AVX2, Side.A, 30), ("c8", AVX512, Side.B, 41), ("c16", NEON, Side.A, 1)]


def streamed(kind, large, small, grid=None, conjugate=False, steps=1):
    """large·smallᵀ, with K in so many equal steps."""
    dtype, target, side, _ = kind
    backend, total = CpuThin.for_vectors(np.dtype(dtype), target, side, small.shape[-2], conjugate), None
    for x, y in zip(np.split(large, steps, -1), np.split(small, steps, -1), strict=True):
        pieces = ((region, x[index(region)]) for region in cells(whole(x.shape), grid or x.shape))
        total = backend.stream(x.shape, pieces, pack(backend, Side(1 - side), y), total, dirty(backend))
    sides = large.shape[-2], small.shape[-2]
    result = unpack(backend, total, whole((*large.shape[:-2], *sides[:: -1 if side else 1])))
    return result.mT if side else result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("storage", STORAGE)
def test_the_large_factor_may_lie_in_any_way(kind, storage):
    large, small = STORAGE[storage](random((401, 600), kind[0])), random((kind[-1], 600), kind[0], 1)
    assert_product(streamed(kind, large, small), large, small.T)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("grid", [(1, 1, 1300), (2, 250, 1), (3, 5, 77), (1, 230, 1000)])
@pytest.mark.parametrize("order", "CF")
def test_pieces_steps_and_conjugates(kind, grid, order):
    large, small = random((3, 250, 2600), kind[0]), random((1, kind[-1], 2600), kind[0], 1)
    large = large if order == "C" else large.mT.copy().mT
    assert_product(streamed(kind, large, small, grid, conjugate=True, steps=2), large.conj(), small.mT)


def test_infinity_stays_in_its_row_and_shallow_pieces_do_not_drift():
    large, small = np.full((7, 20_000), 0.1, "f4"), np.ones((30, 20_000), "f4")
    large[6, 0] = np.inf
    result = streamed(KINDS[0], large, small, (7, 2))
    np.testing.assert_allclose(result[:6], 20_000 * float(large[0, 0]), rtol=1e-7)
    assert np.isposinf(result[6]).all()


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    values = random((3000, 2500))
    return values, stored(tmp_path_factory.mktemp("thin") / "a", values, chunks=(500, 1250), compressors=None)


@pytest.mark.parametrize(("op", "is_first"), [("N", True), ("C", True), ("T", False), ("C", False)])
def test_a_matrix_times_a_few_vectors_is_streamed_and_read_once(matrix, out, op, is_first):
    values, array = matrix
    depth = values.shape[is_first == (op == "N")]
    few = random((depth, 3) if is_first else (3, depth), seed=1)
    given, dense, name = (
        ((array, few), (values, few), "op_a") if is_first else ((few, array), (few, values), "op_b")
    )
    result = dcgemm.gemm(*given, out, memory="32MiB", threads=2, device="cpu", verify=True, **{name: op})
    assert_product(result.array[...], *dense, **{name: op})
    assert "streamed" in result.report.kernel
    assert result.report.bytes_read == result.plan.to_dict()["bytes_read"] < 1.05 * values.nbytes


def test_it_resumes_on_a_cluster(matrix, out):
    (values, array), few = matrix, random((2500, 3), seed=1)
    options = {"memory": "32MiB", "device": "cpu", "chunks": (500, 3)}
    with cut_off(after=1):
        dcgemm.gemm(array, few, out, threads=2, **options)
    with started(2) as client:
        result = dcgemm.gemm(array, few, out, client=client, **options)
    assert_product(result.array[...], values, few)
    assert "streamed" in result.report.kernel
    assert 0 < result.report.bytes_read < values.nbytes


@pytest.mark.parametrize("seed", range(6))
def test_batches_addends_and_absent_chunks(tmp_path, out, seed):
    rng = np.random.default_rng(seed)
    batch, rows, depth, count = (
        int(rng.integers(*span)) for span in ((2, 4), (900, 1100), (1200, 1500), (1, 9))
    )
    large, few = (
        random((batch, rows, depth), seed=seed),
        random((batch if seed % 2 else 1, depth, count), seed=7),
    )
    c, chunks = random((batch, rows, count), seed=8), (1 + seed % 2, *map(int, rng.integers(200, 500, 2)))
    large[: chunks[0], : chunks[1], : chunks[2]] = 0
    array = stored(tmp_path / "a", large, chunks=chunks, compressors=None)
    given = {"c": c, "alpha": 2j, "beta": -1}
    result = dcgemm.gemm(array, few, out, threads=1 + seed, device="cpu", missing="fill", **given)
    assert_product(result.array[...], large, few, **given)
    assert ("streamed" in result.report.kernel, result.report.absent_chunks) == (True, 1)
