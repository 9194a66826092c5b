"""Decides what becomes of an output in a store, new or the caller's: is it finished, resumed or begun?"""

import contextlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.checkpoint.fingerprint import array_fingerprint
from dcgemm.io.checkpoint.keeper import LeaseKeeper
from dcgemm.io.checkpoint.lease import LEASES, RUN_FOLDER
from dcgemm.io.checkpoint.marker import Marker, read_marker
from dcgemm.io.checkpoint.provenance import FORMAT, difference, record_in
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.outputs.counted import journal_counted_chunks
from dcgemm.io.outputs.group import Member
from dcgemm.io.outputs.protocol import Contents, Leasing, Run
from dcgemm.io.outputs.run import JournalledRun, remove_journals, tidy
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.metadata import Json, is_packed, metadata_document, planned_array, stored_attributes
from dcgemm.io.zarr.opening import find_array
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.io.zarr.units import UnitFormat


class StoredOutput(ABC):
    updating = False
    run_type = JournalledRun
    member: Member | None = None  # if it is a step of a job that fills a group

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self.options = location, options
        self._resumed: Marker | None = None
        self._in_place_of_old = False  # it is a member, and its job will first remove what it finds there
        self._seen: tuple[Marker | None, Json] = None, {}

    @abstractmethod
    def _check_fits(self, contents: Contents) -> None: ...

    @abstractmethod
    def _parameters(self, contents: Contents) -> Json:
        """Its own part of the call."""

    @abstractmethod
    def _holds(self, record: Json, contents: Contents) -> bool:
        """Whether a finished array is the result. Raises if it is not, and must not be replaced."""

    @abstractmethod
    def _format(self, contents: Contents, chunks: Shape) -> UnitFormat: ...

    @abstractmethod
    def _begin(self, run: JournalledRun) -> None:
        """Make it look unfinished."""

    @abstractmethod
    def _publish(self, run: JournalledRun, record: Json) -> None:
        """Make it look finished, by one write."""

    def check(self, contents: Contents, leasing: Leasing) -> Json | None:
        member = self.member
        if member and member.is_stale:
            self._in_place_of_old = True
            return None
        if member and member.counted and not self.options.dry_run and not read_marker(self.location):
            lease, format_of = leasing(member.group.location).lease, partial(self._format, contents)
            with storage_errors(f"out: opening {self.location}"):
                call = self._call(contents)
                journal_counted_chunks(lease.within(member.name), member.counted, contents, call, format_of)
        try:
            return self._check(contents, leasing)
        except OutputExistsError:
            marker, record = self._look()
            if member and not marker and not record and member.is_whole:
                return {}  # a step that version 1 of the group's format computed without a record
            if not (member and member.may_replace(marker.record if marker else record, self._call(contents))):
                raise
            self._in_place_of_old = True
            return None

    def planned(self, contents: Contents, chunks: Shape) -> PlannedSource:
        source = ZarrSource.at("out", self._format(contents, chunks).array, self.location, self.options)
        return PlannedSource(source.dtype, source.layout)

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        units = self._format(contents, chunks)
        units.check()
        return units.layout

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape, leasing: Leasing) -> Iterator[Run]:
        keeper, name = self._leased(leasing)
        if self.member:
            self.member.begin(keeper, self._in_place_of_old, contents.coordinates.keys())
            if self._in_place_of_old:
                self._check(contents, leasing)
        units, record = self._format(contents, chunks), self._call(contents)
        marker = self._resumed
        if not marker or (marker.sums != contents.sums and not marker.copying):
            document = metadata_document(units.array)
            marker = Marker(
                secrets.token_hex(8), record, document, contents.depth, self.updating, sums=contents.sums
            )
        with storage_errors(f"out: creating {self.location}"):
            self._check_fits(contents)  # again: workers may have taken long
            if self._look() != self._seen:
                raise self._overtaken()
            current = marker if marker.copying else replace(marker, record=record)
            run = self.run_type(keeper, name, current, units, self.options, self._publish)
            run.marker.write(run.lease)
            remove_journals(run.lease, but=marker.run)
            self._begin(run)
        yield run

    def _check(self, contents: Contents, leasing: Leasing) -> Json | None:
        with storage_errors(f"out: opening {self.location}"):
            self._check_fits(contents)
            marker, record = self._seen = self._look()
            sealed = marker and marker.run == record.get("run")  # and cut off while it was tidying up
            if self._already_applied(record, marker if sealed else None, contents):
                return self._tidied(record, leasing)
            if marker and not sealed:
                self._resumed = marker if self._resumes(marker, contents) else None
                return None
            return self._tidied(record, leasing) if self._holds(record, contents) else None

    def _leased(self, leasing: Leasing) -> tuple[LeaseKeeper, str]:
        """Give the lease that covers it, and its name under that lease."""
        return (
            (leasing(self.member.group.location), self.member.name)
            if self.member
            else (leasing(self.location), "")
        )

    def _already_applied(self, record: Json, sealed: Marker | None, contents: Contents) -> bool:
        return False

    def _resumes(self, marker: Marker, contents: Contents) -> bool:
        cause = difference(marker.record, self._call(contents))
        try:
            if not cause:
                planned_array("its marker", self.location, marker.array)
        except InputValueError as error:
            cause = str(error)
        if cause and not self.options.overwrite:
            raise self._in_the_way(f"an unfinished output that this call cannot resume: {cause}")
        return not cause

    def _why_not_the_result(self, record: Json, contents: Contents) -> str | None:
        if cause := difference(record, self._call(contents)):
            return cause
        return None if record.get("result") == self._fingerprint() else "it has been changed since"

    def _fingerprint(self) -> str | None:
        return array_fingerprint(self.location, metadata_document(find_array("out", self.location)))

    def _in_the_way(self, what: str) -> OutputExistsError:
        return OutputExistsError(
            f"out: {self.location} holds {what}. Choose another path, or start afresh with overwrite=True "
            "(--overwrite)"
        )

    def _overtaken(self) -> OutputExistsError:
        return OutputExistsError(f"out: another run has just written to {self.location}. Try again")

    def _call(self, contents: Contents) -> Json:
        own = {name: value for name, value in self._parameters(contents).items() if value is not None}
        call: Json = json.loads(json.dumps({"format": FORMAT, **contents.call(), **own}))
        return call

    def _look(self) -> tuple[Marker | None, Json]:
        marker, record = read_marker(self.location), record_in(stored_attributes(self.location))
        just_begun = not marker and record.get("unfinished")
        return read_marker(self.location) if just_begun else marker, record

    def _tidied(self, record: Json, leasing: Leasing) -> Json:
        """Remove what a run has left that was cut off after it had sealed the output."""
        marker, _ = self._seen
        # Some object stores go on listing folders that have been emptied.
        remains = self.location.child(RUN_FOLDER if self.location.folder else LEASES)
        left_over = marker.run == record.get("run") if marker else remains.list_names()
        if left_over and not self.options.dry_run:
            keeper, name = self._leased(leasing)
            if self._look() != self._seen:  # it was alive, and its result is its own caller's
                raise self._overtaken()
            tidy(keeper.lease.within(name))
        return record


def refuse_packing(location: Location, attributes: Json) -> None:
    """Raise if readers would take the numbers in an output with these attributes for packed ones."""
    if is_packed(attributes):
        raise InputValueError(
            f"out: with a scale_factor or add_offset, the numbers in {location} would be read as other "
            "values. Write to an array without those attributes, and pack it with xarray"
        )
