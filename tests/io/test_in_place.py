"""Every kind of operand that lies in files is read there, resumes, and is kept safe."""

import json
import resource
import threading
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.api.arguments.operands import Opener
from dcgemm.cli.main import main
from dcgemm.core.options import Options
from tests import recordings
from tests.clusters import started
from tests.mishaps import assert_partly_resumed, cut_off, info
from tests.oracle import Sliceable, assert_product, raises, snapshot, stored

X = recordings.integers((512, 64)).real
WIDE = np.tile(X.T, 8)
LABELLED = xr.DataArray(X, {"time": np.arange(512.0)}, ("time", "site"), "x")


def raw(folder):
    for number, part in enumerate(np.split(X.astype("i1"), 16)):
        (folder / f"scan-{number}.bin").write_bytes(b"head" + part.tobytes())
    return dcgemm.raw(folder / "scan-*.bin", "int8", (-1, 64), offset=4)


def hdf5(folder, **options):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(64, 64), **options)
    return folder / "x.h5/x"


def netcdf(folder, format="NETCDF4", **options):
    LABELLED.T.to_netcdf(
        folder / "x.nc",
        format=format,
        encoding={"x": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": 999}},
    )
    return xr.open_dataset(folder / "x.nc", **options).x.T


def days(folder):
    for day in range(4):
        LABELLED[128 * day :][:128].to_netcdf(folder / f"day{day + 8}.nc")
    return dcgemm.concatenate(folder / "day*.nc/x", "time")


def xarray_zarr(folder, **options):
    LABELLED.chunk(64).to_zarr(folder / "x.zarr", consolidated=False)
    return xr.open_zarr(folder / "x.zarr", consolidated=False, **options).x


def vdif(folder):
    recordings.vdif_frames((X + 128).astype("u1")[:, None], 8).tofile(folder / "x.vdif")
    return dcgemm.recording(folder / "x.vdif", levels=range(-128, 128))


KINDS = {
    "raw": raw,
    "DADA": lambda folder: recordings.dada(folder / "x.dada", X[:, None]),
    "GUPPI": lambda folder: dcgemm.open(recordings.guppi(folder / "x.raw", X[:, None] + 0j, 64, NPOL=1)),
    "SigMF": lambda folder: recordings.sigmf(folder / "x", X, "rf32_le"),
    "VDIF": vdif,
    "HDF5": lambda folder: hdf5(folder, compression="gzip"),
    "HDF5 by h5py": lambda folder: hdf5(folder, compression="lzf"),
    "netCDF files": days,
    "open_dataset": netcdf,
    "open_dataset in chunks": lambda folder: netcdf(folder, chunks=50, engine="h5netcdf"),
    "open_dataset of netCDF-3": lambda folder: netcdf(folder, "NETCDF3_64BIT"),
    "open_zarr": xarray_zarr,
    "open_zarr without Dask": lambda folder: xarray_zarr(folder, chunks=None),
    "from_zarr": lambda folder: da.from_zarr(stored(folder / "x", X.T[:, ::-1], chunks=(64, 64)))[:, ::-1].T,
}
OPTIONS = {"memory": "40MiB", "chunks": 32}


@pytest.fixture(params=KINDS)
def operand(request, tmp_path):
    (tmp_path / "data").mkdir()
    return KINDS[request.param](tmp_path / "data")


@pytest.fixture(scope="module")
def client():
    with started(2) as client:
        yield client


def is_in_place(operand):
    opened = Opener("x", Options())(operand)
    return not opened.lazy and not opened.stored.layout.resident


def test_workers_read_it_where_it_lies(operand, client, out):
    assert is_in_place(operand)
    assert_product(dcgemm.herk(operand, out, client=client, **OPTIONS), X, X.T)


def wide_product(operand, out):
    return dcgemm.gemm(operand, WIDE, out, threads=1, memory="32MiB", chunks=256)


def test_a_run_resumes_until_a_file_changes(operand, out):
    with cut_off(after=1):
        wide_product(operand, out)
    assert_partly_resumed(result := wide_product(operand, out))
    assert_product(result.array[:, ::50], X, WIDE[:, ::50])
    place = Path(dcgemm.open(operand).paths[0])
    (
        place / "c/0/0"
        if place.is_dir()
        else place.parent
        if not place.exists()
        else place.with_suffix(place.suffix.replace("meta", "data"))
    ).touch()
    with raises(FileExistsError):
        wide_product(operand, out)


@pytest.mark.filterwarnings("ignore:out .*will be a Zarr folder")
def test_it_is_not_overwritten(operand, tmp_path):
    before = snapshot(tmp_path / "data")
    for place in (tmp_path / "data", dcgemm.open(operand).paths[-1]):
        with raises(ValueError, "would destroy it"):
            dcgemm.herk(operand, place, overwrite=True)
    assert snapshot(tmp_path / "data") == before


# xarray and Dask


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    path, values = tmp_path_factory.mktemp("cube") / "x.zarr", np.arange(7 * 8 * 9.0).reshape(7, 8, 9)
    xr.DataArray(values, dims=("a", "b", "c"), name="x").chunk(3).to_zarr(path, consolidated=False)
    return path, values


@pytest.mark.filterwarnings("ignore:The specified chunks")
@pytest.mark.parametrize("chunks", [None, {}, 2])
@given(data=st.data())
def test_any_slices_and_transpositions_are_read_in_place(cube, chunks, data):
    lazy, values = xr.open_dataset(cube[0], engine="zarr", chunks=chunks, consolidated=False).x, cube[1]
    for _ in range(data.draw(st.integers(1, 3))):
        order = data.draw(st.permutations(range(values.ndim)))
        key = tuple(
            data.draw(st.slices(n).filter(lambda s, n=n: range(n)[s]) | st.integers(-n, n - 1))
            for n in values.shape
        )
        key = (*(x if at else slice(None) if isinstance(x, int) else x for at, x in enumerate(key)),)
        values, lazy = values[key], lazy[key]
        order = [axis for axis in order if axis < values.ndim]
        values, lazy = values.transpose(order), lazy.transpose(*(lazy.dims[axis] for axis in order))
    assert is_in_place(lazy)
    np.testing.assert_array_equal(dcgemm.open(lazy), lazy.values)


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[[0, 1, 5]],
        lambda x: x.isel(a=xr.Variable("n", [0, 1]), b=xr.Variable("n", [1, 2])),
        lambda x: x.chunk() * 2,
        lambda x: x.chunk().roll(a=1),
    ],
)
def test_anything_else_is_computed(cube, chunks, change):
    lazy = change(xr.open_zarr(cube[0], chunks=chunks, consolidated=False).x)
    assert not is_in_place(lazy)
    np.testing.assert_array_equal(dcgemm.open(lazy), lazy.values)


def test_xarrays_own_decoding_is_used_whatever_the_store_says(cube):
    dataset = xr.open_zarr(cube[0], chunks=None, consolidated=False)
    dataset.x.attrs |= {"scale_factor": 3.0, "missing_value": 5.0}
    lazy = xr.decode_cf(dataset).x
    np.testing.assert_array_equal(dcgemm.open(lazy), np.where(cube[1] == 5, np.nan, 3 * cube[1]))


@pytest.mark.parametrize("make", [Sliceable, lambda x: da.from_array(x, 64) + 0])
def test_a_key_lets_any_array_resume(make, out):
    with cut_off(after=1):
        wide_product(dcgemm.open(make(X), key="v1"), out)
    assert_partly_resumed(wide_product(dcgemm.open(make(X), key="v1"), out))
    with raises(FileExistsError):
        wide_product(dcgemm.open(make(X), key="v2"), out)


def test_an_array_that_cannot_travel_is_read_by_the_caller(client):
    array = Sliceable(X)
    array.lock = threading.Lock()
    assert_product(dcgemm.herk(array, client=client), X, X.T)


def test_an_array_that_gives_masks_or_other_values_than_it_declares_is_refused():
    with raises(TypeError, "masked"):
        dcgemm.herk(Sliceable(np.ma.masked_less(X, 0)))
    halves = Sliceable(X / 2)
    halves.dtype = np.dtype("i2")
    with raises(TypeError, "declares the type int16"):
        dcgemm.herk(halves)


# Raw files


@pytest.mark.parametrize("frame", [(5, 7), (0, 64), (100, 8), (16, 3 << 19)])
def test_frames_need_not_hold_whole_rows(tmp_path, frame):
    values = np.random.default_rng(0).integers(0, 255, 3 << 20 if frame[1] > 99 else 448, "u1")
    np.pad(values.reshape(-1, frame[1]), [(0, 0), (frame[0], 0)]).tofile(tmp_path / "x")
    view, rows = dcgemm.raw(tmp_path / "x", ">u2", (-1, 16), frame=frame), values.view(">u2").reshape(-1, 16)
    np.testing.assert_array_equal(view[3:, 5:], rows[3:, 5:])


def test_a_raw_file_that_is_cut_in_mid_frame_gives_its_whole_frames(tmp_path):
    (tmp_path / "x").write_bytes(b"h12h34h5")
    with pytest.warns(UserWarning, match="last 2 bytes"):
        assert np.asarray(dcgemm.raw(tmp_path / "x", "u1", (-1, 2), frame=(1, 2))).tobytes() == b"1234"


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("a", "i2", (-1, 4)), {}, ValueError, r"a has 12 bytes after offset 0, but the shape \(1, 4\)"),
        (("a", "i2", (-1, 3)), {"offset": 13}, ValueError, "offset 13"),
        (("?", "i2", (5, 3)), {}, ValueError, r"hold the shape \(4, 3\)"),
        (("?", "i2", (3, -1)), {}, ValueError, "only it can be -1"),
        (("a", "i2", (-1, -1)), {}, ValueError, "one of -1"),
        (("a", "ci8", -1), {}, TypeError, "not a NumPy type"),
        (("a", "U1", -1), {}, TypeError, "not numbers"),
        (("a", "i1", -1), {"frame": (1, 0)}, ValueError, "payload"),
        (("a", "i1", -1), {"dims": ("x", "y")}, ValueError, "one name for each"),
        ((["a", "./a"], "i1", -1), {}, ValueError, "listed 2 times"),
        (("c*", "i1", -1), {}, FileNotFoundError, r"nothing matches c\*"),
        (("s3://bucket/a", "i1", -1), {}, ValueError, "file system"),
    ],
)
def test_bad_raw_files_are_refused(tmp_path, monkeypatch, arguments, keywords, error, message):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(12))
    with raises(error, message):
        dcgemm.raw(*arguments, **keywords)


def test_ten_thousand_files_need_few_handles(tmp_path, out):
    values = np.random.default_rng(0).integers(-9, 9, (10_000, 8), "i1")
    for number, row in enumerate(values):
        row.tofile(tmp_path / f"{number}.bin")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(512, limits[0]), limits[1]))
    try:
        result = dcgemm.herk(dcgemm.raw(tmp_path / "*.bin", "i1", (-1, 8)), out, op="T")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_product(result, values.T, values)
    assert len(json.dumps(result.array.attrs["dcgemm"])) < 2000


# The command line


@pytest.mark.parametrize(
    ("kind", "path", "flags", "format"),
    [
        ("raw", "scan-*.bin", ["raw=int8,-1,64,offset=4,dims=time:site"], "raw"),
        ("DADA", "x.dada", [], "DADA"),
        ("SigMF", "x.sigmf-data", [], "SigMF"),
        ("HDF5", "x.h5/x", ["split=1,8", "merge=1,2,name=site"], "HDF5"),
        ("netCDF files", "day*.nc/x", ["join=time"], "HDF5"),
    ],
)
def test_commands_describe_copy_and_multiply_it(tmp_path, capsys, kind, path, flags, format):
    KINDS[kind](tmp_path)
    path = str(tmp_path / path)
    facts = info(path, capsys, *(f"--path-{flag}" for flag in flags))
    assert (facts["format"], facts["shape"]) == (format, [512, 64])
    assert main(["info", path, *(f"--path-{flag}" for flag in flags)]) == 0
    assert main(["convert", path, str(tmp_path / "copy"), *(f"--source-{flag}" for flag in flags)]) == 0
    np.testing.assert_array_equal(copy := dcgemm.open(tmp_path / "copy"), X)
    assert facts.get("attrs", {}).items() <= copy.attrs.items()
    assert copy.dims[-1] == facts["dims"][-1]
    assert main(["herk", path, str(tmp_path / "r"), *(f"--a-{flag}" for flag in flags)]) == 0
    assert_product(zarr.open_array(tmp_path / "r")[...], X, X.T)


def test_convert_does_not_drop_the_flags_of_missing_frames_unasked(tmp_path, capsys):
    np.delete(recordings.vdif_frames(np.ones((64, 1, 1), "u1"), 8), 3, 0).tofile(tmp_path / "x.vdif")
    command = ["convert", str(tmp_path / "x.vdif"), str(tmp_path / "copy")]
    assert main(command) == 1
    assert 'missing="fill"' in capsys.readouterr().err
    assert main([*command, "--missing", "fill"]) == 0
    assert np.count_nonzero(zarr.open_array(tmp_path / "copy")[...]) == 56
