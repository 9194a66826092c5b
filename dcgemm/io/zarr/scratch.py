"""Temporary Zarr arrays."""

import contextlib
import json
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import zarr
from zarr.codecs import Crc32cCodec

from dcgemm.core.arrays import Array, DType
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, index, shape_of, whole
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.groups import beside
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.io.zarr.units import UnitFormat


def scratch_location(out: Location | None, options: Options, lasting: bool = False) -> Location:
    """Choose a place beside the output by default, which workers must be able to reach anyway.

    A `lasting` one is the same for each run with that output.
    """
    folder = beside(out) if out and not out.resident and not options.scratch else None
    folder = folder or Location.parse(options.scratch or tempfile.gettempdir(), options.storage_options)
    return folder.child(
        f".dcgemm-work-{digest(str(out))}" if lasting else f".dcgemm-scratch-{uuid.uuid4().hex}"
    )


def describe_scratch(name: str, location: Location, shape: Shape, dtype: DType, chunks: Shape) -> ZarrSource:
    """An array that does not exist yet."""
    template = zarr.create_array(
        {}, shape=shape, dtype=dtype, chunks=chunks, compressors=Crc32cCodec(), zarr_format=3
    )
    return ZarrSource.at(name, template, location, Options(missing="error"))


@dataclass(frozen=True)
class StoreTarget:
    """What a Dask operand's chunks are written to."""

    format: UnitFormat

    def write(self, unit: Region, values: Array) -> None:
        location, buffer = self.format.location, self.format.blank(unit, IOContext())
        buffer[index(whole(shape_of(unit)))] = values
        with storage_errors(f"staging in {location}"):
            location.set(self.format.key(unit), *self.format.encode(unit, buffer))


@contextlib.contextmanager
def created(source: ZarrSource) -> Iterator[StoreTarget]:
    try:
        with storage_errors(f"{source.name}: staging in {source.location}"):
            source.location.create("zarr.json", json.dumps(source.document).encode())
        yield StoreTarget(UnitFormat(source.array, source.location, source.dtype))
    finally:
        with storage_errors(f"{source.name}: removing {source.location}"):
            source.location.delete_all()
