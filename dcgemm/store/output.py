"""Where a result goes: into memory, into a new Zarr array, or into one of the caller's."""

import contextlib
import functools
import math
import os
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import zarr

from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.options import Options
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Shape
from dcgemm.store.coordinates import Coordinates, check_fits_group, encode_coordinates, write_coordinates
from dcgemm.store.groups import check_surroundings, enclosing_groups, ensure_groups, refresh_consolidated
from dcgemm.store.location import Location, overlap, storage_errors
from dcgemm.store.marker import ATTRIBUTE, FORMAT, RUN_FOLDER, begin_run
from dcgemm.store.metadata import Json, check_current, describe_array, metadata_document, relocated
from dcgemm.store.replacing import check_vacant, delete_array
from dcgemm.store.sink import ArraySink, Sink, memory_layout
from dcgemm.store.zarr_sink import ZarrSink


@dataclass(frozen=True)
class Contents:
    """What an output is to hold."""

    shape: Shape
    dtype: DType
    dims: tuple[str, ...] | None
    coordinates: Coordinates
    provenance: Json


class Output(Protocol):
    """`chunks` is the planner's choice, which counts only where neither the caller nor the array has one."""

    @property
    def location(self) -> Location | None: ...

    @property
    def axis_prefix(self) -> str:
        """For axes without a name. Arrays in one group must not give one name to axes of two lengths."""

    def check(self, contents: Contents) -> None:
        """Raise if it cannot take these contents. Changes nothing."""

    def held_bytes(self, contents: Contents) -> int:
        """What the result adds to the caller's memory."""

    def layout(self, contents: Contents, chunks: Shape) -> Layout: ...

    def writing(self, contents: Contents, chunks: Shape) -> AbstractContextManager[Sink]:
        """The output counts as finished only if the block ends without an error."""

    def array(self) -> Any:
        """The finished result."""


def open_output(out: Any, options: Options) -> Output:
    if isinstance(out, str | os.PathLike):
        if not os.fspath(out).strip():
            raise InputValueError("out is an empty path")
        if os.fspath(out).endswith(".npy"):
            raise InputValueError(f"out ({out}) would be a Zarr folder, not a .npy file. Name it *.zarr")
        return NewArray(Location.parse(os.fspath(out), options.storage_options), options)
    if out is not None and not isinstance(out, zarr.Array):
        raise InputTypeError(f"out must be a path, a URL or a zarr.Array, not {type(out).__name__}")
    for name in ("chunks", "shards", "compressors", "attrs"):
        if getattr(options, name) is not None:
            raise InputValueError(f"{name} describes a new Zarr array, so it needs a path as out")
    return InMemory() if out is None else ExistingArray(out, options)


def refuse_overlap(out: Location | None, operands: Sequence[tuple[str, str]]) -> None:
    for name, place in operands:
        if out and overlap(str(out), place):
            cause = "this version cannot update in place" if name == "c" else "writing would destroy it"
            raise InputValueError(
                f"out ({out}) is, holds or lies inside {name} ({place}), and {cause}. Choose another"
            )


class InMemory:
    location, axis_prefix = None, ""

    def check(self, contents: Contents) -> None:
        """The planner checks its size."""

    def held_bytes(self, contents: Contents) -> int:
        return math.prod(contents.shape) * contents.dtype.itemsize

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        return memory_layout(contents.shape, contents.dtype)

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape) -> Iterator[Sink]:
        self._values = np.empty(contents.shape, contents.dtype)
        yield ArraySink(self._values)

    def array(self) -> Array:
        return self._values


class NewArray:
    """Its metadata is written last, so an unfinished one does not open."""

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self._options, self._run = location, options, uuid.uuid4().hex
        self._coordinates: dict[str, bytes] = {}

    @functools.cached_property
    def _groups(self) -> list[Location]:
        with storage_errors(f"out: opening {self.location}"):
            return enclosing_groups(self.location)

    @property
    def axis_prefix(self) -> str:
        return f"{self.location.name}_" if self._groups else ""

    def check(self, contents: Contents) -> None:
        with storage_errors(f"out: opening {self.location}"):
            check_surroundings(self.location)
            check_vacant(self.location, self._options.overwrite)
            for group in self._groups[:1]:
                sizes = dict(zip(contents.dims or (), contents.shape, strict=False))
                check_fits_group(group, self.location.name, sizes, contents.coordinates)
                self._coordinates = encode_coordinates(contents.coordinates)

    def held_bytes(self, contents: Contents) -> int:
        return 0

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        return self._sink(contents, chunks).layout

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape) -> Iterator[Sink]:
        sink, groups = self._sink(contents, chunks), self._groups
        document = metadata_document(sink.array)
        attributes = document["attributes"] = document.get("attributes", {})
        attributes[ATTRIBUTE] = {"format": FORMAT, **contents.provenance}
        if groups and (further := contents.coordinates.keys() - set(contents.dims or ())):
            attributes["coordinates"] = " ".join(sorted(further))  # the CF convention, which xarray follows
        with storage_errors(f"out: creating {self.location}"):
            occupied = check_vacant(
                self.location, self._options.overwrite
            )  # again: workers may have taken long
            ensure_groups(groups)
            begin_run(self.location, self._run, {"array": document})
            if occupied:
                delete_array(self.location)
                refresh_consolidated(groups)
        yield sink
        with storage_errors(f"out: finishing {self.location}"):
            sink.check()
            for group in groups[:1]:
                write_coordinates(group, self._coordinates)
            self.location.set_json("zarr.json", document)
            self.location.delete_folder(RUN_FOLDER)
            refresh_consolidated(groups)

    def array(self) -> "zarr.Array[Any]":
        return zarr.open_array(self.location.store, path=self.location.path, mode="r+")

    def _sink(self, contents: Contents, chunks: Shape) -> ZarrSink:
        template = describe_array(contents.shape, contents.dtype, chunks, contents.dims, self._options)
        return ZarrSink(relocated(template, self.location), self.location, contents.dtype, self._run)


class ExistingArray:
    """It opens all along, so an attribute says that it is unfinished."""

    axis_prefix = ""

    def __init__(self, array: "zarr.Array[Any]", options: Options) -> None:
        self._array, self._options, self._run = array, options, uuid.uuid4().hex
        self.location = Location.of(array)

    def check(self, contents: Contents) -> None:
        array, stored = self._array, np.dtype(self._array.dtype)
        if array.read_only or not array.store.supports_deletes:
            raise InputValueError(
                f"out: {self.location} is read-only or cannot replace chunks. Open it with mode='r+'"
            )
        check_current("out", array, self.location)
        if array.shape != contents.shape:
            raise InputValueError(f"out has shape {array.shape}, but the result has shape {contents.shape}")
        if stored.kind not in "fc" or not np.can_cast(contents.dtype, stored, "same_kind"):
            raise InputTypeError(f"out holds {stored.name}, which cannot hold a {contents.dtype} result")
        if self._options.dtype is not None and stored.name != contents.dtype.name:
            raise InputTypeError(f"out holds {stored.name}, but dtype asks for {contents.dtype}")

    def held_bytes(self, contents: Contents) -> int:
        return self._array.nbytes if self.location.resident else 0

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        return self._sink(contents).layout

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape) -> Iterator[Sink]:
        sink, record = self._sink(contents), {"format": FORMAT, **contents.provenance}
        with storage_errors(f"out: marking {self.location}"):
            self._record(record | {"unfinished": True})
            begin_run(self.location, self._run, {})
        yield sink
        with storage_errors(f"out: finishing {self.location}"):
            sink.check()
            self._record(record)
            self.location.delete_folder(RUN_FOLDER)

    def array(self) -> "zarr.Array[Any]":
        return self._array

    def _sink(self, contents: Contents) -> ZarrSink:
        return ZarrSink(relocated(self._array, self.location), self.location, contents.dtype, self._run)

    def _record(self, record: Json) -> None:
        with warnings.catch_warnings(action="ignore"):  # about codecs that the caller chose
            self._array.attrs[ATTRIBUTE] = record
