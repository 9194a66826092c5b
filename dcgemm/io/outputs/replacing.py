"""What may stand where a new output goes, and how an old array is removed.

Zarr's own `overwrite` wipes the folder, whatever is in it.
"""

import contextlib
import re
from collections.abc import Callable

from dcgemm.errors import OutputExistsError
from dcgemm.io.checkpoint.lease import RUN_FOLDER, Lease, read_document
from dcgemm.io.checkpoint.marker import MARKER
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.groups import node_type

_UNFINISHED_WRITE = r"(\.[0-9a-f]{32}\.partial)?"


def holds_array(location: Location) -> bool:
    """Raises if it holds anything that is never replaced."""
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
    """Delete an array's metadata, then its chunks. Other files stay. It may be a `member` of the output."""
    location, prefix = (lease.location.child(member), f"{member}/") if member else (lease.location, "")
    encoding = read_document(location, "zarr.json").get("chunk_key_encoding")
    numbered = location.exists(".zarray") or (isinstance(encoding, dict) and encoding.get("name") == "v2")
    first = r"(c|\d+)" if numbered else "c"
    own = re.compile(rf"{first}([./]\d+)*{_UNFINISHED_WRITE}")
    lease.delete([prefix + key for key in ("zarr.json", ".zarray", ".zattrs") if location.exists(key)])
    stale = [key for key in location.list_keys() if own.fullmatch(key)]
    # No lease can stop a deletion that is on its way to an object store, so few are sent.
    lease.delete([prefix + key for key in stale if location.folder or not rewritten(key)])
    if root := location.folder:  # an array with fewer axes needs these folders' names for files
        folders = {parent for key in stale for parent in (root / key).parents if root in parent.parents}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
