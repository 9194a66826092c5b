"""Lazy views, against NumPy."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import dcgemm
from dcgemm.core.region import index, shape_of, within
from dcgemm.io.context import IOContext
from tests.clusters import started
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off
from tests.oracle import assert_product, mirrored, raises, random, snapshot, stored


def noise(shape, dtype="int8", seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape).astype(dtype)


def complex_of(pairs):
    return pairs[..., 0] + 1j * pairs[..., 1].astype(np.float64)


def somewhere(values, rng, path):
    """In memory, in a file, or in chunks, in either order."""
    kind, order = rng.integers(4), rng.choice(["C", "F"])
    if kind == 0 or not values.size:
        return np.asarray(values, order=order)
    if kind == 1:
        np.save(path.with_suffix(".npy"), np.asarray(values, order=order))
        return path.with_suffix(".npy")
    chunks = tuple(int(rng.integers(1 + length // 4, length + 2)) for length in values.shape)
    return stored({}, values, chunks=chunks, compressors=None, zarr_format=2, order=order)


def start_of_chain(rng, folder):
    shape = tuple(rng.integers(1, 13, rng.integers(1, 4)).tolist())
    pairs, kind = noise((*shape, 2), rng.choice(["int8", ">i2", "float16", "float32"]), rng), rng.integers(3)
    if kind == 0:
        return dcgemm.samples(somewhere(pairs, rng, folder / "x"), "pairs"), complex_of(pairs)
    if kind == 1:
        parts = [somewhere(pairs[..., at], rng, folder / f"part{at}") for at in (0, 1)]
        return dcgemm.samples(parts, "parts"), complex_of(pairs)
    values = random(shape, rng.choice(["complex64", "float64"]), rng)
    return dcgemm.open(somewhere(values, rng, folder / "x")), values


def one_more_step(view, values, rng, path):
    def some_index(length):
        if length and rng.random() < 0.15:
            return int(rng.integers(-length, length))
        step, margin = int(rng.choice([1, 1, 1, 2, 3, 5, -1, -2])), length // 3 + 1
        edges = int(rng.integers(margin)), int(length - rng.integers(margin))
        return slice(*edges[:: np.sign(step)], step)

    kind = rng.integers(5) if values.ndim else 4
    if kind == 0:
        key = [some_index(length) for length in values.shape[rng.integers(values.ndim) :]]
        key = (..., *[None] * (rng.random() < 0.2), *key)
        return view[key], values[key]
    if kind == 1:
        axes = rng.permutation(values.ndim)
        return view.transpose(*axes), values.transpose(axes)
    if kind == 2:
        axis, length = int(rng.integers(values.ndim)), int(rng.integers(1, 5))
        groups = values.shape[axis] // length
        shape = (*values.shape[:axis], groups, length, *values.shape[axis + 1 :])
        return view.split(axis, length, "drop"), values.take(range(groups * length), axis).reshape(shape)
    if kind == 3:
        shape = [rng.choice([1, length]) for length in values.shape[rng.integers(values.ndim) :]]
        weights = random(shape, rng.choice(["complex64", "float32"]), rng) * (rng.random(shape) < 0.8)
        lazy = dcgemm.open(somewhere(weights.conj(), rng, path)).conj()
        return view.scale(lazy), values * weights
    return view.conj(), values.conj()


def chain(seed, folder):
    rng = np.random.default_rng(seed)
    view, values = start_of_chain(rng, folder)
    for step in range(rng.integers(1, 6)):
        view, values = one_more_step(view, values, rng, folder / f"weights{step}")
    return view, values


def test_random_chains_of_views_equal_numpy(tmp_path):
    for seed in range(200):
        view, values = chain(seed, tmp_path)
        assert view.shape == values.shape, (seed, view)
        np.testing.assert_allclose(np.asarray(view), values, rtol=2e-6, err_msg=f"{seed}: {view}")

        # Any region, as a pad would ask for it: its pieces cover it once.
        rng = np.random.default_rng(seed)
        region = tuple(range(*sorted(rng.choice(n + 1, 2, replace=False))) for n in values.shape if n)
        if values.size:
            total = np.zeros(shape_of(region), complex)
            for part, piece in view._seen.stored.read(region, IOContext()):
                assert piece.shape == shape_of(part)
                total[index(within(part, region))] += piece
            np.testing.assert_allclose(total, values[index(region)], rtol=2e-6, err_msg=f"{seed}: {view}")


def test_random_chains_of_views_multiply_and_verify(tmp_path):
    for seed in range(200, 225):
        view, values = chain(seed, tmp_path)
        if values.ndim:
            options = {"dtype": "complex64", "verify": seed % 5 == 0}
            assert_product(dcgemm.herk(view, **options), values, values, op_b="C")


def test_a_correlation_reads_its_samples_once(tmp_path):
    pairs = noise((2048, 12, 16, 2))
    voltages = stored(
        tmp_path / "v", pairs, chunks=(512, 12, 16, 2), dimension_names=["time", "ant", "f", "z"]
    )
    for length in (128, 1024):
        view = dcgemm.samples(voltages, "pairs").split("time", length).transpose(0, 3, 2, 1)
        assert view.dims == ("time", "f", "ant", "time_offset")
        result = dcgemm.herk(view, tmp_path / "vis.zarr" / f"of{length}", dims=[f"t{length}", "f", "p", "q"])
        values = complex_of(pairs).reshape(-1, length, 12, 16).transpose(0, 3, 2, 1)
        assert_product(result, values, values, op_b="C")
        assert result.report.bytes_read == result.plan.to_dict()["bytes_read"] == pairs.nbytes


@pytest.mark.parametrize("time_chunk", [64, 1024, 4096, 16384])
def test_the_plan_reads_a_large_correlation_once(time_chunk):
    voltages = zarr.create_array(
        {}, shape=(262144, 64, 64, 2), chunks=(time_chunk, 64, 64, 2), dtype="int8", compressors=None
    )
    view = dcgemm.samples(voltages, "pairs").split(0, 4096).transpose(0, 3, 2, 1)
    memory = "512MiB" if time_chunk < 16384 else "2GiB"
    plan = dcgemm.herk(view, "unwritten.zarr", memory=memory, threads=2, dry_run=True).plan
    assert plan.to_dict()["bytes_read"] == 2 << 30


def test_chunks_that_a_slice_skips_are_not_read():
    values = random((64, 8))
    result = dcgemm.gemm(dcgemm.open(stored({}, values, chunks=(2, 8)))[5::16], np.ones(8, "complex64"))
    assert_product(result, values[5::16], np.ones(8))
    assert result.report.bytes_read == (4 * 2 * 8 + 8) * 8


def test_a_slice_that_misses_the_corner_of_an_absent_chunk_still_reports_it():
    absent = zarr.create_array({}, shape=(4, 4), chunks=(4, 4), dtype="complex64")
    assert dcgemm.herk(dcgemm.open(absent)[1:, 2:]).report.absent_chunks == 1


def test_a_weight_of_zero_removes_nan_and_no_other_weight_does():
    values = np.array([[np.nan, 1j, np.inf], [2, np.nan, 1]], "complex64")
    flags = np.array([[1, 0, 1], [0, 0, 0]], "uint8")
    result = dcgemm.gemm(dcgemm.open(values).scale(~dcgemm.open(flags)), np.ones(3, "float32")).array
    assert result[0] == 1j
    assert np.isnan(result[1])
    assert np.asarray(dcgemm.open(values).scale(2))[0, 2] == complex(np.inf, 0)


def test_integers_that_are_scaled_do_not_wrap():
    assert np.asarray(dcgemm.open(np.int8([100])).scale(np.int8([100]))) == 10000


def test_views_serve_as_any_operand():
    a, b, c = random((9, 9), seed=1), random((4, 9), seed=2), random((4, 9), seed=3)
    left, right, addend = dcgemm.open(a).conj(), dcgemm.open(b).transpose(), dcgemm.open(c).conj().transpose()
    result = dcgemm.hemm(left, right, c=addend, beta=2)
    assert_product(result, mirrored(a.conj(), lower=True), b.T, c=c.conj().T, beta=2)
    assert dcgemm.verify(left, right, dcgemm.open(a @ b.T.conj()).conj())
    assert not dcgemm.verify(left, right, dcgemm.open(a @ b.T.conj()))
    assert_product(dcgemm.gemm(left, right, op_a="C"), a.T, b.T)


def test_a_dask_array_is_viewed_and_weighs():
    pairs, weights = noise((6, 5, 2)), random((5,), "float32")
    view = dcgemm.samples(da.from_array(pairs, chunks=2), "pairs")[1:]
    np.testing.assert_array_equal(np.asarray(view), complex_of(pairs)[1:])
    scaled = dcgemm.samples(pairs, "pairs").scale(da.from_array(weights))
    assert_product(dcgemm.gemm(scaled, np.ones(5, "float32")), complex_of(pairs), weights)
    both = view.scale(da.from_array(weights))
    assert_product(dcgemm.gemm(both, np.ones(5, "float32")), complex_of(pairs)[1:], weights)


def test_coordinates_follow_a_view():
    coords = {"time": np.arange(8) * 0.5, "antenna": list("abc")}
    array = xr.DataArray(random((8, 3)), dims=list(coords), coords=coords)
    view = dcgemm.open(array)[:, 1:].split("time", 4).transpose("time", "antenna", "time_offset")
    result = dcgemm.herk(view).to_xarray()
    assert result.dims == ("time", "antenna", "antenna_2")
    assert (list(result.time), list(result.antenna_2)) == ([0, 2], ["b", "c"])
    with raises(ValueError, "coordinates of the view and x's weights"):
        dcgemm.open(array).scale(array[0, ::-1])
    square = array[:3].real
    with raises(ValueError, "'time' of x's weights would go with the view's 'antenna'"):
        dcgemm.open(square).scale(square[:, 0])
    with raises(ValueError, "would go with"):
        dcgemm.samples((square, square.T), "parts")
    with raises(ValueError, "coordinates"):
        dcgemm.quadform(array, xr.DataArray(np.eye(3), coords={"p": list("abc"), "q": list("cba")}))


def test_a_view_stays_with_its_files_when_the_directory_changes(tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        np.save(tmp_path / str(number) / "x.npy", np.full((1, 1), number, "float32"))
    monkeypatch.chdir(tmp_path / "2")
    view = dcgemm.open("x.npy").scale("x.npy")
    monkeypatch.chdir(tmp_path / "1")
    assert dcgemm.herk(view).array == 16


def test_a_view_resumes_and_another_view_does_not(tmp_path, out):
    voltages = stored(tmp_path / "v", noise((1024, 64, 8, 2)), chunks=(32, 64, 8, 2), compressors=None)
    gains = stored(tmp_path / "gains", random((64, 1)))
    view = dcgemm.samples(voltages, "pairs").scale(gains).split(0, 32).transpose(0, 3, 2, 1)
    options = {"memory": "18MiB", "threads": 2, "chunks": (1, 8, 64, 64)}
    with cut_off(after=1):
        dcgemm.herk(view, out, **options)
    with raises(FileExistsError, "a was viewed as .pairs"):
        dcgemm.herk(view[::-1], out, **options)
    result = dcgemm.herk(view, out, verify=True, **options)
    assert_partly_resumed(result)
    assert_same_bits(result, dcgemm.herk(view, tmp_path / "again", **options))

    before, gains[0] = view.fingerprint(), 3
    assert view.fingerprint() != before
    with raises(FileExistsError, "a has changed"):
        dcgemm.herk(view, out, **options)


def test_the_output_keeps_clear_of_all_that_a_view_reads(tmp_path):
    a, weights = (stored(tmp_path / name, random((4, 4))) for name in ("a", "weights"))
    before = snapshot(tmp_path)
    with raises(ValueError):
        dcgemm.herk(dcgemm.open(a).scale(weights), tmp_path / "weights", overwrite=True)
    with raises(ValueError):  # only c as it is stored can be updated in place
        dcgemm.gemm(weights, weights, a, c=dcgemm.open(a).transpose(), beta=1)
    assert snapshot(tmp_path) == before


def test_workers_read_a_view_for_themselves(tmp_path):
    pairs, gains = noise((96, 8, 2)), random((8,))
    view = dcgemm.samples(stored(tmp_path / "v", pairs, chunks=(32, 8, 2)), "pairs").scale(gains)
    assert not view._seen.stored.layout.resident
    ramp = dcgemm.generated(lambda i, j: i + 1j * j, (8, 6))
    values = complex_of(pairs) * gains, np.asarray(ramp)
    with started(1) as client:
        assert_product(dcgemm.gemm(view, ramp, client=client), *values)
        powers = dcgemm.gemm(dcgemm.samples(pairs, "pairs"), ramp, reduce="power", integrate=3, client=client)
    expected = (abs(complex_of(pairs) @ values[1]) ** 2).reshape(96, 2, 3).sum(-1)
    np.testing.assert_allclose(powers, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda v: v[6], IndexError, "out of range for an axis of length 6"),
        (lambda v: v[0, 0, 0], IndexError, "too many indices"),
        (lambda v: v[[0, 1]], TypeError, "scale it by a mask"),
        (lambda v: v[True], TypeError, "integers, slices"),
        (lambda v: v[::0], ValueError, "step"),
        (lambda v: v.transpose(0, 0), ValueError, "each of the view's 2 axes once"),
        (lambda v: v.transpose("time", 0), ValueError, "'time' does not name"),
        (lambda v: v.split(0, 4), ValueError, 'leaves 2 after groups of 4. Pass remainder="drop"'),
        (lambda v: v.split(2, 1), ValueError, "no axis 2"),
        (lambda v: v.split(0, 0), ValueError, "length=0"),
        (lambda v: v.split(0, 2, "pad"), ValueError, "remainder='pad'"),
        (lambda v: v.scale(np.ones(6)), ValueError, "do not broadcast"),
        (lambda v: v.scale("nowhere.zarr"), FileNotFoundError, "weights"),
    ],
)
def test_a_bad_step_is_refused_at_once(step, error, message):
    with raises(error, message):
        step(dcgemm.open(random((6, 4))))
