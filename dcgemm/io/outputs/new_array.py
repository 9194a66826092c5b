"""An output that dcgemm creates. Its metadata is written last, so an unfinished one does not open."""

import functools
from typing import Any

import zarr

from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.units import as_attributes
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.checkpoint.journal import checksum
from dcgemm.io.checkpoint.provenance import ATTRIBUTE
from dcgemm.io.outputs.group import refuse_step_of_running_job
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.outputs.replacing import delete_array, holds_array
from dcgemm.io.outputs.run import JournalledRun
from dcgemm.io.outputs.stored import StoredOutput, refuse_packing
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.coordinates import check_fits_group, encode_coordinates, write_coordinates
from dcgemm.io.zarr.groups import check_surroundings, enclosing_groups, ensure_groups, refresh_consolidated
from dcgemm.io.zarr.metadata import Json, array_from_document, describe_array, describe_compressors, relocated
from dcgemm.io.zarr.opening import find_array
from dcgemm.io.zarr.units import UnitFormat


class NewArray(StoredOutput):
    def __init__(self, location: Location, options: Options) -> None:
        super().__init__(location, options)
        self._occupied = False
        self._coordinates: dict[str, bytes] = {}
        self._formats: dict[Shape, UnitFormat] = {}
        self._finished: zarr.Array[Any] | None = None

    @functools.cached_property
    def _groups(self) -> list[Location]:
        if self.member:
            return self.member.groups
        with storage_errors(f"out: opening {self.location}"):
            return enclosing_groups(self.location)

    @property
    def axis_prefix(self) -> str:
        return f"{self.location.name}_" if self._groups else ""

    def held_bytes(self, contents: Contents) -> int:
        return 0

    def array(self) -> Any:
        return find_array("out", self.location)

    def _begin(self, run: JournalledRun) -> None:
        ensure_groups(self._groups)
        # An earlier run with nothing to show may have been cut off while it was deleting.
        if self._occupied or (self._seen[0] and not (self._resumed and run.journal.begun())):
            self._clear(run)
            refresh_consolidated(self._groups)

    def _clear(self, run: JournalledRun) -> None:
        delete_array(run.lease, run.sink.format.is_key)

    def _publish(self, run: JournalledRun, record: Json) -> None:
        for group in self._groups[:1]:
            write_coordinates(group, self._coordinates)
        document = run.marker.array
        run.lease.put_json(
            "zarr.json", document | {"attributes": document["attributes"] | {ATTRIBUTE: record}}
        )
        refresh_consolidated(self._groups)

    def _check_fits(self, contents: Contents) -> None:
        refuse_packing(self.location, self.options.attrs or {})
        check_surroundings(self.location)
        if not self.member:
            refuse_step_of_running_job(self.location)
        self._occupied = holds_array(self.location)
        for group in self._groups[:1]:
            sizes = dict(zip(contents.dims or (), contents.shape, strict=False))
            check_fits_group(group, self.location.name, sizes, contents.coordinates)
            self._coordinates = self._coordinates or encode_coordinates(contents.coordinates)

    def _parameters(self, contents: Contents) -> Json:
        coordinates = {key: checksum(value) for key, value in self._coordinates.items()}
        return {
            "into": "a new array",
            "chunks": self.options.chunks,
            "shards": self.options.shards,
            "compressors": describe_compressors(self.options.compressors),
            "dims": contents.dims,
            "attrs": digest(self.options.attrs) if self.options.attrs else None,
            "coordinates": digest(coordinates) if coordinates else None,
        }

    def _holds(self, record: Json, contents: Contents) -> bool:
        if not self._occupied or self.options.overwrite:
            return False
        if not record:
            raise self._in_the_way("a Zarr array")
        if cause := self._why_not_the_result(record, contents):
            raise self._in_the_way(f"a Zarr array that is not the result of this call: {cause}")
        self._finished = self.array()
        return True

    def _format(self, contents: Contents, chunks: Shape) -> UnitFormat:
        if chunks not in self._formats:
            array = relocated(self._template(contents, chunks), self.location)
            self._formats[chunks] = UnitFormat(array, self.location, contents.dtype, contents.sum_type)
        return self._formats[chunks]

    def _template(self, contents: Contents, chunks: Shape) -> "zarr.Array[Any]":
        if self._finished is not None:
            return self._finished
        if self._resumed:  # its chunks stay, though this budget might choose others
            return array_from_document(self._resumed.array)
        attributes = as_attributes(contents.units) | (self.options.attrs or {})
        if self._groups and (further := contents.coordinates.keys() - set(contents.dims or ())):
            attributes["coordinates"] = " ".join(sorted(further))  # the CF convention, which xarray follows
        return describe_array(contents.shape, contents.dtype, chunks, contents.dims, attributes, self.options)
