"""Describes a stored array."""

import contextlib
import math
from typing import Any

import zarr

from dcgemm.core.options import Options
from dcgemm.core.region import size_of
from dcgemm.io.checkpoint.journal import Journal, covering
from dcgemm.io.checkpoint.keeper import owner
from dcgemm.io.checkpoint.marker import Marker, read_marker
from dcgemm.io.checkpoint.provenance import record_in
from dcgemm.io.formats.csr import is_sparse, open_group
from dcgemm.io.formats.hdf5_chunks import Hdf5Source
from dcgemm.io.labels import as_json, coordinates
from dcgemm.io.opening import open_file
from dcgemm.io.operand import Operand
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.metadata import codecs_of, planned_array, stored_attributes, stored_unit
from dcgemm.io.zarr.opening import find_array, locate_input
from dcgemm.io.zarr.source import ZarrSource


def describe(path: str, options: Options) -> dict[str, Any]:
    if (operand := open_file("the array", path, options)) is not None:
        return describe_operand(operand)
    location = locate_input("the array", path, options)
    with storage_errors(f"opening {location}"):
        marker, writer, record = None, None, record_in(stored_attributes(location))
        with contextlib.suppress(PermissionError):  # what S3 says of absent keys, to those who may not list
            writer = owner(location)
            marker = read_marker(location)
        if marker and marker.run == record.get("run"):
            marker = None
        planned = marker and marker.array
        sparse = not planned and is_sparse("the array", path, options)
        place = location.child("data") if sparse else location
        array = planned_array("the array", location, planned) if planned else find_array("the array", place)
        stored = ZarrSource.at("the array", array, location, options)
        codecs = codecs_of(stored.document)
        if array.shards:
            codecs = codecs[-1].get("configuration", {}).get("codecs", codecs)
        kind = f"Zarr v{stored.document['zarr_format']}"
        basics = _basics(str(location), kind, array.shape, stored.dtype)
        if sparse:
            matrix = open_group("the array", location, options)
            nbytes = sum(member.layout.shape[0] * member.dtype.itemsize for member in matrix.members)
            basics |= {"format": f"CSR in {kind}", "shape": list(matrix.shape), "bytes": nbytes}
            basics["entries"] = matrix.entries
        return basics | {
            "finished": not marker and not record.get("unfinished"),
            "progress": _progress(location, marker, array) if marker and planned else None,
            "writer": writer,
            "chunks": list(stored.layout.unit),
            "shards": array.shards and list(array.shards),
            "codecs": [codec.get("name") or codec["id"] for codec in codecs],
            "dims": list(stored.dimension_names) if any(stored.dimension_names) else None,
            "made": (marker.record if marker else record) or None,
        }


def describe_operand(operand: Operand) -> dict[str, Any]:
    layout, names = operand.stored.layout, [label.name for label in operand.labels]
    facts = _basics(str(operand.place), operand.format or "Zarr", layout.shape, operand.stored.dtype)
    more = {
        "files": len(operand.places) if operand.other_places else None,
        "chunks": list(operand.stored.chunks) if isinstance(operand.stored, Hdf5Source) else None,
        "dims": names if any(names) else None,
        "coordinates": list(coordinates(operand.labels, [*map(str, names)])),
        "attrs": as_json(operand.attrs),
    }
    return facts | {name: value for name, value in more.items() if value}


def _progress(location: Location, marker: Marker, array: "zarr.Array[Any]") -> float:
    """The share of the work that the journal claims. It is not read back."""
    claims = Journal(location, marker.run).claims(stored_unit("the array", array))
    done = sum(
        size_of(unit) * (len(partial) / marker.depth if partial else 1)
        for unit, made in claims.items()
        for partial in covering(made, lambda _: True)
    )
    return min(1.0, done / max(array.size, 1))


def _basics(place: str, kind: str, shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    size = math.prod(shape) * dtype.itemsize
    return {"path": place, "format": kind, "shape": list(shape), "dtype": dtype.name, "bytes": size}
