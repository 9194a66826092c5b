"""Turns Zarr arrays and their paths into sources, and says what is wrong with those that are not usable."""

from dataclasses import replace
from typing import Any

import zarr

from dcgemm.core.options import Options
from dcgemm.errors import InputNotFoundError, InputTypeError, InputValueError
from dcgemm.io.checkpoint.marker import MARKER
from dcgemm.io.checkpoint.provenance import record_in
from dcgemm.io.storage.kinds import locate_in_zip
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.groups import members, node_type
from dcgemm.io.zarr.keys import check_chunk_keys
from dcgemm.io.zarr.metadata import (
    Json,
    check_codecs,
    check_current,
    is_packed,
    metadata_document,
    stored_array,
    stored_attributes,
)
from dcgemm.io.zarr.source import ZarrSource

ZarrArray = zarr.Array
ZarrGroup = zarr.Group


def open_at(name: str, location: Location, options: Options, out: Location | None) -> ZarrSource:
    array = find_array(name, location)
    return _source(name, array, location, dict(array.attrs), options, out)


def locate_input(name: str, path: str, options: Options) -> Location:
    """Find the place that a path or URL names, which may be a zipped Zarr store or lie inside one."""
    location = Location.parse(path, options.storage_options)
    with storage_errors(f"{name}: opening {location}"):
        return (location.folder and locate_in_zip(location.folder)) or location


def open_zarr(name: str, array: "zarr.Array[Any]", options: Options, out: Location | None) -> ZarrSource:
    location = Location.of(array)
    check_current(name, metadata_document(array), location)
    with storage_errors(f"{name}: opening {location}"):
        check_chunk_keys(name, array, location)
        return _source(name, array, location, stored_attributes(location), options, out)


def _source(
    name: str,
    array: "zarr.Array[Any]",
    location: Location,
    attributes: Json,
    options: Options,
    out: Location | None,
) -> ZarrSource:
    if is_unfinished(attributes) and str(location) != str(out):
        raise _never_finished(name, location)
    source = ZarrSource.at(name, array, location, options)
    # In Zarr v2, xarray keeps the marker for no data as the fill value. Zero is also Zarr's default there.
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and source.dtype.kind in "iufc":
        fill = array.metadata.fill_value
        attributes = {"_FillValue": fill if fill or is_packed(attributes) else None} | attributes
    return replace(source, attributes=attributes)


def _never_finished(name: str, location: Location) -> InputValueError:
    return InputValueError(
        f"{name}: {location} is an output that was never finished. Repeat the call that began it"
    )


def location_behind(wrapper: Any) -> Location | None:
    """Where a Zarr array is stored, looking through the layers that xarray wraps it in."""
    while type(wrapper).__module__.startswith("xarray"):
        wrapper = wrapper.get_array() if hasattr(wrapper, "get_array") else getattr(wrapper, "array", None)
    return Location.of(wrapper) if isinstance(wrapper, zarr.Array) else None


def check_origin(name: str, location: Location) -> None:
    """Raise if the array from which a lazy operand reads is unfinished, or would be misread."""
    with storage_errors(f"{name}: opening {location}"):
        if is_unfinished(stored_attributes(location)):
            raise _never_finished(name, location)
        if (array := stored_array(name, location)) is not None:
            check_chunk_keys(name, array, location)


def is_unfinished(attributes: Json) -> bool:
    return bool(record_in(attributes).get("unfinished"))


def find_array(name: str, location: Location) -> "zarr.Array[Any]":
    with storage_errors(f"{name}: opening {location}"):
        if (array := stored_array(name, location)) is not None:
            check_codecs(name, location, metadata_document(array))
            check_chunk_keys(name, array, location)
            return array
        if node_type(location) == "group":
            arrays = [key for key, known in members(location).items() if known.get("node_type") == "array"]
            raise InputTypeError(
                f"{name}: {location} is a Zarr group. Name one of its arrays: {', '.join(arrays) or 'none'}"
            )
        if location.exists(MARKER):
            raise _never_finished(name, location)
        remedy = ". If that is a zip file, download it" * (
            not location.folder and location.name.endswith(".zip")
        )
        raise InputNotFoundError(f"{name}: there is no Zarr array or .npy file at {location}{remedy}")
