"""A matrix times its own conjugate transpose."""

import itertools

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.algorithms.product.structure import Hermitian
from dcgemm.cli.main import main
from tests.clusters import started
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off
from tests.oracle import TYPES, apply_op, assert_product, mirrored, raises, random, stored

SIZES = (0, 1, 2, 3, 5, 9)
IGNORED = -1e10 + 1e10j


def assert_herk(result, a, c=None, alpha=1, beta=0, op="N", uplo="full"):
    result, left = np.asarray(result), apply_op(a, op)
    named = mirrored(result, uplo == "L", real_diagonal=False) if uplo != "full" else result
    addend = None if c is None else mirrored(c, uplo != "U")
    assert_product(named, left, left, op_b="C", c=addend, alpha=alpha, beta=beta)
    np.testing.assert_array_equal(named, named.conj().mT)
    if uplo != "full":
        other = (lambda x: np.triu(x, 1)) if uplo == "L" else (lambda x: np.tril(x, -1))
        np.testing.assert_array_equal(other(result), 0 if c is None else other(c))


@pytest.mark.parametrize("uplo", ["full", "L", "U"])
@pytest.mark.parametrize("dtype", TYPES)
def test_the_reference_blas_sweep(dtype, uplo):
    """Over the types, each size meets each other size, and each op each pair of scalars."""
    rng, turn = np.random.default_rng(0), TYPES.index(dtype)
    ignored = IGNORED if "complex" in dtype else IGNORED.real
    scalars = list(itertools.product((0, 1, 0.7), (0, 1, 1.3)))
    for number, (n, k) in enumerate(list(itertools.product(SIZES, repeat=2))[turn::4]):
        (alpha, beta), op = scalars[(number + 4 * turn) % 9], "NTC"[(number + number // 3 + turn) % 3]
        a, c = random((n, k) if op == "N" else (k, n), dtype, rng), random((n, n), dtype, rng)
        c[np.tril_indices(n, -1) if uplo == "U" else np.triu_indices(n, 1)] = ignored
        if not alpha:
            a[...] = ignored
        keywords = {"c": c, "alpha": alpha, "beta": beta, "op": op, "uplo": uplo}
        result = dcgemm.herk(a, dtype=dtype, **keywords).array
        assert result.dtype == dtype
        assert_herk(result, a, **keywords)


@pytest.mark.parametrize("uplo", ["full", "L", "U"])
@pytest.mark.parametrize("chunks", [None, (96, 64)], ids=["chosen", "oblong"])
def test_many_patches_give_one_triangle_and_its_mirror_image(tmp_path, uplo, chunks):
    a, c = random((1100, 130)), random((1100, 1100), seed=1)
    stored(tmp_path / "a", a, chunks=(100, 64))
    keywords = {"c": c, "alpha": 0.5, "beta": 2, "uplo": uplo}
    result = dcgemm.herk(
        tmp_path / "a", tmp_path / "out", memory="20MiB", chunks=chunks, verify=True, **keywords
    )
    assert result.plan.to_dict()["patches"] > 1
    assert result.report.flops == 8 * 130 * 1100 * 1101 // 2
    assert_herk(result, a, **keywords)


def test_batches_are_read_once(tmp_path):
    a = random((6, 5, 40, 900))
    stored(tmp_path / "a", a, chunks=(2, 5, 40, 300))
    result = dcgemm.herk(tmp_path / "a", tmp_path / "out")
    assert result.report.bytes_read == a.nbytes == result.plan.to_dict()["bytes_read"]
    assert_herk(result, a)


def test_the_plan_halves_the_arithmetic_and_the_reading(tmp_path):
    a = zarr.create_array(tmp_path / "a", shape=(40_000, 40_000), chunks=(1000, 1000), dtype="complex64")
    options = {"out": tmp_path / "out", "memory": "1GiB", "dry_run": True}
    half, full = (
        dcgemm.herk(a, **options).plan.to_dict(),
        dcgemm.gemm(a, a, op_b="C", **options).plan.to_dict(),
    )
    assert half["seconds"] < 0.56 * full["seconds"]
    assert half["bytes_read"] < 0.65 * full["bytes_read"]
    assert half["peak_memory"] <= 2**30


def test_a_vector_gives_its_squared_length():
    assert dcgemm.herk([1j, 2]).array == 5


def test_nan_reaches_one_row_and_one_column():
    a, c = random((40, 9)), np.full((40, 40), np.nan, "complex64")
    a[7, 3] = np.nan
    spoilt = np.isnan(dcgemm.herk(a, c=c, beta=0).array)
    np.testing.assert_array_equal(spoilt, np.logical_or.outer(*[np.arange(40) == 7] * 2))


def test_with_beta_zero_the_named_triangle_of_c_is_not_used():
    a, c = random((9, 4)), random((9, 9), seed=1)
    c[np.tril_indices(9)] = np.nan
    assert_herk(dcgemm.herk(a, c=c, beta=0, uplo="L"), a, np.nan_to_num(c), uplo="L")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"alpha": 1j}, "alpha=1j is not real"),
        ({"c": np.eye(3), "beta": 1 + 1j}, "beta=.* is not real"),
        ({"uplo": "both"}, "uplo='both': expected 'full'"),
        ({"op": "X"}, "op='X'"),
        ({"c": np.eye(2), "beta": 1}, r"c has shape \(2, 2\)"),
    ],
)
def test_a_mistake_is_named(keywords, cause):
    with raises(ValueError, cause):
        dcgemm.herk(np.ones((3, 2)), **keywords)


@pytest.mark.parametrize("after", [5, 8])
@pytest.mark.parametrize("memory", ["9MiB", "12MiB"], ids=["same plan", "another"])
def test_a_run_that_is_cut_off_resumes(tmp_path, after, memory):
    a = random((1280, 64))
    stored(tmp_path / "a", a, chunks=(64, 64))

    def herk(name, memory):
        return dcgemm.herk(tmp_path / "a", tmp_path / name, memory=memory, chunks=(128, 64), threads=2)

    with cut_off(after=after):
        herk("out", "9MiB")
    assert_partly_resumed(resumed := herk("out", memory))
    assert_herk(resumed, a)
    assert_same_bits(resumed, herk("undisturbed", "9MiB"))


def test_a_covariance_is_updated_in_place_once(tmp_path):
    a, c = random((200, 50)), random((200, 200), seed=1)
    out = stored(tmp_path / "c", c, chunks=(64, 64))
    for _ in range(2):
        dcgemm.herk(a, out, c=out, beta=1, uplo="U", run_id="first")
    assert_herk(out[...], a, c, beta=1, uplo="U")


@pytest.mark.parametrize("place", [(30, 5), (5, 30)], ids=["named", "other"])
def test_verify_checks_both_triangles(monkeypatch, place):
    fill = Hermitian.fill

    def wrongly(structure, assemble, region, target):
        fill(structure, assemble, region, target)
        target[place] += 1

    monkeypatch.setattr(Hermitian, "fill", wrongly)
    with raises(RuntimeError, "failed its check"):
        dcgemm.herk(random((40, 20)), uplo="L", verify=True)


def test_worker_processes_share_the_triangle_and_a_long_k(tmp_path):
    wide, deep = random((900, 200)), random((60, 40_000))
    with started(2) as client:
        options = {"client": client, "memory": "24MiB"}
        assert_herk(dcgemm.herk(wide, **options), wide)
        result = dcgemm.herk(stored(tmp_path / "a", deep, chunks=(60, 2000)), tmp_path / "out", **options)
    assert result.report.workers == 2
    assert_herk(result, deep)


def test_the_command_line_takes_its_keywords(tmp_path):
    np.save(tmp_path / "a.npy", a := random((7, 5)))
    assert main(["herk", str(tmp_path / "a.npy"), str(tmp_path / "out"), "--op", "C", "--uplo", "u"]) == 0
    assert_herk(zarr.open_array(tmp_path / "out")[...], a, op="C", uplo="U")


def test_three_virtual_coils_keep_95_percent_of_a_brain_scan(shared_data):
    samples = np.load(shared_data / "mri" / "cartesian_ksp.npy", mmap_mode="r").reshape(8, -1)
    covariance = dcgemm.herk(samples).array
    assert np.trace(covariance) == pytest.approx(4787.2878, rel=1e-6)
    energy = np.cumsum(np.linalg.eigvalsh(covariance)[::-1]) / np.trace(covariance).real
    assert energy[:4] == pytest.approx([0.554, 0.840, 0.950, 0.984], abs=5e-4)


def test_three_real_products_give_a_hermitian_result_that_passes_its_check():
    result = dcgemm.herk(a := random((150, 300)), method="3m", verify=True)
    assert "3M" in result.plan.to_dict()["kernel"]
    assert_herk(result, a)
