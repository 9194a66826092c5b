"""`cov`, `svd`, `cholesky` and `solve`, against NumPy and LAPACK in double precision."""

import signal
import sys

import numpy as np
import pytest
import xarray as xr
import zarr

import dcgemm
from dcgemm.api.algebra import cholesky, subspace
from dcgemm.cli.main import main
from tests.clusters import started
from tests.mishaps import Hold, cut_off, held_process
from tests.oracle import apply_op, raises, random, stored

# Covariance


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_a_covariance_takes_one_pass_however_large_the_mean(tmp_path, dtype):
    x = (random((40_000, 9), dtype) @ random((9, 9), dtype, 1) + 3e4).astype(dtype)
    array = stored(
        tmp_path / "x", x, chunks=(1000, 9), dimension_names=["time", "site"], attributes={"units": "K"}
    )
    result, expected = dcgemm.cov(array, tmp_path / "out", dim="time"), np.cov(x.T.astype(complex))
    np.testing.assert_allclose(result.array[...], expected, atol=2e-6 * abs(expected).max())
    assert result.report.bytes_read < 1.1 * x.nbytes
    assert (result.to_xarray().dims, result.to_xarray().units) == (("site", "site_2"), "K^2")


def test_first_samples_that_are_unlike_the_rest_cost_a_pass_and_no_accuracy():
    x = random((3, 300_000), "f4") + 1e4
    x[:, :32] = 9900
    expected = np.cov(x.astype(float))
    np.testing.assert_allclose(dcgemm.cov(x).array, expected, atol=3e-6 * expected.max())


@pytest.mark.parametrize("shape", [(50,), (1, 50), (4, 50), (2, 3, 50)])
@pytest.mark.parametrize("keywords", [{"ddof": 0}, {"normalise": True}])
def test_batches_vectors_and_coefficients_follow_numpy(shape, keywords):
    x, function = (
        random(shape, "c16") + 5,
        np.corrcoef if "normalise" in keywords else lambda x: np.cov(x, ddof=0),
    )
    expected = np.array([*map(function, x)]) if len(shape) == 3 else function(x)
    np.testing.assert_allclose(dcgemm.cov(x, **keywords).array, expected, atol=1e-13)


def test_nan_reaches_only_its_own_variable_and_too_few_samples_are_refused():
    x = random((3, 50), "f8")
    x[1, 0] = np.nan
    np.testing.assert_allclose(dcgemm.cov(x).array, np.cov(x), atol=1e-13)
    with raises(ValueError, "too few for ddof=1"):
        dcgemm.cov(x[:, :1])


# SVD


def with_spectrum(rows, columns, values, dtype):
    u, v = (
        np.linalg.qr(random((n, len(values)), np.result_type(dtype, float), n))[0] for n in (rows, columns)
    )
    return (u * values @ v.conj().T).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "c8", "c16"])
@pytest.mark.parametrize("shape", [(700, 90), (90, 700)])
def test_leading_modes_agree_with_lapack(tmp_path, monkeypatch, shape, dtype):
    monkeypatch.setattr(subspace, "_BLOCK", 2000)  # so that the QR has three levels
    x = with_spectrum(*shape, 0.8 ** np.arange(90), dtype)
    found = dcgemm.svd(stored(tmp_path / "x", x, chunks=(64, 50)), 6, tmp_path / "out")
    u, s, vh = np.linalg.svd(x.astype(complex), full_matrices=False)
    phases = np.sign(np.take_along_axis(vh[:6], abs(vh[:6]).argmax(1)[:, None], 1))
    np.testing.assert_allclose(found.s, s[:6], rtol=1e-5)
    np.testing.assert_allclose(found.vh.array[...], vh[:6] / phases, atol=2e-4)
    np.testing.assert_allclose(found.u.array[...], u[:, :6] * phases.T, atol=2e-4)
    np.testing.assert_allclose(found.report.explained_variance_ratio, s[:6] ** 2 / (s @ s), rtol=1e-3)
    assert found.report.residual == pytest.approx(np.linalg.norm(s[6:]) / np.linalg.norm(s), rel=0.01)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize(("leading", "iterations", "rtol"), [(1e5, 1, 1e-3), (10, 4, 2e-6)])
def test_values_far_below_the_largest_are_found_at_any_scale(scale, leading, iterations, rtol):
    values = scale * np.r_[np.geomspace(leading, 1, 10), 0.9 ** np.arange(1, 200)]
    x = with_spectrum(400, 300, values, "f4")
    s = np.linalg.svd(x.astype(float), compute_uv=False)
    np.testing.assert_allclose(dcgemm.svd(x, 10, iterations=iterations).s, s[:10], rtol=rtol)


@pytest.fixture
def ocean():
    values = with_spectrum(60, 63, 10 * 0.5 ** np.arange(20), "f8").reshape(60, 7, 9) + 280
    values[:, :2, 3:5] = np.nan
    coords = {"time": np.arange(60), "lat": np.linspace(-60, 60, 7), "lon": np.arange(9)}
    return xr.DataArray(values, coords, attrs={"units": "K"}).transpose("lat", "time", "lon")


def test_eofs_of_a_masked_field_have_its_coordinates(ocean, tmp_path, monkeypatch):
    weights = np.sqrt(np.cos(np.radians(ocean.lat)))
    ocean.rename("sst").to_netcdf(path := tmp_path / "x.nc")
    read, passes = dcgemm.io.formats.binary.FileSource.read, []
    monkeypatch.setattr(
        "dcgemm.io.formats.binary.FileSource.read",
        lambda *a: passes.append(np.prod([*map(len, a[1])])) or read(*a),
    )
    options = {"dim": "time", "center": True, "weights": weights, "iterations": 1}
    found = dcgemm.svd(path / "sst", 12, tmp_path / "out", **options)
    assert sum(passes) == 4 * ocean.size
    anomalies = (ocean - ocean.mean("time")) * weights
    u, vh = found.u.to_xarray(), found.vh.to_xarray()
    assert (u.dims, vh.dims) == (("time", "mode"), ("mode", "lat", "lon"))
    xr.testing.assert_allclose(xr.dot(u * found.s, vh).transpose(*ocean.dims), anomalies, atol=2e-3)
    assert sum(found.report.explained_variance) == pytest.approx(anomalies.var("time", ddof=1).sum())

    again, group = dcgemm.svd(path / "sst", 12, tmp_path / "out", **options), xr.open_zarr(tmp_path / "out")
    assert (again.report.tasks, again.report.residual) == (0, found.report.residual)
    xr.testing.assert_equal(again.vh.to_xarray(), group.vh)
    assert group.s.units == "K"


def test_a_seed_gives_the_same_bits_and_a_low_rank_is_no_error():
    x = with_spectrum(40, 30, [2.0, 1], "f4")
    first, second, other = (dcgemm.svd(x, 5, seed=seed) for seed in (1, 1, 2))
    assert first.vh.array.tobytes() == second.vh.array.tobytes() != other.vh.array.tobytes()
    np.testing.assert_allclose(first.s, [2, 1, 0, 0, 0], atol=1e-6)
    for vectors in (first.u.array.T, first.vh.array):
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(5), atol=1e-5)
    assert dcgemm.svd(0 * x, 2).s.tolist() == [0, 0]


def test_svd_refuses_gaps_and_what_does_not_fit(ocean):
    with raises(ValueError, "fewer rows or columns"):
        dcgemm.svd(ocean, 8)
    with raises(ValueError, "one for each column"):
        dcgemm.svd(ocean, 2, dim="time", weights=ocean.time)
    ocean[4, 30, 4] = np.nan
    with raises(ValueError, "NaN or infinity in a column that has numbers too"):
        dcgemm.svd(ocean, 2, dim="time")


# Cholesky and solve

SMALL = {"memory": "32MiB"}


@pytest.fixture(autouse=True)
def _panels_of_128_columns(monkeypatch):
    monkeypatch.setattr(cholesky, "_BYTES", 2000)


def positive(shape, dtype, condition=1e4):
    vectors = np.linalg.qr(random((*shape, shape[-1]), np.result_type(dtype, float)))[0]
    return (vectors * np.geomspace(1, 1 / condition, shape[-1]) @ vectors.conj().mT).astype(dtype)


def ratio(residual, *factors):
    """LAPACK's test ratio, which is under 30 for a stable method."""
    norms = [np.linalg.norm(x, 1, axis=(-2, -1)) for x in (residual, *factors)]
    return (
        norms[0] / np.prod(np.broadcast_arrays(*norms[1:]), axis=0) / np.finfo(factors[0].dtype).eps
    ).max()


@pytest.mark.parametrize("uplo", "LU")
@pytest.mark.parametrize(
    ("shape", "dtype", "condition"),
    [((300,), "c8", 1e5), ((2, 130), "f8", 1e13), ((500, 3, 4), "c8", 1e3), ((2, 60), "f4", 1e3)],
)
def test_a_factor_is_stable_and_reads_one_triangle(tmp_path, shape, dtype, condition, uplo):
    a, part = positive(shape, dtype, condition), np.tril if uplo == "L" else np.triu
    array = stored(
        tmp_path / "a",
        np.where(part(np.ones(a.shape, bool)), a, np.nan),
        chunks=[min(n, 70) for n in a.shape],
    )
    factor = dcgemm.cholesky(array, tmp_path / "out", uplo=uplo, **SMALL).array[...]
    assert factor.dtype == dtype
    np.testing.assert_array_equal(factor, part(factor))
    lower = factor.astype(np.clongdouble) if uplo == "L" else factor.astype(np.clongdouble).conj().mT
    assert ratio((lower @ lower.conj().mT - a).astype(complex), a) < 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "out"]


@pytest.mark.parametrize(
    ("kind", "op"),
    [("pos", "N"), ("pos", "T"), ("lower", "N"), ("lower", "C"), ("upper", "N"), ("upper", "T")],
)
@pytest.mark.parametrize(
    ("shape", "right"),
    [((200,), (200,)), ((2, 140), (140, 3)), ((40, 1, 5), (2, 5, 3)), ((60,), (60, 300)), ((7, 3), (3,))],
)
def test_a_solve_is_stable(kind, op, shape, right):
    a, b = positive(shape, "c8"), random(right, seed=1)
    a = {"pos": a, "lower": np.linalg.cholesky(a), "upper": np.linalg.cholesky(a).mT}[kind]
    named = (np.triu if kind == "upper" else np.tril)(np.ones(a.shape, bool))
    x = dcgemm.solve(np.where(named, a, np.nan), b, assume_a=kind, op=op, **SMALL).array
    assert x.shape == np.linalg.solve(a, b).shape
    x, b = (x[..., None], b[:, None]) if b.ndim == 1 else (x, b)
    assert ratio(apply_op(a, op).astype(complex) @ x - b, a, x) < 30


@pytest.mark.parametrize(
    ("shape", "at", "name"), [((40, 3, 6), (17, 2, 4), r"a\[17, 2\]"), ((300,), (200,), "a")]
)
@pytest.mark.parametrize(("value", "fault"), [(-1, "is not$"), (np.nan, "has NaN")])
def test_a_matrix_that_is_not_positive_definite_is_named(tmp_path, shape, at, name, value, fault):
    a = positive(shape, "c8", 10)
    a[(*at, at[-1])] = value
    with raises(
        np.linalg.LinAlgError, f"{name} is not positive definite: .* minor of order {at[-1] + 1} {fault}"
    ):
        dcgemm.cholesky(a, scratch=tmp_path, **SMALL)
    assert not [*tmp_path.iterdir()]


def test_a_singular_triangle_and_shapes_that_do_not_fit_are_refused():
    with raises(np.linalg.LinAlgError, r"a\[1\] is singular: its diagonal is 0 in row 0"):
        dcgemm.solve([np.eye(2), 1 - np.eye(2)], [1.0, 2], assume_a="lower")
    with raises(ValueError, "b needs 2 rows"):
        dcgemm.solve(np.eye(2), np.ones((3, 2)), assume_a="pos")
    with raises(ValueError, "square"):
        dcgemm.cholesky(np.ones((2, 3)))


def test_a_large_factor_resumes_on_a_cluster(tmp_path, out):
    a = positive((500,), "c8")
    array = stored(tmp_path / "a", a, chunks=(100, 100))
    with cut_off("/corner-384"):
        dcgemm.cholesky(array, out, **SMALL)
    with started(2) as client:
        result = dcgemm.cholesky(array, out, client=client, **SMALL)
    assert result.report.flops == 0  # all its products were kept
    assert ratio(result.array[...] @ result.array[...].conj().T - a, a) < 30


def test_the_work_of_another_operation_is_named_and_may_be_overwritten(tmp_path, out):
    a = positive((300,), "c8")
    with cut_off("/corner-128"):
        dcgemm.cholesky(a, out, **SMALL)
    with raises(FileExistsError, "another call's work: operation was 'cholesky'"):
        dcgemm.cov(a, out)
    np.testing.assert_allclose(dcgemm.cov(a, out, overwrite=True).array[...], np.cov(a), atol=1e-6)
    assert not [*tmp_path.glob(".dcgemm-work*")]


RADAR = """
import pickle, sys, numpy, dcgemm
pickle.load(open(sys.argv[1], "rb")).install()
cube = dcgemm.open(sys.argv[2] + "/cube.npy")
with dcgemm.job(sys.argv[2] + "/out", name="radar") as job:
    weights = job.solve(job.cov(cube, "covariance"), numpy.ones(4), "weights", assume_a="pos")
    job.einsum("re,rep->rp", dcgemm.open(weights).conj(), cube, out="beam")
print(list(job.reports))
"""


def test_covariance_solve_and_apply_are_one_job_that_survives_a_kill(tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "cube.npy", cube := random((20, 4, 50), "c16"))
    with held_process(hold := Hold(tmp_path / "signals", "/weights/"), [tmp_path], ("-c", RADAR)) as process:
        process.send_signal(signal.SIGKILL)
        process.wait()
    monkeypatch.setattr(sys, "argv", ["", hold.signals / "hold", str(tmp_path)])
    exec(RADAR.replace(".install()", ""), {})
    assert capsys.readouterr().out == "['weights', 'beam']\n"
    weights = np.linalg.solve([*map(np.cov, cube)], np.ones(4))
    np.testing.assert_allclose(
        zarr.open_array(tmp_path / "out/beam")[...], np.einsum("re,rep->rp", weights.conj(), cube)
    )


def test_the_commands(tmp_path, capsys):
    x, c, factor, solved = (str(tmp_path / name) for name in "xcfs")
    stored(x, values := random((50, 3), "f8"))
    assert main(["cov", x, c, "--dim", "0"]) == 0
    assert main(["cholesky", c, factor]) == 0
    assert main(["solve", factor, x, solved, "--assume-a", "lower", "--b-axes", "1,0"]) == 0
    np.testing.assert_allclose(np.cov(zarr.open_array(solved)[...]), np.eye(3), atol=1e-12)
    assert main(["svd", x, "2", str(tmp_path / "svd"), "--center"]) == 0
    assert f"mode 0: {np.linalg.norm(values - values.mean(0), 2):.6g}" in capsys.readouterr().out


def test_verify_warns_where_it_has_nothing_to_check():
    with pytest.warns(UserWarning, match="verify checks products"):
        dcgemm.cholesky(np.eye(3), verify=True)


@pytest.mark.parametrize("name", ["mode", "u"])
def test_svd_refuses_an_axis_with_a_name_that_it_needs(name):
    with raises(ValueError, f"axis or coordinate '{name}'"):
        dcgemm.svd(xr.DataArray(np.eye(3), dims=("time", name)), 1)
