"""Dask arrays and xarray, in and out."""

import tempfile

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dcgemm
from tests.oracle import assert_product, raises, random, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

A, B = random((13, 11), seed=1), random((11, 7), seed=2)
VOLTAGES = xr.DataArray(
    random((2, 3, 5)),
    dims=("frequency", "antenna", "time"),
    coords={
        "frequency": ("frequency", [50e6, 60e6], {"units": "Hz"}),
        "antenna": ["north", "east", "west"],
        "height": ("antenna", [1.0, 2.0, 4.0]),
        "time": np.datetime64("2017-06-21T07:26:34", "ns") + np.arange(5),
    },
)


@pytest.fixture(autouse=True)
def no_scratch_is_left(tmp_path, tmp_path_factory, monkeypatch):
    dcgemm.gemm([1], [1])  # so that the cluster's own folders are made elsewhere
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path_factory.mktemp("temporary")))
    yield
    assert not [*temporary.rglob(".dcgemm*"), *tmp_path.rglob(".dcgemm*")]


def correlate(voltages, out=None, **options):
    return dcgemm.gemm(voltages, voltages, out, op_b="C", **options)


def assert_visibilities(found):
    assert_product(found, VOLTAGES, VOLTAGES, op_b="C")
    assert found.dims == ("frequency", "antenna", "antenna_2")
    assert {name: (c.dims, c.values.tolist()) for name, c in found.coords.items()} == {
        "frequency": (("frequency",), [50e6, 60e6]),
        "antenna": (("antenna",), ["north", "east", "west"]),
        "antenna_2": (("antenna_2",), ["north", "east", "west"]),
        "height": (("antenna",), [1, 2, 4]),
        "height_2": (("antenna_2",), [1, 2, 4]),
    }
    assert found.frequency.attrs == {"units": "Hz"}


def failing(block):
    raise ZeroDivisionError("upstream")


FAILING = da.from_array(A, chunks=5).map_blocks(failing, meta=A[:0, :0])

# Dask


@pytest.mark.parametrize("out", [None, "out", "group.zarr/out"])
@pytest.mark.parametrize("chunks", [-1, (4, 3), ((1, 9, 3), (2, 0, 8, 1))], ids=str)
def test_dask_operands_may_have_any_chunks(tmp_path, chunks, out):
    a, b, c = da.from_array(A, chunks), da.from_array(B.T, 5).T, da.ones((13, 7), chunks=6, dtype="int8")
    result = dcgemm.gemm(2 * a, b, out and tmp_path / out, c=c, beta=1j)
    assert_product(result, 2 * A, B, c=np.ones((13, 7)), beta=1j)


@pytest.mark.parametrize(
    ("a", "b"), [((2, 1, 3, 4), (5, 4, 2)), ((4,), (4,)), ((3, 0), (0, 2)), ((0, 3), (3,))]
)
def test_dask_operands_follow_matmul(a, b):
    a, b = random(a, seed=1), random(b, seed=2)
    assert_product(dcgemm.gemm(da.from_array(a, 2), da.from_array(b, 3)), a, b)


def test_blocks_of_zeros_in_a_dask_operand_are_not_missing():
    assert_product(dcgemm.gemm(da.eye(13, chunks=4, dtype="float32"), A, missing="error"), np.eye(13), A)


def test_a_failing_dask_operand_is_named(tmp_path):
    with raises(RuntimeError, "a: .*upstream"):
        dcgemm.gemm(FAILING, B, tmp_path / "out")
    assert not snapshot(tmp_path)


def test_a_dask_operand_that_is_not_needed_is_not_computed(tmp_path):
    assert dcgemm.gemm(FAILING, B, tmp_path / "out", dry_run=True).plan.to_dict()["k"] == 11
    assert not snapshot(tmp_path)
    assert not dcgemm.gemm(FAILING, B, alpha=0).array.any()


def test_a_dask_operand_of_unknown_shape_is_refused():
    a = da.from_array(A)
    with raises(ValueError, "compute_chunk_sizes"):
        dcgemm.gemm(a[a[:, 0].real > 0], B)


def test_staging_spares_the_other_files_of_a_scratch_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert_product(dcgemm.gemm(da.from_array(A, 5), B, scratch=tmp_path), A, B)
    assert snapshot(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("out", [None, "out"])
@pytest.mark.parametrize(("a", "b"), [(A, B), (A[0], A[1]), (A[:0], B)], ids=["matrix", "scalar", "empty"])
def test_to_dask_is_lazy(tmp_path, a, b, out):
    lazy = dcgemm.gemm(a, b, out and tmp_path / out).to_dask()
    assert isinstance(lazy, da.Array)
    assert_product(lazy.compute(), a, b)


# xarray


@pytest.mark.parametrize("out", [None, "vis"])
@pytest.mark.parametrize("backing", ["numpy", "dask", "unloaded"])
def test_names_and_coordinates_reach_the_result(tmp_path, backing, out):
    voltages = VOLTAGES.chunk(time=2) if backing == "dask" else VOLTAGES
    if backing == "unloaded":
        VOLTAGES.to_dataset(name="v").to_zarr(tmp_path / "in", consolidated=False)
        voltages = xr.open_zarr(tmp_path / "in", chunks=None, consolidated=False).v
    found = correlate(voltages, out and tmp_path / out).to_xarray()
    assert (found.chunks is not None) == bool(out)
    assert_visibilities(found)


def test_xarray_opens_an_output_in_a_group(tmp_path):
    correlate(VOLTAGES, tmp_path / "vis.zarr/vis")
    dataset = xr.open_zarr(tmp_path / "vis.zarr", consolidated=False)
    assert list(dataset.data_vars) == ["vis"]
    assert_visibilities(dataset.vis)


def test_xarray_opens_unlabelled_outputs_of_two_shapes_in_one_group(tmp_path):
    dcgemm.gemm(A, B, tmp_path / "vis.zarr/vis")
    dcgemm.gemm(B, B, tmp_path / "vis.zarr/gram", op_a="C")
    dataset = xr.open_zarr(tmp_path / "vis.zarr", consolidated=False)
    assert_product(dataset.vis, A, B)
    assert_product(dataset.gram, B, B, op_a="C")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_output_joins_the_dataset_that_it_came_from(tmp_path):
    VOLTAGES.to_dataset(name="v").to_zarr(tmp_path / "night.zarr")
    correlate(xr.open_zarr(tmp_path / "night.zarr").v, tmp_path / "night.zarr/vis")
    dataset = xr.open_zarr(tmp_path / "night.zarr")
    assert_visibilities(dataset.vis)
    xr.testing.assert_equal(dataset.v, VOLTAGES)


def test_a_transposed_operand_and_a_vector_keep_the_right_names(tmp_path):
    result = dcgemm.gemm(VOLTAGES, VOLTAGES.height, tmp_path / "vis.zarr/beam", op_a="T")
    for beam in result.to_xarray(), xr.open_zarr(tmp_path / "vis.zarr", consolidated=False).beam:
        assert beam.dims == ("frequency", "time")
        xr.testing.assert_allclose(beam, xr.dot(VOLTAGES, VOLTAGES.height, dim="antenna"))


def test_dims_renames_axes_with_their_coordinates():
    found = correlate(VOLTAGES, dims=["f", "p", "q"]).to_xarray()
    assert found.dims == ("f", "p", "q")
    assert found.q.values.tolist() == ["north", "east", "west"]


@pytest.mark.parametrize("axis", ["time", "frequency"])
def test_disagreeing_coordinates_are_refused(tmp_path, axis):
    with raises(ValueError, f"disagree.*{axis}"):
        dcgemm.gemm(VOLTAGES, VOLTAGES.isel({axis: slice(None, None, -1)}), tmp_path / "out", op_b="C")
    assert not snapshot(tmp_path)


def test_the_coordinates_of_c_must_agree_too():
    c = correlate(VOLTAGES).to_xarray()
    assert_visibilities(correlate(VOLTAGES, alpha=0.5, c=c, beta=0.5).to_xarray())
    with raises(ValueError, "disagree.*antenna"):
        correlate(VOLTAGES, c=c.sortby("antenna"), beta=1)


@pytest.mark.parametrize("other", [VOLTAGES.sortby("antenna"), VOLTAGES[:1]], ids=["values", "length"])
def test_an_output_that_the_group_would_mislabel_is_refused(tmp_path, other):
    correlate(VOLTAGES, tmp_path / "vis.zarr/vis")
    before = snapshot(tmp_path)
    with raises(FileExistsError, "another group"):
        correlate(other, tmp_path / "vis.zarr/other")
    assert snapshot(tmp_path) == before


def test_the_output_may_not_be_the_store_behind_a_lazy_operand(tmp_path):
    dcgemm.gemm(A, B, tmp_path / "a")
    before = snapshot(tmp_path)
    with raises(ValueError, "inside a"):
        dcgemm.gemm(da.from_zarr(tmp_path / "a"), B.T, tmp_path / "a", overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_inlined_store_is_protected_too(tmp_path):
    dcgemm.gemm(A, B, tmp_path / "a")
    with raises(ValueError, "inside a"):
        dcgemm.gemm(da.from_zarr(tmp_path / "a", inline_array=True), B.T, tmp_path / "a", overwrite=True)


def test_axes_that_have_changed_places_are_refused():
    a = xr.DataArray(np.ones((2, 2, 3, 3)), dims=("time", "channel", "i", "k"))
    b = xr.DataArray(np.ones((2, 2, 3, 3)), dims=("time", "channel", "k", "j"))
    with raises(ValueError, "'channel' and 'time' in opposite order"):
        dcgemm.gemm(a, b.transpose("channel", "time", ...))
    with raises(ValueError, "'i' and 'j' in opposite order"):
        dcgemm.gemm(a, b, c=dcgemm.gemm(a, b).to_xarray().transpose(..., "j", "i"), beta=1)


def test_coordinates_that_cannot_be_stored_are_refused_before_the_run(tmp_path):
    odd = xr.DataArray(np.ones((3, 2)), {"k": range(3), "x": [object(), object()]})
    with raises(ValueError, "cannot all be stored"):
        dcgemm.gemm(np.ones((3, 3)), odd, tmp_path / "g.zarr/out")
    assert snapshot(tmp_path) == {}


def test_dask_chunks_beyond_the_budget_are_refused():
    with raises(ValueError, "chunks of 128.00 MiB"):
        dcgemm.gemm(da.ones((4096, 4096), chunks=-1), np.ones(4096), memory="64MiB")
