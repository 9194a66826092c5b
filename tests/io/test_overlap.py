"""Two spellings of one place are one place, and an output never destroys an operand."""

import contextlib
import functools
import http.server
import pickle
import shutil
import threading

import dask.array
import fsspec
import icechunk
import numpy as np
import obstore.store
import pytest
import scipy.sparse
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.abc.store import Store
from zarr.experimental.cache_store import CacheStore
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

import dcgemm
from dcgemm.io.storage.location import Location
from tests.mishaps import values_at
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B = random((8, 8), seed=1), random((8, 8), seed=2)

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot fence|past the cache)")


@pytest.fixture
def a(tmp_path):
    stored(tmp_path / "a[1].zarr", A, chunks=(4, 4))
    return tmp_path / "a[1].zarr"


class Subclass(LocalStore):
    pass


class Prefixed(WrapperStore):
    """Its keys lie in a folder of the store inside, so that store's name says nothing."""

    def __init__(self, store, prefix):
        super().__init__(store)
        self.prefix = prefix

    async def get(self, key, *arguments, **keywords):
        return await super().get(f"{self.prefix}/{key}", *arguments, **keywords)


def own_store(folder, only=None):
    """A store of a class that dcgemm does not know, which may know only some keys."""
    inner = LocalStore(folder)

    async def get(self, key, *arguments, **keywords):
        return await inner.get(key, *arguments, **keywords) if only is None or key in only else None

    passed_on = {name: getattr(inner, name) for name in Store.__abstractmethods__}
    return type("Own", (Store,), passed_on | {"get": get})()


def in_dirfs(path):
    fs = fsspec.filesystem("dir", path=str(path.parent), fs=fsspec.filesystem("file"))
    return FsspecStore(AsyncFileSystemWrapper(fs, asynchronous=True), path=path.name)


def linked(path):
    (link := path.with_name("link")).symlink_to(path.parent)
    return link / path.name


def references(path):
    files = {name: [str(path / name)] for name, data in snapshot(path).items() if data}
    fs = fsspec.filesystem("reference", fo=files, asynchronous=True, remote_protocol="file")
    return FsspecStore(fs, path="")


def repository(folder, virtual=None):
    config, allowed = icechunk.RepositoryConfig.default(), {}
    if virtual:
        container = icechunk.VirtualChunkContainer(
            f"file://{virtual}/", icechunk.local_filesystem_store(str(virtual))
        )
        config.set_virtual_chunk_container(container)
        allowed = {f"file://{virtual}/": None}
    storage = icechunk.local_filesystem_storage(str(folder))
    return icechunk.Repository.create(storage, config, authorize_virtual_chunk_access=allowed)


URLS = {
    "file": "file://{}/",
    "local": "local://{}",
    "dots": "{0}/../{0.name}",
    "simplecache": "simplecache::file://{}",
    "bare simplecache": "simplecache::{}",
    "filecache": "filecache::file://{}",
    "blockcache": "blockcache::file://{}",
}
STORES = {
    "obstore": lambda path: ObjectStore(obstore.store.LocalStore(path)),
    "fsspec": lambda path: FsspecStore.from_url(f"file://{path}"),
    "cached fsspec": lambda path: FsspecStore.from_url(f"simplecache::file://{path}"),
    "dir": in_dirfs,
    "wrapper": lambda path: WrapperStore(WrapperStore(ObjectStore(obstore.store.LocalStore(path)))),
    "zarr's cache": lambda path: CacheStore(LocalStore(path), cache_store=MemoryStore()),
    "subclass": Subclass,
    "own class": own_store,
}
SPELLINGS = {
    **{name: url.format for name, url in URLS.items()},
    **{name: lambda path, make=make: zarr.open_array(make(path)) for name, make in STORES.items()},
    "link": linked,
    "obstore's root": lambda path: zarr.open_array(ObjectStore(obstore.store.LocalStore()), path=str(path)),
    "prefixed": lambda path: zarr.open_array(Prefixed(LocalStore(path.parent / "other"), f"../{path.name}")),
    "dask": lambda path: dask.array.from_zarr(zarr.open_array(own_store(path))),
    "view": lambda path: dcgemm.open(zarr.open_array(own_store(path)))[:, :],
}


def assert_refused(folder, operand, out, match="would destroy it"):
    before = snapshot(folder)
    for given, options in ((out, {"overwrite": True}), (zarr.open_array(out), {})):
        with raises(ValueError, f"^out .*{match}"):
            dcgemm.gemm(operand, B, given, **options)
    assert snapshot(folder) == before


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_operand_is_not_overwritten_under_another_name(a, spelling):
    assert_refused(a, SPELLINGS[spelling](a), a)


@pytest.mark.parametrize("spelling", [*URLS, *STORES])
def test_an_operand_is_not_overwritten_through_another_name(a, spelling):
    before = snapshot(a)
    with raises(ValueError, "would destroy it"):
        dcgemm.gemm(a, B, SPELLINGS[spelling](a), overwrite=True)
    assert snapshot(a) == before


@pytest.mark.parametrize("spelling", [*URLS, *STORES])
def test_any_spelling_may_replace_another_array_and_be_updated(a, out, spelling):
    stored(out, B, chunks=(4, 4))
    dcgemm.gemm(SPELLINGS[spelling](a), B, out, overwrite=True)
    for _ in range(2):
        c = SPELLINGS[spelling](out)
        result = dcgemm.gemm(a, B, c, c=c, beta=1)
    assert_product(result, A, B, alpha=3)
    assert_product(values_at(out), A, B, alpha=3)


@pytest.mark.parametrize("spelling", ["file", "simplecache", "obstore", "wrapper"])
def test_a_copy_of_an_operand_may_be_overwritten(a, out, spelling):
    shutil.copytree(a, out)
    assert_product(dcgemm.gemm(SPELLINGS[spelling](a), B, out, overwrite=True), A, B)
    assert sorted(path.name for path in out.iterdir()) == ["c", "zarr.json"]


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache", "cached fsspec", "zarr's cache"])
def test_a_cache_does_not_outlive_its_data(a, cache):
    operand = SPELLINGS[cache](a)
    assert_product(dcgemm.gemm(operand, B), A, B)
    zarr.open_array(a)[...] = 2 * A
    assert_product(dcgemm.gemm(operand, B), 2 * A, B)


@pytest.mark.parametrize("cache", ["cached fsspec", "zarr's cache"])
def test_an_output_that_was_opened_with_a_cache_gets_a_warning_and_a_handle_without(a, cache):
    np.testing.assert_array_equal(handle := SPELLINGS[cache](a), A)
    with pytest.warns(UserWarning, match="past the cache"):
        assert_product(dcgemm.gemm(B, B, handle), B, B)


def test_a_web_server_may_serve_the_output(a):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=a.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert_refused(a, f"http://127.0.0.1:{server.server_port}/{a.name}", a, "another name")
        finally:
            server.shutdown()


@pytest.mark.parametrize("make", [references, lambda a: own_store(a, snapshot(a))], ids=["kerchunk", "own"])
def test_where_it_cannot_be_told_nothing_is_deleted(tmp_path, make):
    stored(a := tmp_path / "a", A, chunks=(4, 4))
    operand = zarr.open_array(make(a))
    assert_refused(a, operand, a, "cannot be told")
    stored(other := tmp_path / "other", B, chunks=(4, 4))
    assert_product(dcgemm.gemm(operand, B, other, overwrite=True), A, B)


def test_a_sparse_operand_is_not_overwritten_under_another_name(out):
    dcgemm.transpose(scipy.sparse.csr_array(A), out)
    before = snapshot(out)
    with raises(ValueError, "another name"):
        dcgemm.transpose(zarr.open_group(own_store(out)), out, overwrite=True)
    assert snapshot(out) == before


def test_a_place_is_pickled_without_its_store(a):
    place = Location.parse(str(a), None).place
    assert (type(copy := pickle.loads(pickle.dumps(place))), copy) == (str, str(a))


# Links


def share(part, source, copy):
    """Make `copy` like `source`, with a link in place of one part."""
    shutil.copytree(source, copy)
    shutil.rmtree(copy / part) if (copy / part).is_dir() else (copy / part).unlink()
    (copy / part).symlink_to(f"../{'../' * part.count('/')}{source.name}/{part}")


@pytest.mark.parametrize("part", ["c", "c/1", "c/1/0", "zarr.json"])
def test_an_operand_may_not_link_into_the_output(tmp_path, a, part):
    share(part, a, operand := tmp_path / "operand")
    assert_refused(tmp_path, operand, a, "through a link")


@pytest.mark.parametrize("part", ["c", "c/1"])
def test_an_output_may_not_link_to_a_folder_of_an_operand(tmp_path, a, out, part):
    share(part, a, out)
    assert_refused(tmp_path, a, out, "through a link")
    share(part, a, third := tmp_path / "third")
    assert_refused(tmp_path, third, out, "through a link")


def test_an_operand_may_not_link_to_a_link_in_the_output(tmp_path, a, out):
    share("c/1/0", a, out)
    share("c/1/0", out, operand := tmp_path / "operand")
    assert_refused(tmp_path, operand, out, "through a link")


@pytest.mark.parametrize("part", ["c/1/0", "zarr.json"])
def test_a_link_to_a_file_of_an_operand_is_only_replaced(a, out, part):
    share(part, a, out)
    before = snapshot(a)
    assert_product(dcgemm.gemm(a, B, out, overwrite=True), A, B)
    assert snapshot(a) == before


@pytest.mark.parametrize("part", ["c", "c/1"])
def test_overwriting_deletes_nothing_through_a_link(a, out, part):
    share(part, a, out)
    before = snapshot(a)
    assert_product(dcgemm.gemm(B, B, out, chunks=4, overwrite=True), B, B)
    assert snapshot(a) == before


def test_overwriting_a_sparse_result_deletes_nothing_through_a_link(tmp_path, out):
    dcgemm.transpose(scipy.sparse.csr_array(A), other := tmp_path / "other")
    share("data", other, out)
    before = snapshot(other)
    with raises(ValueError, "through a link"):
        dcgemm.transpose(other, out, overwrite=True)
    dcgemm.transpose(scipy.sparse.csr_array(B), out, overwrite=True)
    assert snapshot(other) == before
    np.testing.assert_array_equal(values_at(out / "data"), B.T.ravel())


def test_links_that_are_not_chunks_do_not_count(a, out):
    stored(out, B)
    (a / "result").symlink_to(out)
    (out / "input").symlink_to(a)
    assert_product(dcgemm.gemm(a, B, out, overwrite=True), A, B)
    assert (out / "input").is_symlink()


def test_a_zip_file_inside_the_output_is_an_operand_there(a, out):
    stored(out, B)
    file = shutil.make_archive(out / "a", "zip", a)
    with contextlib.closing(ZipStore(file)) as store:
        for operand in (f"zip::file://{file}", zarr.open_array(store, mode="r")):
            assert_refused(out, operand, out)


# Icechunk


def test_an_icechunk_array_is_an_operand_and_its_copy_may_be_overwritten(tmp_path, a):
    session = (repo := repository(tmp_path / "repo")).writable_session("main")
    uncommitted = stored(session.store, A, name="a", chunks=(4, 4))
    assert_product(dcgemm.gemm(uncommitted, B), A, B)
    session.commit("a")
    operand = zarr.open_array(repo.readonly_session("main").store, path="a", mode="r")
    assert_product(dcgemm.gemm(operand, B, a, overwrite=True), A, B)


def test_an_icechunk_array_may_not_refer_to_the_output(tmp_path):
    stored(a := tmp_path / "a", A)
    session = repository(tmp_path / "repo", virtual=a).writable_session("main")
    operand = zarr.create_array(session.store, name="a", shape=A.shape, dtype=A.dtype)
    size = (a / "c/0/0").stat().st_size
    session.store.set_virtual_ref("a/c/0/0", f"file://{a}/c/0/0", offset=0, length=size)
    assert_product(dcgemm.gemm(operand, B), A, B)
    assert_refused(a, operand, a, "a reference")


def test_an_icechunk_array_is_no_output(tmp_path):
    session = repository(tmp_path / "repo").writable_session("main")
    array = stored(session.store, A, name="a")
    for options in ({}, {"c": array, "beta": 1}):
        with raises(ValueError, "^out: .*Icechunk.*Write the result to a path"):
            dcgemm.gemm(B, B, array, **options)
    np.testing.assert_array_equal(array[...], A)
