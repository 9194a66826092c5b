"""Sparse × dense."""

import itertools

import dask.array
import numpy as np
import pytest
import scipy.sparse

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import started
from tests.csr import assert_transpose, matrix, stored_csr
from tests.mishaps import RECORD, assert_does_not_open, assert_same_bits, cut_off, values_at
from tests.oracle import abs1, assert_product, raises, random, stored

SCALARS = {"alpha": 0.7 - 0.9j, "beta": 1.3 - 1.1j}


def canonical(*arguments, **keywords):
    """Duplicates would cancel in the dense oracle's bound, but not in the product's rounding."""
    a = matrix(*arguments, **keywords)
    a.sum_duplicates()
    return a


def assert_large_product(result, a, x, op="N"):
    def times(data, x):
        operator = scipy.sparse.csr_array((data, a.indices, a.indptr), a.shape)
        return (operator if op == "N" else operator.T) @ x

    error = abs1(np.asarray(result) - times(a.data.conj() if op == "C" else a.data, x.astype(complex)))
    assert (error <= 64 * np.finfo(result.array.dtype).eps * times(abs1(a.data), abs1(x))).all()


@pytest.mark.parametrize(("op_a", "op_b"), list(itertools.product("NTC", repeat=2)))
def test_every_op_on_either_side(op_a, op_b):
    ops, c = {"op_a": op_a, "op_b": op_b}, random((9, 5), seed=3)
    shapes = [shape if op == "N" else shape[::-1] for shape, op in (((9, 7), op_a), ((7, 5), op_b))]
    (a, b), (x, y) = [canonical(shape, 25) for shape in shapes], [random(shape) for shape in shapes]
    assert_product(dcgemm.gemm(a, y, c=c, **ops, **SCALARS), a.toarray(), y, c=c, **ops, **SCALARS)
    assert_product(dcgemm.gemm(x, b, c=c, **ops, **SCALARS), x, b.toarray(), c=c, **ops, **SCALARS)


@pytest.mark.parametrize("others", [(), (0,), (2, 3, 4)])
@pytest.mark.parametrize(("m", "k"), [(6, 5), (0, 5), (6, 0)])
def test_vectors_batches_and_empty_axes(m, k, others, out):
    a = canonical((m, k), 12 * bool(m and k))
    x, w = random((*others[:-1], k, *others[-1:])), random((*others, m))
    assert_product(dcgemm.gemm(a, x, out, chunks=2), a.toarray(), x)
    assert_product(dcgemm.gemm(w, a), w, a.toarray())


@pytest.mark.parametrize(
    ("sparse", "dense", "expected"),
    [
        ("int8", "int8", "float32"),
        ("float32", "complex64", "complex64"),
        ("complex64", "float64", "complex128"),
    ],
)
def test_types(sparse, dense, expected):
    a, x = (
        canonical((9, 7), 30, sparse),
        (9 * random((7, 3), dense if dense != "int8" else "float64")).astype(dense),
    )
    result = dcgemm.gemm(a, x)
    assert result.array.dtype == expected
    assert_product(result, a.toarray(), x)


def test_duplicates_add_and_only_stored_entries_meet_a_nan():
    a = scipy.sparse.csr_array(([2.0, 3.0, 0.0], [1, 1, 0], [0, 2, 3, 3]), (3, 2))
    np.testing.assert_array_equal(dcgemm.gemm(a, [np.nan, 10]), [50, np.nan, 0])
    np.testing.assert_array_equal(dcgemm.gemm(a, [1, 1, np.inf], op_a="T"), [0, 5])
    np.testing.assert_array_equal(dcgemm.gemm(a, [np.nan, 1], c=np.ones(3), alpha=0, beta=2), [2, 2, 2])
    np.testing.assert_array_equal(dcgemm.gemm(a, [1.0, 1.0], c=np.full(3, np.nan), beta=0), [5, 0, 0])


def test_other_kinds_of_operand_and_an_update_in_place(tmp_path):
    a, x, c = canonical((30, 20), 99), random((30, 4)), random((20, 4), seed=1)
    target, transposed = stored(tmp_path / "c", c, chunks=(7, 3)), dcgemm.transpose(a, tmp_path / "t")
    dcgemm.gemm(transposed, dask.array.from_array(x, 8), target, c=target, **SCALARS)
    assert_product(target[...], a.toarray(), x, op_a="T", c=c, **SCALARS)


def test_what_cannot_be_done_is_refused(out):
    a, x = matrix((4, 3), 5), np.ones((3, 2))
    for call, cause in [
        (lambda: dcgemm.gemm(a, a, out, op_b="T"), "both sparse"),
        (lambda: dcgemm.gemm(a, x, out, op_a="T"), "inner lengths 4 and 3"),
        (lambda: dcgemm.gemm(a, x, out, verify=True), "dense products only"),
        (lambda: dcgemm.gemm(a, x, out, device="cuda"), "CPU only"),
        (lambda: dcgemm.gemm(a, x, out, memory="1MiB"), "least that works"),
        (lambda: dcgemm.gemm(x.T, x, out, c=matrix((2, 2), 1), beta=1), "c is sparse"),
        (lambda: dcgemm.verify(a, x, a @ x), "a is sparse"),
    ]:
        with raises((ValueError, TypeError), cause):
            call()
    assert not out.exists()


@pytest.mark.parametrize("op", "NC")
def test_work_is_shared_out_by_entries(op):
    lengths = np.where(np.arange(1000) == 500, 90_000, 10)
    a = matrix((1000, 100_000), lengths.sum())
    a.indptr[1:] = lengths.cumsum()
    x = random((a.shape[op == "N"], 4))
    result = dcgemm.gemm(a, x, op_a=op, threads=2)
    assert_large_product(result, a, x, op)
    if op == "N":
        [spans] = [spans for rows, spans in result.plan.bands if 500 in rows]
        assert len(spans) >= 4
    else:
        assert result.plan.to_dict()["occupancy"] > 0.7


@pytest.mark.parametrize("op", "NT")
def test_chunks_that_no_entry_meets_are_not_read(op, tmp_path):
    a = scipy.sparse.csr_array(([1.0, 2.0, 3.0], ([0, 0, 3999], [5, 3999, 7])), (4000, 4000))
    x = random((4000, 3), "float64")
    stored(tmp_path / "x", x, chunks=(100, 3))
    for chunk in range(1, 39):
        (tmp_path / f"x/c/{chunk}/0").write_bytes(b"damaged")
    assert_large_product(dcgemm.gemm(a, tmp_path / "x", op_a=op), a, x, op)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Each array takes more than the budget has room for."""
    folder, a, x = (
        tmp_path_factory.mktemp("operands"),
        matrix((30_000, 30_000), 60_000, skew=3),
        random((30_000, 12)),
    )
    stored(folder / "x", x, chunks=(1500, 6), compressors=None)
    return a, x, stored_csr(folder / "a", a, 9000), folder / "x"


@pytest.mark.parametrize("op", "NC")
def test_out_of_core_and_resumed(large, op, out, tmp_path):
    a, x, *paths = large
    options = {"op_a": op, "memory": "8MiB", "threads": 2, "chunks": (2000, 6)}
    whole = dcgemm.gemm(*paths, tmp_path / "whole", **options)
    assert_large_product(whole, a, x, op)
    assert whole.plan.depth < len(x)
    with cut_off(RECORD, after=2):
        dcgemm.gemm(*paths, out, **options)
    assert_does_not_open(out)
    resumed = dcgemm.gemm(*paths, out, **options)
    assert 0 < resumed.report.blocks_resumed < resumed.report.blocks
    assert_same_bits(resumed, whole)
    assert dcgemm.gemm(*paths, out, **options).report.tasks == 0


@pytest.mark.parametrize("threads", [2, 3])
def test_partial_sums_are_resumed_by_the_same_plan_and_ignored_by_another(threads, out):
    a, x, c = matrix((3000, 40), 99_000), random((3000, 4)), np.ones((40, 4), "complex64")
    with cut_off(r"/c/0/0$"):
        dcgemm.gemm(a, x, out, op_a="T", c=c, beta=1, threads=2)
    result = dcgemm.gemm(a, x, out, op_a="T", c=c, beta=1, threads=threads)
    assert result.report.blocks_resumed == 2 * (threads == 2)
    np.testing.assert_allclose(result, a.T @ x.astype(complex) + 1, atol=0.02)


def test_on_worker_processes(large, tmp_path):
    a, x, *paths = large
    with started(2) as client:
        product = dcgemm.gemm(*paths, tmp_path / "y", op_a="C", client=client)
        transposed = dcgemm.transpose(paths[0], tmp_path / "t", client=client, chunks=5000)
        assert product.report.workers == transposed.report.workers == 2
        assert_transpose(dcgemm.transpose(paths[0], client=client), a)
    assert_large_product(product, a, x, "C")
    assert_transpose(transposed, a)


def test_the_command_line(tmp_path, out):
    a, x = canonical((9, 7), 25), random((9, 2))
    np.save(tmp_path / "x.npy", x)
    assert (
        main(["gemm", str(stored_csr(tmp_path / "a", a)), str(tmp_path / "x.npy"), str(out), "--op-a", "C"])
        == 0
    )
    assert_product(values_at(out), a.toarray(), x, op_a="C")
