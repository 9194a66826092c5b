"""Coordinates beside an array in a group, where xarray looks for them."""

import importlib.util
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype

from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.groups import members, node_type
from dcgemm.io.zarr.metadata import stored_array
from dcgemm.io.zarr.source import ZarrSource

Coordinates = Mapping[str, tuple[str, Any, Any]]
"""name → (axis, values, attributes)"""


@retried
def check_fits_group(
    group: Location, member: str, sizes: Mapping[str, int], coordinates: Coordinates
) -> None:
    """Refuse what would mislabel the output, or keep xarray from opening the group."""
    if member in coordinates:
        raise OutputExistsError(f"out: {member!r} is also the name of a coordinate. Choose another name")
    if node_type(group) is None:
        return
    others = {name: known for name, known in members(group).items() if name != member}
    remedy = "Name the output's axes with dims, or choose another group"
    for name, known in others.items():
        dims, shape = known.get("dimension_names"), known.get("shape")
        for dim, length in (
            zip(dims, shape, strict=False) if isinstance(dims, list) and isinstance(shape, list) else ()
        ):
            if isinstance(dim, str) and sizes.get(dim, length) != length:
                raise OutputExistsError(
                    f"out: {name!r} in {group} has an axis {dim!r} of another length. {remedy}"
                )
    for name, (axis, values, _) in coordinates.items():
        is_taken = name in others or group.exists(f"{name}/zarr.json")
        if is_taken and not _holds_coordinate(group, name, axis, values):
            raise OutputExistsError(f"out: {group} already has a different {name!r}. {remedy}")


def _holds_coordinate(group: Location, name: str, axis: str, values: Any) -> bool:
    import xarray  # the caller has it, or there would be no coordinates

    try:
        return bool(_decoded(group, name, 3).equals(xarray.Variable(axis, np.asarray(values))))
    except (ValueError, TypeError, LookupError):
        return False


def stored_coordinates(source: ZarrSource) -> Coordinates:
    """Read the coordinates of one axis each that an array has in its group."""
    group, found = next(source.location.parents(), None), {}
    sizes = {dim: n for dim, n in zip(source.dimension_names, source.array.shape, strict=True) if dim}
    if not sizes or group is None or node_type(group) != "group":
        return {}
    for name in (*sizes, *str(source.attributes.get("coordinates", "")).split()):
        if "/" in name or not name.strip(".") or node_type(place := group.child(name)) != "array":
            continue
        if not importlib.util.find_spec("xarray"):
            raise InputValueError(f"{source.name} has the coordinate {place}. Install xarray, which reads it")
        array = stored_array(source.name, place)
        if array is None or array.ndim != 1:
            continue
        try:
            variable = _decoded(group, name, array.metadata.zarr_format)
        except (ValueError, TypeError, LookupError) as error:
            raise InputValueError(f"{source.name}: its coordinate {place} cannot be read: {error}") from None
        if sizes.get(axis := variable.dims[0]) == variable.size:
            found[name] = axis, variable.values, variable.attrs
    return found


def _decoded(group: Location, name: str, zarr_format: Any) -> Any:
    """Open a copy of it that is alone in a group, since xarray fails on any member that is unreadable."""
    import xarray

    keys = [f"{name}/{key}" for key in group.child(name).list_keys()]
    copies = (default_buffer_prototype().buffer.from_bytes(data or b"") for data in group.get_many(keys))
    alone = zarr.storage.MemoryStore(dict(zip(keys, copies, strict=True)))
    zarr.create_group(alone, zarr_format=zarr_format)
    return xarray.open_zarr(alone, consolidated=False, chunks=None, zarr_format=zarr_format)[name].variable


def encode_coordinates(coordinates: Coordinates) -> dict[str, bytes]:
    """Their keys and values in a group. Done before the run, since it can fail."""
    if not coordinates:
        return {}
    import xarray

    documents: dict[str, Any] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # that strings are not in the v3 standard yet
            store = zarr.storage.MemoryStore(documents)
            xarray.Dataset(coords=coordinates).to_zarr(store, zarr_format=3, consolidated=False)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputValueError(
            f"the coordinates {', '.join(coordinates)} cannot all be stored in Zarr: {error}. "
            "Drop those that cannot"
        ) from None
    return {key: value.to_bytes() for key, value in documents.items() if key != "zarr.json"}


def write_coordinates(group: Location, encoded: Mapping[str, bytes]) -> None:
    """Those that the group has already were found equal, and stay as they are."""
    names = {key.partition("/")[0] for key in encoded}
    new = {name for name in names if node_type(group.child(name)) is None}
    for key in sorted(encoded):  # each one's chunks before its metadata
        if key.partition("/")[0] in new:
            group.set(key, encoded[key])
