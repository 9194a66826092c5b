"""The Zarr groups around an output, which xarray needs in order to open it."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Iterator, Sequence

import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.storage.deletion import OURS
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.metadata import Json, stored_document


def node_type(location: Location) -> str | None:
    """Return "array" or "group", or None for anything else, such as metadata that cannot be read."""
    try:
        return (stored_document(location) or {}).get("node_type")
    except (ValueError, PermissionError):
        return None


def members(group: Location) -> dict[str, Json]:
    """Read the metadata of each member of a group. Unlike Zarr, pass over those that cannot be read."""
    found = {}
    for name in sorted(group.list_names()):
        with contextlib.suppress(ValueError, PermissionError):
            if not name.startswith((OURS, ".z", "zarr.json")) and (
                known := stored_document(group.child(name))
            ):
                found[name] = known
    return found


def enclosing_groups(out: Location) -> list[Location]:
    """The groups that `out` is or will be in, nearest first.

    They reach to the nearest folder that is a group or is named *.zarr, and through any groups around that.
    """
    parents = list(out.parents())
    is_group = [node_type(parent) == "group" for parent in parents]
    count = next((i + 1 for i, p in enumerate(parents) if is_group[i] or p.name.endswith(".zarr")), 0)
    while count and any(is_group[count : count + 1]):
        count += 1
    return parents[:count]


def beside(out: Location) -> Location | None:
    """The nearest folder around `out` that is in no group."""
    return next(itertools.islice(out.parents(), len(enclosing_groups(out)), None), None)


def check_surroundings(out: Location) -> None:
    """Raise unless a Zarr v3 array can be made here."""
    for parent in out.parents():
        if parent.folder and parent.folder.is_file():
            raise OutputExistsError(f"out: {parent} is a file, so {out} cannot be made. Choose another path")
        if node_type(parent) == "array":
            raise OutputExistsError(f"out: {out} lies inside the Zarr array {parent}. Choose another path")
    for group in enclosing_groups(out):
        if group.exists(".zgroup"):
            raise InputValueError(
                f"out: {group} is a Zarr v2 group, in which a new v3 array would be invisible. "
                "Choose another path, or create the array there yourself and pass it as out"
            )


@retried
def ensure_groups(groups: Sequence[Location]) -> None:
    for group in reversed(groups):
        if node_type(group) is None:
            zarr.open_group(group.store_path, mode="a", zarr_format=3)


@retried
def refresh_consolidated(groups: Sequence[Location]) -> None:
    """A group that lists its members in its own metadata would otherwise show the old ones."""
    for group in groups:
        if group.get_json("zarr.json").get("consolidated_metadata"):
            group.set("zarr.json", consolidated(group))


def consolidated(group: Location) -> bytes:
    """Make a group's metadata with a list of its members, without which xarray warns.

    A member that Zarr cannot open here, as for want of a codec, keeps the entry that it had, if any.
    """
    document, nodes = group.get_json("zarr.json"), dict(_descendants(group))
    earlier = (document.pop("consolidated_metadata", None) or {}).get("metadata", {})
    opening = {f"{name}/zarr.json": node for name, node in nodes.items() if _opens(node)}
    with warnings.catch_warnings(action="ignore"):  # that consolidation is not in the v3 standard
        zarr.consolidate_metadata(store := _holding(opening | {"zarr.json": document}), zarr_format=3)
    listed = Location(store).get_json("zarr.json")["consolidated_metadata"]
    listed["metadata"] |= {
        name: earlier[name] for name in earlier if name in nodes.keys() - listed["metadata"]
    }
    return json.dumps(document | {"consolidated_metadata": listed}, indent=2).encode()


def _descendants(group: Location, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, node in members(group).items():
        yield prefix + name, node
        if node.get("node_type") == "group":
            yield from _descendants(group.child(name), f"{prefix}{name}/")


def _opens(node: Json) -> bool:
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # Zarr raises many kinds
        zarr.open(_holding({"zarr.json": node}), mode="r", zarr_format=3)
        return bool(node["zarr_format"] == 3)
    return False


def _holding(documents: Json) -> MemoryStore:
    buffer = default_buffer_prototype().buffer
    return MemoryStore({key: buffer.from_bytes(json.dumps(each).encode()) for key, each in documents.items()})
