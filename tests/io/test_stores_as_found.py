"""Stores as other programs leave them give the right values, or an error that names the cause."""

import contextlib
import json
import shutil

import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from obstore.store import LocalStore as ObjectFolder
from zarr.storage import ObjectStore

import dcgemm
from tests.oracle import assert_product, raises, random, snapshot, stored

A, EYE = random((4, 4), "float32"), np.eye(4, dtype="float32")


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


@pytest.mark.parametrize(("written", "declared"), [("/", None), ("/", "."), (".", "/")])
def test_chunks_under_other_keys_are_not_read_as_zeros(tmp_path, written, declared):
    keys = {"name": "v2", "separator": written}
    stored(path := tmp_path / "a", A, chunks=(2, 2), zarr_format=2, chunk_key_encoding=keys)
    edit(
        path / ".zarray",
        lambda x: x.update(dimension_separator=declared) if declared else x.pop("dimension_separator"),
    )
    for a in path, zarr.open_array(path):
        with raises(ValueError, "dimension_separator"):
            dcgemm.gemm(a, EYE)


@pytest.mark.parametrize("key", ["c", "c/1", "c/1/0"])
def test_chunks_behind_a_broken_link_are_not_absent(tmp_path, key):
    stored(path := tmp_path / "a", A, chunks=(2, 2))
    (path / key).rename(tmp_path / "moved")
    (path / key).symlink_to(tmp_path / "lost")
    with raises(OSError, "a: reading"):
        dcgemm.gemm(path, EYE)


def test_the_chunks_of_a_store_that_has_vanished_are_not_absent(tmp_path):
    present = dcgemm.open(stored(tmp_path / "a", A)).present()
    shutil.rmtree(tmp_path / "a")
    with raises(FileNotFoundError, "is missing"):
        present.all()


@pytest.mark.parametrize("inner", ["", "a"])
def test_a_zipped_store_opens_by_its_path(tmp_path, inner):
    stored(tmp_path / "store", A, chunks=(2, 2), name=inner or None)
    archive = shutil.make_archive(tmp_path / "a.zarr", "zip", tmp_path / "store")
    assert_product(dcgemm.gemm(f"{archive}/{inner}".rstrip("/"), EYE), A, EYE)


@pytest.mark.parametrize("version", [2, 3])
def test_a_codec_that_is_not_installed_is_not_called_damage(tmp_path, version):
    stored(path := tmp_path / "a", A, zarr_format=version)
    if version == 2:
        edit(path / ".zarray", lambda x: x.update(compressor={"id": "rare"}))
    else:
        edit(path / "zarr.json", lambda x: x["codecs"].append({"name": "rare"}))
    with raises(ValueError, "needs a codec that is not installed"):
        dcgemm.gemm(path, EYE)


def test_chunks_too_large_for_blosc_are_refused_before_the_run(out):
    column = np.ones((2**14, 1), "complex64")
    with raises(ValueError, "blosc compresses at most"):
        dcgemm.gemm(column, column.T, out, chunks=2**14, compressors="blosc", memory="1TiB")
    assert not out.exists()


@pytest.mark.parametrize("attributes", [{"scale_factor": 0.5}, {"add_offset": 3}])
def test_an_output_that_packs_its_values_is_refused(tmp_path, out, attributes):
    packed = stored(out, A, attributes=attributes)
    before = snapshot(tmp_path)
    for given, more in (
        (packed, {}),
        (packed, {"c": packed, "beta": 1}),
        (tmp_path / "new", {"attrs": attributes}),
    ):
        with raises(ValueError, "scale_factor or add_offset"):
            dcgemm.gemm(A, EYE, given, **more)
    assert snapshot(tmp_path) == before


def test_the_suffix_of_another_format_brings_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"a Zarr folder, not a \.nc file"):
        assert_product(dcgemm.gemm(A, EYE, tmp_path / "c.nc"), A, EYE)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_update_in_a_consolidated_group_is_applied_once(tmp_path):
    zarr.open_group(path := tmp_path / "g.zarr").create_array("c", data=0 * A)
    zarr.consolidate_metadata(path)
    early = zarr.open_group(path)["c"]
    for _ in range(2):
        dcgemm.gemm(A, EYE, c := zarr.open_group(path)["c"], c=c, beta=1, run_id="once")
        zarr.open_group(path)["c"].attrs["note"] = early.attrs["note"] = "each writes its own copy back"
    np.testing.assert_array_equal(zarr.open_array(path / "c")[...], A)


@pytest.mark.parametrize("text", ["{", "[]", '{"node_type": "array", "shape": 3, "dimension_names": 7}'])
def test_a_sibling_whose_metadata_does_not_parse_is_left_alone(tmp_path, text):
    zarr.create_group(group := tmp_path / "g.zarr")
    (group / "odd").mkdir()
    (group / "odd/zarr.json").write_text(text)
    a = xr.DataArray(A, {"x": range(4)}, ["x", "k"])
    assert_product(dcgemm.gemm(a, EYE, group / "c"), A, EYE)
    assert (group / "odd/zarr.json").read_text() == text


@pytest.mark.parametrize("kind", ["icechunk", "obstore"])
def test_an_operator_does_not_outlive_its_data(tmp_path, kind):
    if kind == "icechunk":
        repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
        store = repository.writable_session("main").store
    else:
        store = ObjectStore(ObjectFolder(tmp_path))
    operator = dcgemm.operator(a := stored(store, A, chunks=(2, 2)))
    assert_product(operator @ EYE, A, EYE)
    a[...] = 2 * A
    # Icechunk's open session does not say when it changes, so nothing of it is cached.
    with raises(RuntimeError, "has changed") if kind == "obstore" else contextlib.nullcontext():
        assert_product(operator @ EYE, 2 * A, EYE)
