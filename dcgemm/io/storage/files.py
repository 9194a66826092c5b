"""A folder on a file system. Plain file access is faster than Zarr's, and reuses buffers."""

import contextlib
import functools
import io
import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from zarr.storage import LocalStore

from dcgemm.core.arrays import BYTE, Array, Bytes
from dcgemm.io.context import IOContext
from dcgemm.io.storage.deletion import delete_file
from dcgemm.io.storage.location import Location, Request, Stamps, is_chunk, local_path
from dcgemm.io.storage.retry import retried

_METADATA = "zarr.json", ".zarray", ".zattrs"
_MOST_LINKS = 40  # in a row, as Linux allows


def file_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


@dataclass(frozen=True)
class Folder(Location):
    """A fence is the folder in which values are written before they are renamed into place."""

    store: LocalStore

    fenced = transparent = True

    @functools.cached_property
    def url(self) -> str:
        return local_path(str(self.folder))

    @property
    def folder(self) -> Path:
        return self.store.root

    def child(self, name: str) -> "Folder":
        return Folder(LocalStore(self.folder / name))

    def parents(self) -> Iterator["Folder"]:
        return (Folder(LocalStore(parent)) for parent in self.folder.parents)

    def is_absent(self) -> bool:
        return not self.folder.exists()

    def targets(self) -> Iterator[str]:
        """A chain of links breaks if any of them goes, so each counts."""
        for key, entry in self.walk(lambda key, _: is_chunk(key)):
            if entry.is_symlink() and (is_chunk(key) or key in _METADATA):
                yield from itertools.islice(_chain(Path(entry.path)), _MOST_LINKS)

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps:
        for key, entry in self.walk(lambda key, _: wanted(key)):
            if wanted(key) and not entry.is_dir():
                with contextlib.suppress(FileNotFoundError):  # a link to nowhere, which a read will report
                    yield key, file_stamp(entry.stat())

    def keys(self) -> Iterator[str]:
        """A link to a folder counts as one key, so that nothing is deleted through it."""
        entries = self.walk(lambda _, entry: not entry.is_symlink())
        return (key for key, entry in entries if not entry.is_dir(follow_symlinks=False))

    def names(self) -> Iterator[str]:
        return (key for key, _ in self.walk(lambda *_: False))

    def walk(
        self, enter: Callable[[str, os.DirEntry[str]], bool], prefix: str = ""
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the key and entry of all that is in this folder, and in those that it should `enter`."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(f"{self.folder}/{prefix}") as entries,
        ):
            for entry in entries:
                yield (key := prefix + entry.name), entry
                if entry.is_dir() and enter(key, entry):
                    yield from self.walk(enter, f"{key}/")

    def fetch(self, requests: Sequence[Request], context: IOContext) -> list[Array | None]:
        assert len(requests) <= 1, "they would share one buffer"
        return [_read(f"{self.folder}/{key}", span, context) for key, span in requests]

    @retried
    def set(self, key: str, *parts: Bytes, via: str = "", durable: bool = False) -> None:
        unfinished = f"{self.folder}/{via}/{uuid.uuid4().hex}.partial"
        try:
            _write(unfinished, parts, durable)
            _rename(unfinished, f"{self.folder}/{key}", durable)
        except BaseException:
            delete_file(Path(unfinished))
            raise

    def set_fenced(
        self, key: str, parts: Sequence[Bytes], fence: str, check: Callable[[], None], durable: bool
    ) -> None:
        """It needs no `check`, since a successor removes the fence before it does anything else."""
        self.set(key, *parts, via=fence, durable=durable)

    @retried
    def create(self, key: str, data: bytes) -> None:
        """Of several processes that try at once, exactly one makes the file. It may be seen half written."""
        (path := self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), path.open("xb", buffering=0) as file:
            try:
                _write_all(file, data)
            except BaseException:
                delete_file(path)
                raise

    @retried
    def move(self, key: str, source: str) -> bool:
        # The same task, on a worker that was given up for lost, may have just moved it.
        with contextlib.suppress(FileNotFoundError):
            _rename(f"{self.folder}/{source}", f"{self.folder}/{key}", durable=True)
        return True

    def open_fence(self, fence: str) -> None:
        (self.folder / fence).mkdir()

    def close_fence(self, fence: str) -> None:
        self.child(fence).delete_all()


# Each system call gives up the GIL, and on many cores waits long to get it back. So these make few.


@retried
def _read(path: str, span: slice, context: IOContext) -> Array | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start, stop, _ = span.indices(os.fstat(file.fileno()).st_size)
            data, done = context.buffer("stored", (max(stop - start, 0),), BYTE), 0
            if start:
                file.seek(start)
            while done < data.size and (count := file.readinto(data[done:].data)):  # one call stops at 2 GiB
                done += count
            return data[:done]
    except (FileNotFoundError, NotADirectoryError):
        while not os.path.lexists(path):
            path = os.path.dirname(path) or os.curdir
        if os.path.islink(path) and not os.path.exists(path):  # as in git-annex, or on a lost volume
            raise  # data that is elsewhere is not absent
        return None


def _write(path: str, parts: Sequence[Bytes], durable: bool) -> None:
    with open(path, "wb", buffering=0) as file:
        for part in parts:
            _write_all(file, part)
        if durable:
            os.fsync(file.fileno())


def _write_all(file: io.FileIO, data: Bytes) -> None:
    left = memoryview(data).cast("B")
    while left:
        left = left[file.write(left) :]


def _chain(link: Path) -> Iterator[str]:
    while link.is_symlink():
        target = link.parent / link.readlink()
        yield str(link := Path(os.path.normpath(f"{os.path.realpath(target.parent)}/{target.name}")))


def _rename(source: str, path: str, durable: bool) -> None:
    changed = [os.path.dirname(path)]  # the folders that gain an entry
    while not os.path.isdir(changed[-1]):
        changed.append(os.path.dirname(changed[-1]) or os.curdir)
    if len(changed) > 1 and os.path.exists(source):
        os.makedirs(changed[0], exist_ok=True)
    os.replace(source, path)
    for parent in changed if durable and os.name == "posix" else ():
        folder = os.open(parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
