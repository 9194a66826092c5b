"""Describes a stored array."""

import math
import os
from typing import Any

from dcgemm.spec.options import Options
from dcgemm.store.location import Location, is_url, local_path
from dcgemm.store.marker import ATTRIBUTE, read_marker
from dcgemm.store.metadata import array_from_document
from dcgemm.store.opening import find_array, is_unfinished, open_path
from dcgemm.store.zarr_source import ZarrSource


def describe(path: str, options: Options) -> dict[str, Any]:
    if not is_url(path) and os.path.isfile(local_path(path)):
        source, place = open_path("the array", path, options)
        return _basics(place, "npy", source.layout.shape, source.dtype)
    location = Location.parse(path, options.storage_options)
    planned = (read_marker(location) or {}).get("array") if not location.exists("zarr.json") else None
    array = array_from_document(planned) if planned else find_array("the array", location)
    stored = ZarrSource.at("the array", array, location, options)
    document = stored.document
    codecs = document.get("codecs") or [*(document.get("filters") or ()), document.get("compressor")]
    if array.shards:
        codecs = codecs[-1].get("configuration", {}).get("codecs", codecs)
    return _basics(str(location), f"Zarr v{document['zarr_format']}", array.shape, stored.dtype) | {
        "finished": not planned and not is_unfinished(array.attrs),
        "chunks": list(stored.layout.unit),
        "shards": array.shards and list(array.shards),
        "codecs": [codec.get("name") or codec["id"] for codec in codecs if codec],
        "dims": list(stored.dimension_names) if any(stored.dimension_names) else None,
        "made": array.attrs.get(ATTRIBUTE),
    }


def _basics(place: str, kind: str, shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    size = math.prod(shape) * dtype.itemsize
    return {"path": place, "format": kind, "shape": list(shape), "dtype": dtype.name, "bytes": size}
