"""What may stand where a new output goes, and how an old array is removed.

Zarr's own `overwrite` wipes the folder, whatever is in it.
"""

import contextlib
import re

from dcgemm.errors import OutputExistsError
from dcgemm.store.groups import node_type
from dcgemm.store.location import Location
from dcgemm.store.marker import MARKER, RUN_FOLDER, read_marker

_UNFINISHED_WRITE = r"(\.[0-9a-f]{32}\.partial)?"


def check_vacant(location: Location, overwrite: bool) -> bool:
    """Whether there is an array to delete first."""
    if location.folder and location.folder.exists() and not location.folder.is_dir():
        raise OutputExistsError(f"out: {location} is a file, and is never replaced. Choose another path")
    kind, unfinished = node_type(location), read_marker(location) is not None
    if kind == "group":
        raise OutputExistsError(
            f"out: {location} is a Zarr group. Name an array in it, such as {location}/product"
        )
    if kind != "array" and not unfinished:
        if location.is_empty():
            return False
        raise OutputExistsError(f"out: {location} holds files that are not a Zarr array. Choose another path")
    if not overwrite:
        what = "a Zarr array" if kind else "an unfinished output, which this version cannot resume"
        raise OutputExistsError(
            f"out: {location} holds {what}. Choose another path, or use overwrite=True (--overwrite)"
        )
    return True


def delete_array(location: Location) -> None:
    """Delete an array's metadata, then its chunks and old partial sums. The marker and other files stay."""
    encoding = (location.get_json("zarr.json") or {}).get("chunk_key_encoding")
    numbered = location.exists(".zarray") or (isinstance(encoding, dict) and encoding.get("name") == "v2")
    first = r"(c|\d+)" if numbered else "c"
    own = re.compile(rf"{first}([./]\d+)*{_UNFINISHED_WRITE}|{re.escape(RUN_FOLDER)}/.*")
    location.delete(["zarr.json", ".zarray", ".zattrs"])
    stale = [key for key in location.list_keys() if own.fullmatch(key) and key != MARKER]
    location.delete(stale)
    if root := location.folder:  # an array with fewer axes needs these folders' names for files
        folders = {parent for key in stale for parent in (root / key).parents if root in parent.parents}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
