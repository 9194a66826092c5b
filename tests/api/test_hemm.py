"""Products with a matrix of which one triangle is stored, and stored matrices as SciPy operators."""

import gc
import itertools
from functools import partial

import numpy as np
import pytest
import scipy.io
import zarr
from scipy.sparse.linalg import cg, eigsh
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import holds_nothing, started, wait_until
from tests.mishaps import METADATA, assert_partly_resumed, assert_same_bits, cut_off
from tests.oracle import TYPES, assert_product, mirrored, raises, random, stored

SIZES = (0, 1, 2, 3, 5, 9)
SCALARS = list(itertools.product((0, 1, 0.7 - 0.9j), (0, 1, 1.3 - 1.1j)))
OPERATIONS = ["hemm", "symm"]


def one_triangle(values, uplo, other=np.nan):
    return np.where((np.tril if uplo == "L" else np.triu)(np.ones(values.shape[-2:], bool)), values, other)


def stored_triangle(path, values, uplo, **options):
    """Chunks that lie in the other triangle are absent, and the rest of it is NaN."""
    return stored(
        path,
        one_triangle(values.real, uplo) + 1j * one_triangle(values.imag, uplo, 0),
        **options,
        dtype=values.dtype,
        fill_value=np.nan,
    )


def check(operation, result, a, b, uplo="L", side="L", **keywords):
    whole = mirrored(a, uplo == "L", conjugate=operation == "hemm")
    assert_product(result, *((whole, b) if side == "L" else (b, whole)), **keywords)


@pytest.mark.parametrize(("operation", "expected"), [("hemm", [3 + 1j, 1 + 4j]), ("symm", [1 + 6j, 8 + 4j])])
def test_only_the_named_triangle_counts(operation, expected):
    a = np.array([[2 + 5j, np.nan], [1 + 1j, 3 - 7j]], "complex64")
    np.testing.assert_array_equal(getattr(dcgemm, operation)(a, np.array([1, 1j], "complex64")), expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_reference_blas_sweep(operation, dtype):
    """Over the types, each size meets each other size, and each triangle and side each pair of scalars."""
    rng, turn = np.random.default_rng(0), TYPES.index(dtype)
    real = "float" in dtype
    for number, (m, n) in enumerate(list(itertools.product(SIZES, repeat=2))[turn::4]):
        alpha, beta = (x.real if real else x for x in SCALARS[number])
        uplo, side = list(itertools.product("LU", "LR"))[(number + turn) % 4]
        a = one_triangle(random((m, m) if side == "L" else (n, n), dtype, rng), uplo, -1e10).astype(dtype)
        b, c = random((m, n), dtype, rng), random((m, n), dtype, rng)
        keywords = {"c": c, "alpha": alpha, "beta": beta, "uplo": uplo, "side": side}
        check(operation, getattr(dcgemm, operation)(a, b, dtype=dtype, **keywords), a, b, **keywords)


@pytest.mark.parametrize(("uplo", "side"), list(itertools.product("LU", "LR")))
@pytest.mark.parametrize("columns", [(), (3,), (40,)], ids=["a vector", "a few", "many"])
def test_the_other_triangles_chunks_need_not_exist(tmp_path, uplo, side, columns):
    a, b = random((1100, 1100)), random((1100, *columns) if side == "L" else (*columns, 1100), seed=1)
    stored_triangle(tmp_path / "a", a, uplo, chunks=(100, 150))
    operation, keywords = (
        OPERATIONS[uplo == side],
        {"uplo": uplo, "side": side, "c": b, "beta": 2, "alpha": 1j},
    )
    result = getattr(dcgemm, operation)(
        tmp_path / "a", b, tmp_path / "out", missing="error", memory="24MiB", verify=True, **keywords
    )
    check(operation, result, a, b, **keywords)
    if columns < (9,):
        assert result.report.bytes_read < 0.7 * a.nbytes


@pytest.mark.parametrize("dtype", [*TYPES, "int8"])
def test_a_vector_takes_one_pass_over_each_matrix_of_a_batch(dtype):
    a, x = (
        (20 * random((2, 1030, 1030), "complex128" if "complex" in dtype else "float64")).astype(dtype),
        random((1030,), "float32"),
    )
    result = dcgemm.hemm(a, x, uplo="U")
    assert result.plan.to_dict()["kernel"] == "one pass"
    assert result.report.bytes_read < 0.65 * a.nbytes
    check("hemm", result, a, x, uplo="U")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for a vector's product to take several shares."""
    path, a = tmp_path_factory.mktemp("large") / "a", random((4096, 4096))
    stored_triangle(path, a, "L", chunks=(256, 256))
    return path, a, random((4096, 2), seed=1)


def test_a_pass_that_is_cut_off_resumes(tmp_path, large):
    path, a, x = large
    with cut_off(after=1):
        dcgemm.hemm(path, x, tmp_path / "out", threads=2)
    assert_partly_resumed(resumed := dcgemm.hemm(path, x, tmp_path / "out", threads=2))
    check("hemm", resumed, a, x)
    assert_same_bits(resumed, dcgemm.hemm(path, x, threads=2))


@pytest.mark.parametrize("side", "LR")
def test_a_pass_redoes_a_torn_chunk_of_its_output(tmp_path, side):
    a, x = random((1100, 1100)), random((1100, 4) if side == "L" else (4, 1100), seed=1)
    call = partial(
        dcgemm.hemm, a, x, tmp_path / "out", side=side, chunks=(500, 2) if side == "L" else (2, 500)
    )
    with cut_off(METADATA):
        call()
    (tmp_path / "out/c/1/1").write_bytes(b"")
    assert_partly_resumed(resumed := call())
    check("hemm", resumed, a, x, side=side)


def test_the_partial_sums_of_a_pass_are_not_mixed_with_those_along_k(tmp_path, large, monkeypatch):
    path, a, x = large
    with cut_off(after=1):
        dcgemm.hemm(path, x, tmp_path / "out", threads=2)
    monkeypatch.setattr("dcgemm.algorithms.product.plan.hemv.MOST_VECTORS", 0)
    check("hemm", dcgemm.hemm(path, x, tmp_path / "out", threads=2), a, x)


@pytest.mark.parametrize(
    ("a", "keywords", "cause"),
    [
        (np.ones((3, 2)), {}, r"a has shape \(3, 2\), but hemm needs square"),
        (np.ones(3), {}, "needs square"),
        (np.eye(2), {}, "inner lengths 2 and 3"),
        (np.eye(3), {"uplo": "full"}, "uplo='full': expected 'L'"),
        (np.eye(3), {"side": "left"}, "side='left'"),
    ],
)
def test_a_mistake_is_named(a, keywords, cause):
    with raises(ValueError, cause):
        dcgemm.hemm(a, np.ones(3), **keywords)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_command_line_takes_its_keywords(tmp_path, operation):
    a, b = random((5, 5)), random((2, 5), seed=1)
    paths = [str(stored(tmp_path / name, x).store.root) for name, x in (("a", a), ("b", b))]
    assert main([operation, *paths, str(tmp_path / "out"), "--uplo", "U", "--side", "R"]) == 0
    check(operation, zarr.open_array(tmp_path / "out")[...], a, b, uplo="U", side="R")


def published(shared_data, name):
    return scipy.io.mmread(shared_data / "sparse" / f"{name}.mtx").toarray()


def test_a_complex_symmetric_matrix_tells_symm_from_hemm(shared_data):
    a = published(shared_data, "qc324")
    assert np.trace(dcgemm.symm(np.tril(a), a).array) == pytest.approx(30.828846527 - 1.860683452j, abs=1e-8)
    assert abs(dcgemm.hemm(np.tril(a), a).array - a @ a).max() > 0.01


def test_eigsh_finds_a_stored_matrixs_largest_eigenvalue(shared_data, tmp_path):
    a = published(shared_data, "mhd1280b")
    stored(tmp_path / "a", np.tril(a), chunks=(256, 256))
    assert np.trace(dcgemm.hemm(tmp_path / "a", a).array) == pytest.approx(12146.371447254, rel=1e-12)
    found = eigsh(
        dcgemm.operator(tmp_path / "a", hermitian=True), k=1, ncv=12, tol=1e-5, return_eigenvectors=False
    )
    assert found == pytest.approx(np.linalg.eigvalsh(a)[-1:], rel=1e-8)


class Counting(WrapperStore):
    """Notes each read of a chunk in a file, whichever process makes it."""

    async def get(self, key, prototype, byte_range=None):
        if key.startswith("c/"):
            with (self._store.root.parent / "reads").open("ab") as file:
                file.write(b".")
        return await super().get(key, prototype, byte_range)


def counted(path):
    return zarr.open_array(Counting(LocalStore(path, read_only=True)), mode="r")


def reads(path):
    """Since the last look."""
    count = (path.parent / "reads").stat().st_size if (path.parent / "reads").exists() else 0
    (path.parent / "reads").unlink(missing_ok=True)
    return count


def test_cg_reads_a_matrix_that_fits_only_once(tmp_path):
    half = random((300, 300), "complex128")
    a, b = half @ half.conj().T + 3000 * np.eye(300), random((300,), "complex128")
    stored(tmp_path / "a", a, chunks=(100, 100))
    x, failed = cg(dcgemm.operator(counted(tmp_path / "a"), hermitian=True), b, rtol=1e-10)
    assert not failed
    np.testing.assert_allclose(a @ x, b, atol=1e-8)
    assert reads(tmp_path / "a") == 6


def test_an_operator_keeps_only_what_its_budget_allows(large):
    path, a, x = large
    operator = dcgemm.operator(counted(path), hermitian=True, memory="64MiB")
    check("hemm", operator @ x, a, x)
    assert reads(path) == 136
    check("hemm", operator @ x, a, x)
    assert 0 < (136 - reads(path)) / 2 <= 48  # MiB, beside what the products need


@pytest.mark.parametrize("keywords", [{"hermitian": "U"}, {"uplo": "U"}, {"uplo": "X"}, {"chunks": 4}])
def test_an_operator_refuses_what_it_would_ignore(keywords):
    with raises(Exception, next(iter(keywords))):
        dcgemm.operator(np.eye(3), **keywords)


def test_an_operator_takes_more_vectors_than_its_budget_holds():
    a, x = random((1100, 8)), random((8, 2000), seed=1)
    assert_product(dcgemm.operator(a, memory="16MiB") @ x, a, x)


def test_a_general_operator_has_an_adjoint_and_notices_a_change(tmp_path):
    a, x, y = random((90, 70)), random((70, 2), seed=1), random((90,), seed=2)
    array = stored(tmp_path / "a", a, chunks=(32, 32))
    operator = dcgemm.operator(tmp_path / "a")
    assert (operator.shape, operator.dtype) == (a.shape, a.dtype)
    assert_product(operator @ x, a, x)
    assert_product(operator.H @ y, a, y, op_a="C")
    array[0, 0] = 5
    with raises(RuntimeError, "has changed since the operator was made"):
        operator @ x


def test_worker_processes_keep_their_parts_until_the_operator_is_dropped(large):
    path, a, x = large
    with started(2) as client:
        operator = dcgemm.operator(counted(path), hermitian=True, client=client)
        for _ in range(3):
            reads(path)
            check("hemm", operator @ x, a, x)
        assert reads(path) < 68
        del operator
        gc.collect()
        wait_until(lambda: holds_nothing(client))
