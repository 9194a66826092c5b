"""Temporary Zarr arrays."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import zarr
from zarr.codecs import Crc32cCodec

from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.options import Options
from dcgemm.spec.region import Shape
from dcgemm.store.groups import beside
from dcgemm.store.location import Location, storage_errors
from dcgemm.store.marker import begin_run
from dcgemm.store.source import Porter
from dcgemm.store.zarr_sink import ZarrSink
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


@dataclass(frozen=True)
class StoreTarget:
    """What `dask.array.store` writes whole chunks to."""

    sink: ZarrSink

    def __setitem__(self, slices: tuple[slice, ...], values: Array) -> None:
        with self.sink.writing(tuple(range(s.start, s.stop) for s in slices), None, Porter()) as target:
            target[...] = values


@contextlib.contextmanager
def created(source: ZarrSource) -> Iterator[StoreTarget]:
    run = uuid.uuid4().hex
    try:
        with storage_errors(f"{source.name}: staging in {source.location}"):
            begin_run(source.location, run, {})
            source.location.set_json("zarr.json", source.document)
        yield StoreTarget(ZarrSink(source.array, source.location, source.dtype, run))
    finally:
        with storage_errors(f"{source.name}: removing {source.location}"):
            source.location.delete_folder("")
