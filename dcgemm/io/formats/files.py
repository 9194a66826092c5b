"""The local files that sources read, and the patterns that name them. No file is kept open."""

import glob
import io
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dcgemm.core.arrays import Array
from dcgemm.errors import DamagedChunkError, InputNotFoundError, InputTypeError, InputValueError
from dcgemm.io.storage.files import file_stamp
from dcgemm.io.storage.location import is_url, local_path
from dcgemm.io.storage.retry import retried, storage_errors


@dataclass(frozen=True)
class InputFile:
    name: str  # of the operand
    path: str
    size: int  # when it was opened

    @classmethod
    def at(cls, name: str, path: str) -> "InputFile":
        if not os.path.isfile(path):
            raise InputNotFoundError(f"{name}: there is no file at {path}")
        return cls(name, path, os.path.getsize(path))

    def __str__(self) -> str:
        return f"{self.name}: {self.path}"

    def check(self) -> None:
        if not os.path.isfile(self.path) or os.path.getsize(self.path) != self.size:
            raise InputNotFoundError(f"{self} is missing or is another file")

    def stamp(self) -> str:
        with storage_errors(f"{self.name}: opening {self.path}"):
            return file_stamp(os.stat(self.path))

    def open(self) -> io.FileIO:
        return io.FileIO(self.path)

    def fill(self, stream: io.FileIO, offset: int, target: Array) -> None:
        stream.seek(offset)
        if stream.readinto(target.data) < target.nbytes:
            raise DamagedChunkError(f"{self} was cut short during the run")

    def head(self, most: int, offset: int = 0) -> bytes:
        """Read so many bytes, or fewer where the file ends."""
        with storage_errors(f"{self.name}: reading {self.path}"):
            return self._head(most, offset)

    @retried
    def _head(self, most: int, offset: int) -> bytes:
        with self.open() as stream:
            stream.seek(offset)
            return stream.read(most)


def is_pattern(path: str) -> bool:
    return not is_url(path) and glob.has_magic(os.path.join("", *_existing(path)[1]))


def expand(pattern: str) -> list[str]:
    """List the paths that match, by the numbers in their names. The pattern may go on into the files."""
    if not is_pattern(pattern):
        return [pattern]
    folder, parts = _existing(pattern)
    end = max(at for at, part in enumerate(parts, 1) if glob.has_magic(part))
    if not (found := glob.glob(os.path.join(*parts[:end]), root_dir=folder)):
        raise InputNotFoundError(f"nothing matches {pattern}")
    return [os.path.join(folder, path, *parts[end:]) for path in sorted(found, key=_by_numbers)]


def _existing(path: str) -> tuple[Path, tuple[str, ...]]:
    """Split a path after its last part that exists, since brackets in those are no pattern."""
    whole = Path(local_path(path))
    known = next(part for part in (whole, *whole.parents) if os.path.lexists(part))
    return known, whole.relative_to(known).parts


def local_files(given: Any) -> list[str]:
    """Resolve a path, a pattern, or several of either."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    paths: list[str] = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InputTypeError(f"expected a path, a pattern or a list of them, not {item!r:.60}")
        if is_url(os.fspath(item)):
            raise InputValueError("raw files and recordings must be on a file system, and not at a URL")
        paths += map(local_path, expand(os.fspath(item)))
    if not paths:
        raise InputValueError("the list of files is empty")
    [(path, count)] = Counter(paths).most_common(1)
    if count > 1:
        raise InputValueError(f"{path} is listed {count} times")
    return paths


def _by_numbers(path: str) -> list[Any]:
    return [[int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path))], path]
