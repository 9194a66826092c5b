"""Finds out whether writing an output could change an operand, however the two are spelt.

Names settle most cases, and links are followed. But a mount, an alias or a store of the caller's own can
give one place two names that have nothing in common, so two arrays that look alike are put to a test.
"""

import contextlib
import functools
import itertools
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from dcgemm.io.context import IOContext
from dcgemm.io.storage.deletion import OURS
from dcgemm.io.storage.location import Location, Place, is_chunk
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.groups import members, node_type
from dcgemm.io.zarr.metadata import stored_document

_SAMPLE = 4096  # bytes of a chunk


class Written:
    """The places that writing an output touches. They are found once, as an operand may be many files."""

    def __init__(self, out: Location) -> None:
        self._out = out

    @functools.cached_property
    def _written(self) -> list[Location]:
        return _nodes(self._out) if any(self._out.names()) else []

    @functools.cached_property
    def _folders(self) -> list[str]:
        # A link to a file is replaced by a write, but a link to a folder is written through.
        return [node.url for node in self._written] + list(filter(os.path.isdir, _targets(self._written)))

    @retried
    def overlap(self, place: str) -> str | None:
        """Say in a few words how it touches the place of an operand, or return None if it does not."""
        if _nested(self._out.url, place):
            return "is, holds or lies inside"
        if not self._written:
            return None
        read = _nodes(place.location) if isinstance(place, Place) else []
        for source in itertools.chain([place], (node.url for node in read), _targets(read)):
            if any(_nested(folder, source) for folder in self._folders):
                return "shares files, through a link or a reference, with"
        return next(filter(None, itertools.starmap(_compare, itertools.product(self._written, read))), None)


def _nested(a: str, b: str) -> bool:
    """Tell whether one of two paths or URLs is or holds the other."""

    def holds(outer: Path, inner: Path) -> bool:
        # Mounts and file systems that ignore case give one folder several real paths.
        same = (os.path.exists(path) and outer.samefile(path) for path in (inner, *inner.parents))
        return inner.is_relative_to(outer) or (outer.is_absolute() and os.path.isdir(outer) and any(same))

    return holds(Path(a), Path(b)) or holds(Path(b), Path(a))


def _nodes(location: Location) -> list[Location]:
    """Return a place and, if it is a group that can be listed, its members."""
    with contextlib.suppress(PermissionError):
        if node_type(location) == "group":
            return [location, *map(location.child, members(location))]
    return [location]


def _targets(nodes: list[Location]) -> Iterator[str]:
    for node in nodes:
        with contextlib.suppress(PermissionError):  # the comparison is left
            yield from node.unwrapped().targets()


def _compare(out: Location, operand: Location) -> str | None:
    """Test whether two arrays with different names are one."""
    if (likeness := _likeness(out)) is None or likeness != _likeness(operand):
        return None
    chunk = next(filter(is_chunk, out.keys()), None)
    if chunk and not _begin_alike(out, operand, chunk):
        return None
    if _shows_a_new_key(out, operand):
        return "is another name for"
    sure = out.unwrapped().transparent and operand.unwrapped().transparent
    return None if sure or not chunk else "holds the same bytes as, and cannot be told from,"


def _likeness(location: Location) -> tuple[object, object] | None:
    """Return the part of an array's metadata that a list of references to its chunks would share."""
    with contextlib.suppress(ValueError):
        if "shape" in (document := stored_document(location) or {}):
            return document["shape"], document.get("attributes") or {}
    return None


def _begin_alike(out: Location, operand: Location, key: str) -> bool:
    def sample(location: Location) -> bytes | None:
        [data] = location.fetch([(key, slice(0, _SAMPLE))], IOContext())
        return None if data is None else data[:_SAMPLE].tobytes()  # a web server may send it all

    try:
        return sample(out) == sample(operand)
    except OSError:  # which does not show that they differ
        return True


def _shows_a_new_key(out: Location, operand: Location) -> bool:
    key = f"{OURS}-probe-{uuid.uuid4().hex}"
    try:
        out.create(key, key.encode())
        with contextlib.suppress(OSError):  # some stores refuse a key that they lack
            return operand.get(key) == key.encode()
        return False
    finally:
        out.delete([key])
