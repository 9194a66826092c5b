"""Plain file access for local stores. It is faster than Zarr's, and reuses buffers."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from dcgemm.core.arrays import BYTE, Array, Bytes
from dcgemm.io.context import IOContext


def read(path: Path, span: slice, context: IOContext) -> Array | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start, stop, _ = span.indices(os.fstat(file.fileno()).st_size)
            data, done = context.buffer("stored", (max(stop - start, 0),), BYTE), 0
            file.seek(start)
            while count := file.readinto(data[done:].data):  # one call stops at 2 GiB
                done += count
            return data[:done]
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):  # data that is elsewhere, as in git-annex, is not absent
            raise
        return None


def write(path: Path, parts: Sequence[Bytes], via: Path, durable: bool) -> None:
    """Whole or not at all. It is first written in `via`, so whoever removes that folder ends such writes."""
    unfinished = via / f"{uuid.uuid4().hex}.partial"
    try:
        with unfinished.open("wb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(unfinished, path, durable)
    except BaseException:
        unfinished.unlink(missing_ok=True)
        raise


def move(source: Path, path: Path, durable: bool) -> None:
    if not path.parent.is_dir() and source.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    source.replace(path)
    if durable and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def create(path: Path, data: bytes) -> None:
    """Of several processes that try at once, exactly one makes the file. It may be seen half written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), path.open("xb", buffering=0) as file:
        try:
            file.write(data)
        except BaseException:
            path.unlink()
            raise


def walk(folder: str | Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """The key and entry of each file below a folder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry


def remove_folder(path: Path) -> None:
    # Moved first, so that a late writer cannot add to it.
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f"{path.name}-{uuid.uuid4().hex[:8]}")))
