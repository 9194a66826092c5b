"""Temporary Zarr arrays."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import zarr
from zarr.codecs import Crc32cCodec

from dcgemm.spec.arrays import DType
from dcgemm.spec.options import Options
from dcgemm.spec.region import Shape
from dcgemm.store.groups import beside
from dcgemm.store.location import Location, storage_errors
from dcgemm.store.zarr_source import ZarrSource


def scratch_location(out: Location | None, options: Options) -> Location:
    """By default beside the output, which workers must be able to reach anyway."""
    folder = beside(out) if out and not out.resident and not options.scratch else None
    folder = folder or Location.parse(options.scratch or tempfile.gettempdir(), options.storage_options)
    return folder.child(f".dcgemm-scratch-{uuid.uuid4().hex}")


def describe_scratch(name: str, location: Location, shape: Shape, dtype: DType, chunks: Shape) -> ZarrSource:
    """An array that does not exist yet."""
    template = zarr.create_array({}, shape=shape, dtype=dtype, chunks=chunks, compressors=Crc32cCodec())
    return ZarrSource.at(name, template, location, Options(missing="error"))


@contextlib.contextmanager
def created(source: ZarrSource) -> Iterator["zarr.Array[Any]"]:
    try:
        with storage_errors(f"{source.name}: staging in {source.location}"):
            source.location.set_json("zarr.json", source.document)
        yield source.array
    finally:
        with storage_errors(f"{source.name}: removing {source.location}"):
            source.location.delete_folder("")
