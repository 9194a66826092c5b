"""The private interfaces of Zarr, fsspec and s3fs that dcgemm uses. A test here fails when one changes."""

import ast
import asyncio
import json
import shutil
import uuid
from pathlib import Path

import fsspec
import pytest
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.experimental.cache_store import CacheStore
from zarr.storage import FsspecStore, MemoryStore, StorePath, WrapperStore

import dcgemm
from dcgemm.io.storage import fsspec_internals
from dcgemm.io.zarr import internals
from tests.io.servers import s3_server

PACKAGE = Path(dcgemm.__file__).parent
PRIVATE_MODULES = "zarr.core", "zarr.experimental", "zarr.storage._", "zarr.codecs._", "s3fs.core"


def modules_with(test):
    trees = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
    return {file for file, tree in trees.items() if any(map(test, ast.walk(tree)))}


def test_one_module_uses_zarrs_private_interfaces():
    def is_private(node):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            return text.startswith(PRIVATE_MODULES) or ".metadata.encode_" in text or "store._" in text
        names = [
            getattr(node, "module", None),
            *(alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)),
        ]
        return any(name.startswith(PRIVATE_MODULES) for name in filter(None, names))

    assert modules_with(is_private) == {Path(internals.__file__)}


def test_one_module_uses_fsspecs_private_methods():
    def is_private(node):
        is_of_fs = isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] == "fs"
        return is_of_fs and node.attr.startswith("_")

    assert modules_with(is_private) == {Path(fsspec_internals.__file__)}


# Zarr


def test_run_uses_the_loop_on_which_zarr_calls_a_store():
    loops = set()

    class Noting(WrapperStore):
        async def set(self, key, value):
            loops.add(asyncio.get_running_loop())

    async def own_loop():
        return asyncio.get_running_loop()

    zarr.create_array(Noting(MemoryStore()), shape=1, dtype="f4")
    assert loops == {internals.run(own_loop())}


def test_wrapped_store_and_is_cache():
    inner = MemoryStore()
    wrappers = WrapperStore(inner), CacheStore(inner, cache_store=MemoryStore())
    assert all(internals.wrapped_store(store) is inner for store in wrappers)
    assert [internals.is_cache(store) for store in wrappers] == [False, True]


@pytest.mark.parametrize(("version", "key", "chunk"), [(2, ".zarray", "1.0"), (3, "zarr.json", "c/1/0")])
def test_encode_chunk_key_and_encode_metadata(version, key, chunk):
    array = zarr.create_array(keys := {}, shape=(2, 1), chunks=(1, 1), dtype="f4", zarr_format=version)
    array[1] = 1
    assert internals.encode_chunk_key(array, (1, 0)) == chunk
    assert chunk in keys
    assert json.loads(internals.encode_metadata(array, key)) == json.loads(keys[key].to_bytes())


def test_with_store_writes_no_metadata_and_every_chunk():
    array = zarr.create_array({}, shape=2, chunks=(1,), dtype="f4")
    internals.with_store(array, StorePath(MemoryStore(keys := {}), "x"))[...] = 0
    assert keys.keys() == {"x/c/0", "x/c/1"}


def test_set_handle_attribute_is_stored_only_with_the_next_attribute():
    array = zarr.create_array(store := MemoryStore(), shape=1, dtype="f4")
    internals.set_handle_attribute(array, "first", 1)
    assert dict(zarr.open_array(store).attrs) == {}
    array.attrs["second"] = 2
    assert dict(zarr.open_array(store).attrs) == {"first": 1, "second": 2}


# fsspec and s3fs


@pytest.mark.parametrize(
    "chain", ["", "simplecache::", "filecache::", "blockcache::", "filecache::simplecache::"]
)
def test_layers_look_through_caches(chain):
    store = FsspecStore.from_url(f"{chain}memory://x/y")
    fs, path = fsspec_internals.layers(store.fs, store.path)[-1]
    assert (fs.protocol, type(fs).__name__, path) == ("memory", "MemoryFileSystem", "/x/y")


def test_layers_look_through_dir_but_not_through_a_cache_that_decompresses():
    memory = fsspec.filesystem("memory")
    below = AsyncFileSystemWrapper(fsspec.filesystem("dir", path="/x", fs=memory))
    assert fsspec_internals.layers(below, "y")[-1] == (memory, "/x/y")
    unpacking = fsspec.filesystem("simplecache", fs=memory, compression="gzip")
    assert fsspec_internals.layers(unpacking, "y")[-1][0] is unpacking


def test_local_archive(tmp_path):
    (tmp_path / "x").mkdir()
    file = shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x")
    assert fsspec_internals.local_archive(fsspec.filesystem("zip", fo=file)) == file
    assert fsspec_internals.local_archive(fsspec.filesystem("memory")) is None


def test_find_and_rm_file_take_no_name_for_a_pattern():
    root = f"/{uuid.uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{root}/1/x": b"1", f"{root}/[1]/x": b"22"})
    fs = FsspecStore.from_url("memory://").fs
    found = internals.run(fsspec_internals.find(fs, f"{root}/[1]"))
    assert {path: facts["size"] for path, facts in found.items()} == {f"{root}/[1]/x": 2}
    internals.run(fsspec_internals.delete_file(fs, f"{root}/[1]/x"))
    assert list(internals.run(fsspec_internals.find(fs, root))) == [f"{root}/1/x"]


def test_call_s3_adds_the_file_systems_settings_and_keeps_the_servers_error_code():
    with s3_server("moto") as s3:
        bucket = s3.new_bucket()
        s3.requester_pays = True
        fs = FsspecStore.from_url(bucket, s3.options | {"requester_pays": True}).fs
        with pytest.raises(FileNotFoundError) as caught:
            internals.run(fsspec_internals.call_s3(fs, "get_object", Bucket=bucket[5:], Key="absent"))
    assert caught.value.__cause__.response["Error"]["Code"] == "NoSuchKey"
