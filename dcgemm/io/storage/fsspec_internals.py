"""Every use of a private method of fsspec or s3fs, or of what one file system keeps of another.

`tests/io/test_internals.py` fails, and names the function, when a release of either changes one.
"""

from typing import Any

from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.zip import ZipFileSystem


def layers(fs: Any, path: str) -> list[tuple[Any, str]]:
    """List the file systems, each with the path in it, from this one down to that which holds the bytes."""
    if isinstance(fs, AsyncFileSystemWrapper):
        return [(fs, path), *layers(fs.sync_fs, path)]
    if isinstance(fs, DirFileSystem):
        return [(fs, path), *layers(fs.fs, fs._join(path.strip("/")))]
    if isinstance(fs, CachingFileSystem) and not fs.compression:  # which would change the bytes
        return [(fs, path), *layers(fs.fs, path)]
    return [(fs, path)]


def local_archive(fs: Any) -> str | None:
    """Return the path of the zip file that a file system reads, if that is a local file."""
    is_local = isinstance(fs, ZipFileSystem) and isinstance(getattr(fs.of, "fs", None), LocalFileSystem)
    return fs.of.path if is_local and fs.mode == "r" else None


async def find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
    """Return the details of each file below a path, which is not taken for a pattern."""
    return dict(await fs._find(path, detail=True))


async def delete_file(fs: Any, path: str) -> None:
    """Delete one file. Unlike `rm`, which Zarr uses, it expands no pattern and reports a refusal."""
    await fs._rm_file(path)


async def call_s3(fs: Any, method: str, **arguments: Any) -> Any:
    """Send one request with s3fs's client and settings, which include Requester Pays and encryption."""
    return await fs._call_s3(method, **arguments)
