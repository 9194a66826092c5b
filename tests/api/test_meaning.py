"""Markers, units, masks, names and coordinates that come with an operand's numbers are used or refused."""

import astropy.units as u
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from astropy.table import MaskedColumn
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.cli.main import main
from tests.oracle import assert_product, raises, random, stored

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:Failed to open", "ignore:.*masked"
)

MARKED = np.array([[1, -9999], [3, 4]], "float32")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "attributes", [{"_FillValue": -9999}, {"missing_value": [7, -9999.0]}, {"missing_value": "-9999"}]
)
def test_a_marker_for_no_data_is_nan(tmp_path, version, attributes):
    array = stored(tmp_path / "a", MARKED, attributes=attributes, zarr_format=version)
    for a in array, tmp_path / "a", xr.DataArray(MARKED, attrs=attributes):
        np.testing.assert_array_equal(dcgemm.gemm(a, np.ones(2)), [np.nan, 7])
    np.testing.assert_array_equal(dcgemm.transpose(array), [[1, 3], [np.nan, 4]])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"_FillValue": -9999.9},
        {"_FillValue": -9999.9, "dtype": "float32"},
        {"_FillValue": -1, "dtype": "int16", "scale_factor": 0.25, "add_offset": 100.0},
        {"_FillValue": 0, "dtype": "uint8", "scale_factor": 0.5},
    ],
)
def test_what_xarray_wrote_has_the_values_that_xarray_reads(tmp_path, version, encoding):
    values = xr.Dataset({"a": (("x", "y"), [[1, np.nan, 2.5], [3, 4, 120]])})
    values.to_zarr(tmp_path / "set", zarr_format=version, encoding={"a": encoding})
    raw = xr.open_zarr(tmp_path / "set", mask_and_scale=False)["a"]
    for a in tmp_path / "set/a", raw, xr.open_zarr(tmp_path / "set")["a"]:
        np.testing.assert_array_equal(dcgemm.gemm(a, np.ones(3)), [np.nan, 127])


def test_zarr_v2s_default_fill_value_is_no_marker(tmp_path):
    a = stored(tmp_path / "a", [0.0, 2.0], zarr_format=2, attributes={"_ARRAY_DIMENSIONS": ["x"]})
    assert dcgemm.gemm(a, np.ones(2)).array == 2


def test_a_result_is_not_kept_once_the_marker_has_changed(tmp_path, out):
    a = stored(tmp_path / "a", MARKED)
    dcgemm.gemm(tmp_path / "a", np.ones(2), out)
    a.attrs["_FillValue"] = -9999
    with raises(FileExistsError):
        dcgemm.gemm(tmp_path / "a", np.ones(2), out)


def test_an_update_in_place_keeps_what_has_no_data(out):
    c = stored(out, MARKED, attributes={"_FillValue": -9999})
    dcgemm.gemm(np.eye(2, dtype="f4"), np.eye(2, dtype="f4"), c, c=c, beta=1)
    np.testing.assert_array_equal(c[...], [[2, np.nan], [3, 5]])


def test_a_marker_that_cannot_be_applied_is_refused(tmp_path):
    with raises(ValueError, "a: scale_factor='big'"):
        dcgemm.gemm(stored(tmp_path / "a", [1], attributes={"scale_factor": "big"}), [1])
    with raises(TypeError, "_FillValue.*part of a byte"):
        dcgemm.samples(stored(tmp_path / "b", [1], dtype="uint8", attributes={"_FillValue": 255}), "ci4")
    dcgemm.transpose(scipy.sparse.eye_array(2, format="csr"), tmp_path / "csr")
    zarr.open_array(tmp_path / "csr/data").attrs["scale_factor"] = 2
    with raises(ValueError, "scale_factor"):
        dcgemm.gemm(tmp_path / "csr", np.ones(2))


def test_units_are_multiplied(tmp_path, out):
    volts = stored(tmp_path / "a", np.ones((2, 2)), attributes={"units": "V"})
    speeds = np.ones((2, 2)) * u.m / u.s
    results = {
        "V": dcgemm.transpose(volts),
        "V^2": dcgemm.herk(dcgemm.gemm(volts, np.eye(2))),
        "V (m / s)": dcgemm.gemm(volts, speeds),
        "V^2 (m / s)^2": dcgemm.gemm(volts, speeds, reduce="power"),
        "V^2 K": dcgemm.quadform(volts, xr.DataArray(np.eye(2), attrs={"units": "K"})),
        "V Hz": dcgemm.transpose(dcgemm.open(volts).scale([1, 2] * u.Hz)),
    }
    assert [result.to_xarray().attrs["units"] for result in results.values()] == list(results)
    assert dcgemm.herk(volts, out).array.attrs["units"] == "V^2"
    assert dcgemm.herk(volts, tmp_path / "own", attrs={"units": "W"}).array.attrs["units"] == "W"
    assert "units" not in dcgemm.herk(np.eye(2), tmp_path / "plain").array.attrs


def test_units_that_disagree_are_refused():
    with raises(ValueError, "product has the unit 'm', and c has 'km'"):
        dcgemm.gemm(np.eye(2) * u.m, np.eye(2), c=np.eye(2) * u.km, beta=1)
    with raises(ValueError, "a mixes the units 'km' and 'm'"):
        dcgemm.gemm([[1, 2] * u.m, [1, 2] * u.km], np.eye(2))
    with raises(ValueError, "real part has the unit 'V', but the imaginary 'mV'"):
        dcgemm.samples(([1.0] * u.V, [1.0] * u.mV), "parts")


def test_steering_converts_lengths():
    expected = np.asarray(dcgemm.steering([[0.3]], [[1250.0]], 2.1))
    np.testing.assert_allclose(dcgemm.steering([[0.3]], [[1.25]] * u.km, 210 * u.cm), expected, atol=1e-6)
    with raises(ValueError, "one unit of length"):
        dcgemm.steering([[0.3]], [[1.25]] * u.km, 150 * u.MHz)
    with raises(ValueError, "directions have the unit 'deg'"):
        dcgemm.steering([[0.3]] * u.deg, [[1.0]])


_HIDDEN = np.ma.array([1.0, 2.0], mask=[False, True])


@pytest.mark.parametrize(
    "call",
    [
        lambda: dcgemm.herk([_HIDDEN, _HIDDEN]),
        lambda: dcgemm.herk([[1, np.ma.masked]]),
        lambda: dcgemm.herk(Masked([1.0, 2.0], [False, True])),
        lambda: dcgemm.herk(MaskedColumn([1.0, 2.0], mask=[False, True])),
        lambda: dcgemm.herk(da.ones(2).map_blocks(lambda _: _HIDDEN, meta=np.ones(0))),
        lambda: dcgemm.steering([[0.5]], _HIDDEN[:, None]),
        lambda: dcgemm.generated(lambda _: _HIDDEN, 2, float),
        lambda: dcgemm.series([1.0], [_HIDDEN]),
    ],
)
def test_a_mask_is_refused_wherever_it_is(call):
    with raises(TypeError, "mask"):
        call()


@pytest.mark.parametrize(
    ("function", "dtype", "error", "cause"),
    [
        (lambda x: x * 1j, "f4", TypeError, "a declares the type float32, which cannot hold the complex"),
        (lambda x: x / 2, "i4", TypeError, "a declares the type int32"),
        (lambda x: x.astype(int) * 300, "i1", TypeError, "a declares the type int8"),
        (lambda x: x[:1], "f8", ValueError, r"a declares a block of shape \(2, 2\), but gave \(1, 2\)"),
        (scipy.sparse.csr_matrix, "f8", TypeError, "csr_matrix blocks.*SciPy CSR matrix"),
    ],
)
def test_dask_blocks_must_be_what_the_array_declares(out, function, dtype, error, cause):
    with raises(error, cause):
        dcgemm.gemm(da.ones((4, 4), chunks=2).map_blocks(function, dtype=dtype), np.ones(4), out)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(("given", "declared"), [("f8", "f4"), ("i8", "i1"), ("c8", "f4"), ("f4", "c8")])
def test_dask_blocks_of_another_type_pass_if_they_lose_nothing(given, declared):
    a = da.ones((4, 4), chunks=2).map_blocks(lambda x: x.astype(given), dtype=declared)
    assert dcgemm.gemm(a, np.ones(4)).array.tolist() == [4] * 4


def counting(values, chunks):
    """Give a Dask array, and the list of the blocks that have been computed."""
    computed = []

    def block(x, block_id):
        computed.append(block_id)
        return x

    return da.from_array(values, chunks).map_blocks(block, meta=values[:0]), computed


def test_a_dask_array_is_computed_once_and_only_where_it_is_read():
    d, computed = counting(values := random((8, 8)), 2)
    assert_product(dcgemm.gemm(d, d), values, values)
    assert len(computed) == len(set(computed)) == 16
    computed.clear()
    view = dcgemm.open(d).conj().transpose()
    assert_product(
        dcgemm.gemm(view[:2, ::4], view[1::4, 1]), values.conj().T[:2, ::4], values.conj()[1, 1::4]
    )
    assert sorted(computed) == [(0, 0), (0, 2), (2, 0)]


@given(st.lists(st.slices(12), min_size=3, max_size=3), st.integers(1, 5), st.booleans())
def test_any_view_of_a_dask_array_finds_its_chunks(slices, chunk, weighted):
    values, (first, second, third) = np.arange(144.0).reshape(12, 12), slices
    view = dcgemm.open(da.from_array(values, chunk))
    view, values = (dcgemm.open(values).scale(view), values**2) if weighted else (view, values)
    view, values = (
        view[first][second].split(1, 3)[:, third],
        values[first][second].reshape(-1, 4, 3)[:, third],
    )
    np.testing.assert_array_equal(view, values)


def labelled(*dims, **coords):
    return xr.DataArray(random((6,) * len(dims), seed=len(dims[0])), dims=dims, coords=coords)


@pytest.mark.parametrize(
    ("a", "b"),
    [(("time", "space"), ("time", "mode")), (("time", "space"), ("mode", "space")), (("i", "j"), ("i",))],
)
def test_axes_are_not_summed_against_their_names(a, b):
    with raises(ValueError, f"a's axis '{a[1]}' would be summed against b's '{b[0]}'"):
        dcgemm.gemm(labelled(*a), labelled(*b))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (("time", "space"), ("space", "time")),
        (("time", "space"), ("pixel", "mode")),
        (("from", "to"), ("from", "to")),
        (("antenna", "antenna_2"), ("antenna", "time")),
        (("dim_0", "dim_1"), ("dim_0",)),
        (("row", "column"), ("row", "mode")),
    ],
)
def test_names_that_allow_the_sum(a, b):
    assert_product(dcgemm.gemm(labelled(*a), labelled(*b)), labelled(*a).values, labelled(*b).values)


@pytest.mark.parametrize("place", [None, "first", "group.zarr/first"])
def test_a_result_brings_its_coordinates_to_the_next_call(tmp_path, place):
    a = labelled("time", "space", time=np.arange(6) * 10, season=("time", list("aabbcc")))
    first = dcgemm.gemm(a, labelled("space", "mode", mode=np.arange(6)), place and tmp_path / place)
    second = dcgemm.gemm(first, labelled("mode", "x")).to_xarray()
    assert second.dims == ("time", "x")
    xr.testing.assert_equal(second["time"], a["time"])
    with raises(ValueError, "coordinates .* disagree"):
        dcgemm.gemm(first, labelled("mode", "x", mode=np.arange(6)[::-1]))


def test_a_stacked_index_reaches_the_result_as_its_levels(tmp_path):
    index = pd.MultiIndex.from_product([[10, 20], [1, 2, 3]], names=["lat", "lon"])
    a = labelled("space", "time").assign_coords(xr.Coordinates.from_pandas_multiindex(index, "space"))
    dcgemm.gemm(a, labelled("time", "mode"), tmp_path / "set.zarr/c")
    assert xr.open_zarr(tmp_path / "set.zarr")["lat"].values.tolist() == [10, 10, 10, 20, 20, 20]
    assert_product(dcgemm.gemm(a, a, op_a="T"), a.values.T, a.values)
    with raises(ValueError, "coordinates .* disagree"):
        dcgemm.gemm(a, a[::-1], op_a="T")


def test_a_coordinate_of_several_axes_gets_a_warning():
    with pytest.warns(UserWarning, match="coordinates height span several axes"):
        dcgemm.transpose(labelled("x", "y", height=(("x", "y"), np.eye(6))))


def test_what_cannot_fit_in_memory_is_not_loaded(tmp_path):
    huge = zarr.create_array(tmp_path / "huge", shape=(2**22, 2**22), chunks=(1024, 1024), dtype="complex64")
    result = dcgemm.Result(huge, None, None, None, {})
    for load in lambda: np.asarray(dcgemm.open(huge)), lambda: result @ np.ones(2**22):
        with raises(ValueError, "128.00 TiB, more than this process has"):
            load()


def test_dask_takes_a_stored_result_lazily(out):
    result = dcgemm.gemm(np.eye(2), np.eye(2), out)
    lazy = da.asarray(result)
    zarr.open_array(out)[...] = 5
    assert lazy.compute().tolist() == [[5, 5], [5, 5]]


@pytest.mark.parametrize("axes", [33, 35, 64])
@pytest.mark.parametrize("name", ["gemm", "herk", "hemm", "quadform", "transpose", "series"])
def test_too_many_axes_are_named_as_the_cause(name, axes):
    a = np.ones((1,) * axes)
    others = {"herk": [], "transpose": [], "series": [["exp"]]}.get(name, [np.ones((1, 1))])
    with raises(ValueError, f"[ax] has {axes} axes, and the limit is 32"):
        getattr(dcgemm, name)(a, *others)


def test_a_plan_for_too_many_workers_is_refused(capsys):
    assert main(["plan", "--shape", "9", "9", "9", "--memory", "1GiB", "--workers", "1000000000"]) == 2
    assert "--workers times --threads is past the limit" in capsys.readouterr().err


def test_errors_name_the_operands_that_the_call_has(tmp_path):
    wide = zarr.create_array(tmp_path / "a", shape=(4, 2**22), chunks=(4, 2**22), dtype="complex64")
    with raises(ValueError, r"\ba is stored in units of 128"):
        dcgemm.herk(wide, memory="32MiB")
    with raises(ValueError, r"\br is stored in units of 128"):
        dcgemm.quadform(
            np.ones(4096), stored(tmp_path / "r", np.zeros((4096,) * 2), chunks=(4096,) * 2), memory="32MiB"
        )
