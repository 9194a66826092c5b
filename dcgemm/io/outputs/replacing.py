"""Decides what may stand where a new output goes, and which keys of an old array are removed.

Zarr's own `overwrite` wipes the folder, whatever is in it.
"""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.checkpoint.lease import RUN_FOLDER, Lease
from dcgemm.io.checkpoint.marker import MARKER
from dcgemm.io.storage.deletion import delete_if_empty
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.groups import node_type
from dcgemm.io.zarr.metadata import is_chunk_key, stored_array

APPLIED = "dcgemm.json"
"""The key under which an array lists the named updates that it has had."""

_METADATA = "zarr.json", ".zarray", ".zattrs", APPLIED
_NEW_CHUNK = re.compile(r"c(/\d+)*")  # the new array would take these for its own
_UNFINISHED_WRITE = re.compile(r"(c|\d+)([./]\d+)*\.[0-9a-f]{32}\.partial")  # of Zarr's


def holds_array(location: Location) -> bool:
    """Tell whether an array is there, and raise if there is anything that is never replaced."""
    if location.folder and location.folder.exists() and not location.folder.is_dir():
        raise OutputExistsError(f"out: {location} is a file, and is never replaced. Choose another path")
    kind = node_type(location)
    if kind == "group":
        raise OutputExistsError(
            f"out: {location} is a Zarr group. Name an array in it, such as {location}/product"
        )
    if kind != "array" and not location.exists(MARKER) and set(location.list_names()) - {RUN_FOLDER}:
        raise OutputExistsError(f"out: {location} holds files that are not a Zarr array. Choose another path")
    return kind == "array"


def delete_array(lease: Lease, rewritten: Callable[[str], bool], member: str = "") -> None:
    """Delete the metadata and then the chunks of the leased array, or of a `member` of the leased group.

    Other files stay, and of a link only the link goes. Chunks that will be `rewritten` may stay as well.
    """
    location, prefix = (lease.location.child(member), f"{member}/") if member else (lease.location, "")
    root = location.folder
    if member and root and root.is_symlink():
        lease.delete([member])
        return
    is_old_chunk = _chunk_test(location)
    lease.delete([prefix + key for key in _METADATA if location.exists(key)])
    stale = [
        key
        for key in location.list_keys()
        if _NEW_CHUNK.fullmatch(key) or _UNFINISHED_WRITE.fullmatch(key) or is_old_chunk(key)
    ]
    # No lease can stop a deletion that is on its way to an object store, so few are sent.
    lease.delete([prefix + key for key in stale if root or not rewritten(key)])
    if root:  # an array with fewer axes needs these folders' names for files
        emptied = {parent for key in stale for parent in (root / key).parents if root in parent.parents}
        never_filled = (Path(folder) for folder, _, _ in os.walk(root / "c") if not (root / "c").is_symlink())
        delete_if_empty({*emptied, *never_filled})


def _chunk_test(location: Location) -> Callable[[str], bool]:
    """Make a test for the keys of the stored array's chunks. None passes if its metadata cannot be read."""
    with contextlib.suppress(InputValueError):
        if (array := stored_array("out", location)) is not None:
            return lambda key: is_chunk_key(array, key)
    return lambda key: False
