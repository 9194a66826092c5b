"""One module deletes, and only what is known to be dcgemm's or the replaced array's."""

import ast
import uuid
from pathlib import Path

import pytest
import zarr
from zarr.storage import MemoryStore, WrapperStore

import dcgemm
from dcgemm.io.storage import deletion
from dcgemm.io.storage.location import Location
from tests.oracle import assert_product, raises, random, snapshot, stored

A = random((8, 8))

DELETING = {
    "unlink",
    "rmdir",
    "rmtree",
    "removedirs",
    "rm",
    "_rm",
    "rm_file",
    "delete_dir",
    "delete_object",
    "delete_objects",
}


def deletes(node):
    if isinstance(node, ast.Attribute) and ast.unparse(node) == "fsspec_internals.delete_file":
        return True
    if isinstance(node, ast.Attribute):
        return node.attr in DELETING or ast.unparse(node).endswith(
            ("os.remove", "store.delete", "store.clear")
        )
    if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("zarr."):  # which wipes the folder
        return any(ast.unparse(given) in ("overwrite=True", "mode='w'") for given in node.keywords)
    return isinstance(node, ast.Constant) and node.value in DELETING


def test_no_other_module_deletes():
    files = Path(dcgemm.__file__).parent.rglob("*.py")
    deleting = {file for file in files if any(map(deletes, ast.walk(ast.parse(file.read_text()))))}
    assert deleting == {Path(deletion.__file__)}


def test_only_a_folder_of_ours_is_deleted_whole_and_no_link_in_it_is_followed(tmp_path):
    stored(tmp_path / "theirs", A)
    before = snapshot(tmp_path)
    (tmp_path / ".dcgemm-scratch-1").mkdir()
    (tmp_path / ".dcgemm-scratch-1/link").symlink_to(tmp_path / "theirs")
    (tmp_path / ".dcgemm-scratch-2").symlink_to(tmp_path / "theirs")
    folder = Location.parse(str(tmp_path), None)
    with pytest.raises(AssertionError, match="never deleted whole"):
        folder.child("theirs").delete_all()
    for number in range(3):
        folder.child(f".dcgemm-scratch-{number}").delete_all()
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("storage", "theirs"),
    [
        ({"zarr_format": 2}, ["2024", "1.5", "0.0.0", "7/0"]),
        ({"chunk_key_encoding": {"name": "v2"}}, ["2024", "9.9"]),
        ({"chunk_key_encoding": {"name": "default", "separator": "."}}, ["c.1", "0.0"]),
        ({}, ["c.1", "0.0", "c.bak/0/0"]),
    ],
    ids=str,
)
def test_overwrite_spares_files_that_only_look_like_chunks(out, storage, theirs):
    stored(out, A, chunks=(4, 4), **storage)
    for name in theirs:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    dcgemm.gemm(A, A, out, overwrite=True)
    assert {name for name, data in snapshot(out).items() if data} == {"zarr.json", "c/0/0", *theirs}


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_name_is_not_a_pattern(tmp_path, scheme):
    root = f"{scheme}{tmp_path}/{uuid.uuid4().hex}"
    neighbour = stored(f"{root}/C1.zarr", A, chunks=(4, 4))
    for name in ("C[1].zarr", "C?.zarr", "C*.zarr"):
        stored(f"{root}/{name}", 2 * A, chunks=(4, 4))
        assert_product(dcgemm.gemm(f"{root}/{name}", A), 2 * A, A)
        assert_product(dcgemm.gemm(neighbour, A, f"{root}/{name}", overwrite=True), A, A)
        assert dcgemm.gemm(neighbour, A, f"{root}/{name}").report.tasks == 0
    assert (zarr.open_array(f"{root}/C1.zarr", mode="r")[...] == A).all()


class Deaf(WrapperStore):
    async def delete(self, key):
        if not key.endswith("run.json"):
            await super().delete(key)


def test_a_deletion_that_a_store_passes_over_is_an_error():
    with raises(OSError, "out: .*did not delete .dcgemm/run.json"):
        dcgemm.gemm(A, A, stored(Deaf(MemoryStore()), A))
