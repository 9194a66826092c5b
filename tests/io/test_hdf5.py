"""HDF5 and netCDF-4 files, against h5py and xarray."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dcgemm
from tests.oracle import assert_product, raises, random

X = random((40, 30))


def saved(path, values=X, userblock=0, **options):
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file.create_dataset("group/x", data=values, **options)
    return path / "group/x"


@pytest.mark.parametrize("dtype", ["c8", ">c16", ">f4", "i1", "bool"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"userblock": 512},
        {"chunks": (7, 11)},
        {"chunks": (7, 11), "userblock": 1024},
        {"chunks": (7, 11), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (40, 30), "compression": "lzf"},
    ],
)
def test_every_layout_gives_its_values(tmp_path, dtype, options):
    values = (X if "c" in dtype else 9 * X.real).astype(dtype)
    np.testing.assert_array_equal(
        dcgemm.open(saved(tmp_path / "x.h5", values, **options))[3:, ::2], values[3:, ::2]
    )


def test_common_filters_are_read_without_h5py(tmp_path, monkeypatch):
    view = dcgemm.open(saved(tmp_path / "x.h5", chunks=(7, 11), compression="gzip", shuffle=True))
    monkeypatch.setattr(h5py, "File", None)
    np.testing.assert_array_equal(view, X)


@pytest.mark.parametrize("names", [("real", "imag"), ("r", "i"), ("im", "re")])
@pytest.mark.parametrize("part", ["i2", "f4"])
def test_a_compound_of_two_fields_is_complex(tmp_path, names, part):
    records = np.rec.fromarrays([9 * X.real, 9 * X.imag], np.dtype([(name, part) for name in names]))
    real, imaginary = (records[name] for name in (names[::-1] if names[0] == "im" else names))
    np.testing.assert_array_equal(
        dcgemm.open(saved(tmp_path / "x.h5", records, chunks=(7, 7))), real + 1j * imaginary
    )


@pytest.mark.parametrize("options", [{}, {"chunks": (7, 7)}, {"compression": "lzf"}])
@pytest.mark.parametrize("driver", [None, "core"])
def test_a_dataset_that_is_open_for_writing_is_an_operand(tmp_path, driver, options):
    with h5py.File(tmp_path / "x.h5", "w", driver=driver) as file:
        dataset = file.create_dataset("x", data=X, **options)
        dataset.dims[0].label = "antenna"
        result = dcgemm.herk(dataset)
    assert_product(result, X, X, op_b="C")
    assert result.to_xarray().dims == ("antenna", "antenna_2")
    with raises(ValueError, "closed"):
        dcgemm.herk(dataset)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_netcdf_is_decoded_and_labelled_as_xarray_does_it(tmp_path, engine):
    values, times = (
        X.real.astype(float),
        np.arange("2020-01-01", "2020-02-10", dtype="M8[D]").astype("M8[ns]"),
    )
    values[3, 4] = np.nan
    coords = {
        "time": times,
        "name": ("site", [f"s{n}" for n in range(30)]),
        "height": ("site", np.arange(30.0), {"units": "m"}),
    }
    packed = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 1.5, "_FillValue": -999}
    encoding = packed | {"zlib": True, "shuffle": True, "fletcher32": True, "chunksizes": (9, 7)}
    array = xr.DataArray(values, coords, ("time", "site"), "t", {"units": "K", "long_name": "temperature"})
    array.to_netcdf(
        path := tmp_path / "x.nc", engine=engine, group="a/b", encoding={"t": encoding}, unlimited_dims="time"
    )
    view, expected = dcgemm.open(path / "a/b/t"), xr.load_dataset(path, group="a/b").t
    xr.testing.assert_equal(xr.DataArray(np.asarray(view), view.coords, view.dims), expected)
    assert (view.units, view.attrs["long_name"], view.coords["height"].attrs) == (
        "K",
        "temperature",
        {"units": "m"},
    )
    assert "scale_factor" not in view.attrs
    result = dcgemm.herk(view[5:], tmp_path / "out.zarr/r")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "out.zarr", consolidated=False).time_2, times[5:])
    assert result.to_xarray().units == "K^2"


def test_netcdfs_complex_numbers(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", auto_complex=True) as file:
        dims = [file.createDimension(name, n) for name, n in zip("ab", X.shape, strict=True)]
        file.createVariable("z", X.dtype, dims, zlib=True)[...] = X
    view = dcgemm.open(tmp_path / "x.nc/z")
    np.testing.assert_array_equal(view, X)
    assert (view.dims, view.coords) == (("a", "b"), {})


def test_chunks_that_were_never_written_are_fill_values_flags_or_an_error(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (4, 6), "f4", chunks=(2, 6), fillvalue=7)[:2] = 1
    view = dcgemm.open(tmp_path / "x.h5/x")
    assert np.asarray(view)[:, 0].tolist() == [1, 1, 7, 7]
    assert np.asarray(view.present())[:, 0].tolist() == [True, True, False, False]
    assert dcgemm.herk(view).report.absent_chunks == 1
    with raises(FileNotFoundError, r"chunk \(1, 0\) of /x was never written"):
        dcgemm.herk(view, missing="error")


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_is_named(tmp_path, options):
    path = saved(file := tmp_path / "x.h5", chunks=(20, 30), **options)
    with h5py.File(file) as opened:
        at = opened["group/x"].id.get_chunk_info(1).byte_offset + 99
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    with raises(ValueError, r"x.h5: chunk \(1, 0\) of /group/x is damaged"):
        dcgemm.herk(path)


def test_a_virtual_dataset_depends_on_its_files(tmp_path):
    saved(tmp_path / "part.h5")
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "group/x", X.shape)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(view := dcgemm.open(tmp_path / "all.h5/x"), X)
    before = view.fingerprint()
    saved(tmp_path / "part.h5", X, chunks=(5, 5))
    assert view.fingerprint() != before
    (tmp_path / "part.h5").unlink()
    with raises(FileNotFoundError, "part.h5"):
        dcgemm.herk(view)


def test_what_is_no_dataset_of_numbers_is_refused(tmp_path):
    saved(path := tmp_path / "x.h5")
    with raises(TypeError, "is an HDF5 group.*NAME: group/x"):
        dcgemm.open(path)
    with raises(FileNotFoundError, "has no 'y'.*group/x"):
        dcgemm.open(path / "y")
    with raises(TypeError, "not numbers"):
        dcgemm.open(saved(tmp_path / "text.h5", ["a", "b"]))
    path.write_bytes(path.read_bytes()[:-9])
    with raises(ValueError, "x.h5 cannot be read as HDF5.*truncated"):
        dcgemm.open(path / "group/x")
    xr.Dataset({"x": ("a", [1.0])}).to_netcdf(tmp_path / "old.nc", format="NETCDF3_64BIT")
    with raises(ValueError, "netCDF-3. Open it with xarray"):
        dcgemm.open(tmp_path / "old.nc/x")


def test_a_dimension_is_not_taken_for_the_variable_of_its_name(tmp_path):
    xr.Dataset({"b": (("a", "b"), X.real)}).to_netcdf(tmp_path / "x.nc")
    np.testing.assert_array_equal(view := dcgemm.open(tmp_path / "x.nc/b"), X.real)
    assert view.dims == ("a", "b")
    with raises(FileNotFoundError, "has no 'a'.*NAME: b$"):
        dcgemm.open(tmp_path / "x.nc/a")
    with h5py.File(tmp_path / "x.nc") as file, raises(TypeError, "is a dimension"):
        dcgemm.open(file["b"])
