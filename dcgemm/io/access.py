"""Tries whether, and how fast, another process can use a store."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from dcgemm.core.options import Options
from dcgemm.core.region import whole
from dcgemm.errors import InputNotFoundError, StorageError
from dcgemm.io.checkpoint.marker import MARKER
from dcgemm.io.context import IOContext
from dcgemm.io.opening import open_path
from dcgemm.io.source import Source
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.groups import node_type

_CHUNK_BYTES = 4 << 20  # as a new output has them
_ENOUGH_BYTES, _ENOUGH_SECONDS = 32 << 20, 2.0
_MOST_SCRATCH = 256 << 20  # a worker may be busy, and near its limit
_SIGN = "sign"


@dataclass
class Access:
    """Filled in as a trial goes, so that it holds if that raises. None if not tried; rates in bytes/s."""

    can_read: bool | None = None
    read_rate: float | None = None
    can_write: bool | None = None
    write_rate: float | None = None


@dataclass(frozen=True)
class ArrayTrial:
    """Only reads, since an array may be an operand."""

    source: Source

    def run(self, found: Access) -> None:
        found.can_read = False
        self.source.check()
        if self.source.layout.scratch <= _MOST_SCRATCH:
            context, start = IOContext(), time.perf_counter()
            for _ in self.source.read(whole(self.source.layout.shape), context):
                if _enough(context.counts["bytes_read"], start):
                    break
            found.read_rate = _rate(context.counts["bytes_read"], start) or None
        found.can_read = True


@dataclass(frozen=True)
class FolderTrial:
    """In a folder that the caller has made, as it does for an output."""

    folder: Location

    def run(self, found: Access) -> None:
        found.can_read = False
        with storage_errors(f"reading {self.folder}"):
            if not self.folder.exists(_SIGN):
                raise StorageError(f"it does not see {self.folder}. Use storage that all workers share")
        found.can_read, found.can_write = True, False
        data, keys = os.urandom(_CHUNK_BYTES), list[str]()  # a file system may compress anything else
        with storage_errors(f"writing {self.folder}"), contextlib.ExitStack() as stack:
            stack.callback(self.folder.delete, keys)  # the caller may have given up, and left
            start = time.perf_counter()
            while not keys or not _enough(len(keys) * len(data), start):
                keys.append(uuid.uuid4().hex)
                self.folder.set(keys[-1], data, durable=True)
            found.write_rate = _rate(len(keys) * len(data), start)
            found.can_read, found.can_write = False, True  # until they have come back intact
            found.can_read, found.read_rate = True, self._read_back(keys, data)

    def _read_back(self, keys: list[str], data: bytes) -> float:
        with storage_errors(f"reading {self.folder}"):
            if (root := self.folder.folder) and hasattr(os, "posix_fadvise"):  # or the page cache is timed
                for key in keys:
                    with (root / key).open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            start = time.perf_counter()
            if any(self.folder.get(key) != data for key in keys):
                raise StorageError(f"{self.folder} did not give back what was written")
        return _rate(len(keys) * len(data), start)


Trial = ArrayTrial | FolderTrial


@contextlib.contextmanager
def trial_of(path: str, options: Options) -> Iterator[Trial]:
    location = Location.parse(path, options.storage_options)
    with storage_errors(f"opening {location}"):
        if location.is_absent():  # a write would make the folder and, on some servers, the bucket
            raise InputNotFoundError(f"there is no folder, bucket or array at {location}")
        is_file = location.folder and not location.folder.is_dir()
        is_array = is_file or node_type(location) == "array" or location.exists(MARKER)
    if is_array:
        yield ArrayTrial(open_path("the array", path, options).stored)
        return
    folder = location.child(f".dcgemm-doctor-{uuid.uuid4().hex}")
    try:
        with storage_errors(f"writing {folder}"):
            folder.create(_SIGN, b"dcgemm doctor")  # as a lease is made, which not every server allows
    except StorageError as error:
        with contextlib.suppress(StorageError), storage_errors(f"removing {folder}"):
            folder.delete_all()
        raise StorageError(f"{error}. To try reading alone, name an array") from None
    try:
        yield FolderTrial(folder)
    finally:
        with storage_errors(f"removing {folder}"):
            folder.delete_all()


def _enough(nbytes: int, start: float) -> bool:
    return nbytes >= _ENOUGH_BYTES or time.perf_counter() - start > _ENOUGH_SECONDS


def _rate(nbytes: int, start: float) -> float:
    return nbytes / (time.perf_counter() - start)
