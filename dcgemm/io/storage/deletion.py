"""The one module that deletes. `tests/io/test_deletion.py` checks that no other does.

It deletes keys by their literal names, and raises unless each is gone. Its callers name only what dcgemm
has made, or the metadata and chunks of an array that is to be replaced, which `overlap.py` has first
told apart from every operand. No link is followed.
"""

import contextlib
import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from zarr.storage import FsspecStore

from dcgemm.io.storage import fsspec_internals
from dcgemm.io.storage.retry import AT_ONCE, request_all

if TYPE_CHECKING:
    from dcgemm.io.storage.location import Location

OURS = ".dcgemm"
"""The start of the name of every folder that may be deleted with all that is in it."""


def delete_keys(location: "Location", keys: Sequence[str], via: str = "") -> None:
    """Delete these keys, of which some may be absent.

    On a file system each is first moved into the folder `via`, if that is given, so whoever removes that
    folder ends such deletions. They then raise `FileNotFoundError`.
    """
    if root := location.folder:
        for key in keys:
            delete_file(_moved(root / key, root / via) if via else root / key)
    else:
        for start in range(0, len(keys), AT_ONCE):
            request_all(_delete_object(location, key) for key in keys[start : start + AT_ONCE])


def delete_folder(location: "Location", via: Path | None = None) -> None:
    """Delete one of dcgemm's own folders with all that is in it. `via` is as for `delete_keys`."""
    if not any(part.startswith(OURS) for part in f"{location.folder or location}".split("/")):
        raise AssertionError(f"{location} is not a folder of dcgemm's own, so it is never deleted whole")
    if not (folder := location.folder):
        delete_keys(location, location.list_keys())
        return
    # It is moved first, so that a late writer cannot add to it.
    with contextlib.suppress(*() if via else (FileNotFoundError,)):
        folder = _moved(folder, via or folder.parent)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder) if folder.is_dir() and not folder.is_symlink() else folder.unlink()


def delete_file(path: Path) -> None:
    """Delete a local file or link, which may be absent."""
    path.unlink(missing_ok=True)


def delete_if_empty(folders: Iterable[Path]) -> None:
    """Delete those of these local folders that are empty, the innermost first."""
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _moved(path: Path, into: Path) -> Path:
    """Move a file or folder, which may be absent. Its name is kept, so that a kill leaves it recognisable."""
    target = into / f"{path.name[:64]}-{uuid.uuid4().hex}"
    try:
        os.rename(path, target)
    except FileNotFoundError:
        into.stat()  # which raises if it is the folder that is missing
    return target


async def _delete_object(location: "Location", key: str) -> None:
    inner, name = location.unwrapped(), location.full(key)
    if isinstance(inner.store, FsspecStore):
        path = f"{inner.store.path}/{inner.full(key)}"
        if inner is location or glob.has_magic(path):  # a wrapper would pass it on as a pattern
            with contextlib.suppress(FileNotFoundError):
                await fsspec_internals.delete_file(inner.store.fs, path)
            return
    await location.store.delete(name)
    if await location.store.exists(name):  # a Zarr store gives no other answer
        raise PermissionError(errno.EACCES, f"the store did not delete {key}")
