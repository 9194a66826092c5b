"""Power integration and quadratic forms."""

import re

import numpy as np
import pytest
import zarr

import dcgemm
from tests.api.test_views import complex_of, noise
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off, values_at
from tests.oracle import abs1, raises, random, snapshot, stored
from tests.runtime.test_budgets import assert_within_budgets
from tests.runtime.test_memory import pytestmark as only_on_linux


def assert_powers(result, a, b, length, alpha=1):
    def integrated(x):
        return (abs(alpha * x) ** 2).reshape(*x.shape[:-1], -1, length).sum(-1)

    a, b, result = a.astype(complex), b.astype(complex), np.asarray(result)
    assert result.dtype == np.float32
    exact = integrated(a @ b)
    assert result.shape == exact.shape
    scale = np.sqrt(exact * integrated(abs1(a) @ abs1(b)))
    assert (abs(result - exact) <= 32 * np.finfo("float32").eps * scale).all()


def assert_forms(result, a, r):
    a, r, result = a.astype(complex), r.astype(complex), np.asarray(result)
    exact = ((a @ r) * a.conj()).sum(-1)
    assert result.shape == np.shape(exact)
    assert (
        abs(result - exact) <= 16 * np.finfo("float32").eps * ((abs1(a) @ abs1(r)) * abs1(a)).sum(-1)
    ).all()


@pytest.mark.parametrize("length", [1, 3, 100, 2100])
def test_power_is_summed_over_columns(length, out):
    a, pairs = random((3, 130, 20)), noise((20, 2100, 2))
    b = dcgemm.samples(stored({}, pairs, chunks=(20, 256, 2)), "pairs")
    result = dcgemm.gemm(a, b, out, reduce="power", integrate=length, alpha=0.5j, memory="24MiB", threads=2)
    assert_powers(result, a, complex_of(pairs), length, 0.5)
    assert result.report.bytes_written == result.plan.to_dict()["bytes_written"] < 1.2 * result.array.nbytes


def test_power_is_taken_after_the_whole_sum_over_k(out):
    a, b = random((40, 40_000), seed=1), random((40_000, 48), seed=2)
    result = dcgemm.gemm(a, b, out, reduce="power", integrate=16, memory="12MiB", threads=2)
    assert result.plan.to_dict()["block_depth"] < 10_000
    assert_powers(result, a, b, 16)


def test_an_integration_may_be_longer_than_memory(tmp_path, out):
    a, pairs = random((8, 16)), noise((16, 1 << 19, 2))
    b = dcgemm.samples(stored(tmp_path / "b", pairs, chunks=(16, 8192, 2), compressors=None), "pairs")
    result = dcgemm.gemm(a, b, out, reduce="power", integrate=1 << 19, memory="20MiB", threads=2)
    assert result.plan.to_dict()["block"][-1] < 1 << 17
    assert result.report.bytes_read == pairs.nbytes + a.nbytes
    assert_powers(result, a, complex_of(pairs), 1 << 19)


@pytest.mark.parametrize(("length", "groups", "chunk"), [(3, 7, 512), (100, 5, 4096)])
def test_in_the_least_budget_each_chunk_still_has_one_writer(length, groups, chunk, out):
    a, b = (
        zarr.create_array({}, shape=shape, chunks=(512, chunk), dtype="c8")
        for shape in [(256, 512), (512, 30000)]
    )
    options = {"reduce": "power", "integrate": length, "chunks": (256, groups), "threads": 2, "dry_run": True}
    with raises(ValueError, "The least that works") as refusal:
        dcgemm.gemm(a, b, out, memory="1MiB", **options)
    [least] = re.findall(r'memory="(\w+)"', str(refusal.value))
    assert (
        dcgemm.gemm(a, b, out, memory=least, **options).plan.to_dict()["patch"][-1] % (length * groups) == 0
    )


def test_powers_of_vectors_of_reals_and_of_nothing():
    a, b = random((5, 4)), random((4, 6), "float32")
    np.testing.assert_allclose(dcgemm.gemm(a, b[:, 0], reduce="power"), abs(a @ b[:, 0]) ** 2, rtol=1e-5)
    assert_powers(dcgemm.gemm(a[0].real, b, reduce="power", integrate=2), a[0].real, b, 2)
    assert dcgemm.gemm(a[:, :0], b[:0], reduce="power", integrate=3).array.tolist() == [[0, 0]] * 5
    assert dcgemm.gemm(a, b[:, :0], reduce="power", integrate=3).array.shape == (5, 0)
    assert not dcgemm.gemm(a * np.nan, b, reduce="power", alpha=0).array.any()


def test_nan_reaches_its_own_integration_only():
    a, b = random((3, 4)), random((4, 6))
    b[1, 3] = np.nan
    assert (
        np.isnan(dcgemm.gemm(a, b, reduce="power", integrate=2).array).tolist() == [[False, True, False]] * 3
    )


def test_a_reduction_resumes_with_the_same_bits(tmp_path, out):
    a, b = random((64, 32), seed=1), stored(tmp_path / "b", random((32, 40_000), seed=2), chunks=(32, 1000))
    options = {"reduce": "power", "integrate": 400, "chunks": (32, 5), "memory": "16MiB", "threads": 2}
    with cut_off(after=6):
        dcgemm.gemm(a, b, out, **options)
    assert not [name for name in snapshot(out) if "partial" in name]
    with raises(FileExistsError, "integrate was 400"):
        dcgemm.gemm(a, b, out, **options | {"integrate": 200})
    result = dcgemm.gemm(a, b, out, **options)
    assert_partly_resumed(result)
    assert_powers(result, a, b[...], 400)
    assert_same_bits(result, dcgemm.gemm(a, b, tmp_path / "again", **options))


@pytest.mark.parametrize("time_chunk", [1024, 4096, 6000])
def test_the_plan_reads_the_samples_of_many_beams_about_once(time_chunk):
    voltages = zarr.create_array(
        {}, shape=(262144, 64, 64, 2), chunks=(time_chunk, 64, 64, 2), dtype="int8", compressors=None
    )
    weights, view = np.ones((64, 256, 64), "complex64"), dcgemm.samples(voltages, "pairs").transpose(2, 1, 0)
    options = {
        "reduce": "power",
        "integrate": 4096,
        "memory": "512MiB" if 4096 % time_chunk == 0 else "1GiB",
        "threads": 2,
        "dry_run": True,
    }
    read = dcgemm.gemm(weights, view, "unwritten.zarr", **options).plan.to_dict()["bytes_read"]
    assert read <= (2 << 30) * (1.01 if 4096 % time_chunk == 0 else 1.5)


@pytest.mark.parametrize(
    ("a", "r"),
    [((7, 5), (5, 5)), ((5,), (3, 5, 5)), ((2, 1, 9, 4), (3, 4, 4)), ((3, 0), (0, 0)), ((0, 2), (2, 2))],
)
def test_quadform_is_the_diagonal(a, r):
    a, r = random(a, seed=1), random(r, seed=2)
    assert_forms(dcgemm.quadform(a, r), a, r)
    assert_forms(dcgemm.quadform(dcgemm.open(a).conj(), r), a.conj(), r)


def test_quadform_of_a_matrix_wider_than_memory(tmp_path, out):
    pairs, r = noise((70, 1500, 2)), random((1500, 1500))
    a = dcgemm.samples(stored(tmp_path / "a", pairs, chunks=(70, 250, 2)), "pairs")
    result = dcgemm.quadform(a, stored(tmp_path / "r", r, chunks=(50, 1500)), out, memory="16MiB", threads=2)
    assert result.plan.to_dict()["block_depth"] < 1500
    assert_forms(result, complex_of(pairs), r)


def test_quadform_of_a_steering_matrix_stores_only_its_result(out):
    steering = dcgemm.steering(random((40_000, 3), "float64"), random((12, 3), "float64", 1), 0.1)
    result = dcgemm.quadform(steering, r := random((12, 12)), out)
    assert_forms(result, np.asarray(steering), r)
    assert result.report.bytes_written == 40_000 * 8
    assert result.report.bytes_read < 1.1 * 40_000 * 3 * 8


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"reduce": "power", "verify": True}, "verify needs the whole product"),
        ({"reduce": "power", "integrate": 4}, "leaves 2 after integrations of 4"),
        ({"reduce": "power", "integrate": 0}, "integrate=0"),
        ({"reduce": "power", "c": np.ones((6, 6)), "beta": 1}, "takes no c"),
        ({"reduce": "power", "alpha": 1e23}, "too large"),
        ({"reduce": "sum"}, 'expected "power"'),
        ({"integrate": 2}, "without a reduction"),
    ],
)
def test_a_bad_reduction_is_refused(keywords, message, out):
    with raises(ValueError, message):
        dcgemm.gemm(random((6, 6)), random((6, 6)), out, **keywords)
    assert not out.exists()


def test_what_cannot_be_verified_or_formed_is_refused():
    a = random((4, 4))
    with raises(ValueError, "verify needs"):
        dcgemm.verify(a, a, a.real, reduce="power")
    with raises(ValueError, "verify needs"):
        dcgemm.quadform(a, a, verify=True)
    with raises(ValueError, "square"):
        dcgemm.quadform(a, a[:, :3])


@only_on_linux
def test_samples_are_correlated_and_beamformed_within_the_budget(tmp_path):
    """Widened, the samples would take four times the budget, and the beams eight."""
    stored(tmp_path / "v", pairs := noise((32768, 32, 24, 2)), chunks=(1024, 32, 24, 2), compressors=None)
    warm_up = """
v, w = dcgemm.samples("v", "pairs"), np.ones((64, 32), "c8")
groups = v.split(0, 4096).transpose(0, 3, 2, 1)
beams = dcgemm.steering(np.ones((400_000, 1)), np.ones((32, 1)))
dcgemm.herk(groups.scale(w[0, :, None]), "warm", threads=2)
dcgemm.gemm(w, v.transpose(2, 1, 0), reduce="power", integrate=4096, threads=2)
dcgemm.quadform(beams, w[:32], threads=2)
"""
    calls = [
        "herk(groups.scale(w[0, :, None]), 'vis'",
        "gemm(w, v.transpose(2, 1, 0), 'power', reduce='power', integrate=4096",
        "quadform(beams, w[:32], 'forms'",
    ]
    assert_within_budgets(tmp_path, warm_up, dict.fromkeys(calls, 48 << 20))
    last = complex_of(pairs[-4096:, :, -1]).T
    assert_powers(values_at(tmp_path / "power")[-1, :, -1:], np.ones((64, 32)), last, 4096)
