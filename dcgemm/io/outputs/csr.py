"""Places for a CSR result. The operation's contents are its `data`; the other two arrays go along."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
import zarr

from dcgemm.core.arrays import Array, DType
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, index, within
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.checkpoint import keeper
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.checkpoint.provenance import ATTRIBUTE
from dcgemm.io.checkpoint.replay import sound_claims
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import ENCODING, Csr, Members, open_group
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.outputs.group import Member
from dcgemm.io.outputs.new_array import NewArray
from dcgemm.io.outputs.protocol import Contents, InMemory, Leasing, Run
from dcgemm.io.outputs.replacing import delete_array, holds_array
from dcgemm.io.outputs.run import JournalledRun, remove_journals
from dcgemm.io.sink import ArraySink, Partial, Sink
from dcgemm.io.storage.location import Location
from dcgemm.io.tasks import Mapper
from dcgemm.io.zarr.groups import check_surroundings, refresh_consolidated
from dcgemm.io.zarr.metadata import (
    Json,
    array_from_document,
    describe_array,
    metadata_document,
    stored_attributes,
)
from dcgemm.io.zarr.scratch import scratch_location
from dcgemm.io.zarr.sink import ZarrSink
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.io.zarr.units import UnitFormat


@dataclass(frozen=True)
class CsrForm:
    shape: Shape
    entries: int
    dtype: DType
    index_type: DType

    @property
    def members(self) -> Members[tuple[Shape, DType]]:
        each = (self.entries,)
        return Members((each, self.dtype), (each, self.index_type), ((self.shape[0] + 1,), self.index_type))

    @property
    def contents(self) -> Contents:
        return Contents(*self.members.data, None, {})

    def empty(self) -> Members[Array]:
        return Members(*(np.empty(*member) for member in self.members))


class CsrInMemory(InMemory):
    def __init__(self, form: CsrForm, options: Options) -> None:
        self.form, self._options = form, options

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape, leasing: Leasing) -> Iterator[Run]:
        self.arrays = self.form.empty()
        yield self

    def sinks(self, run: Run, mapper: Mapper) -> tuple[Members[Sink], Members[set[Region]]]:
        return Members(*map(ArraySink, self.arrays)), Members(set(), set(), set())

    @contextlib.contextmanager
    def workroom(self, run: Run) -> Iterator[tuple[Lease, str]]:
        location = scratch_location(None, self._options)
        try:
            with keeper.held(location) as held:
                yield held.lease, "work"
        finally:
            location.delete_all()

    def array(self) -> Any:
        return scipy.sparse.csr_array(tuple(self.arrays), self.form.shape)


@dataclass(frozen=True)
class _MemberSink(ZarrSink):
    member: str

    def key(self, unit: Region, partial: Partial) -> str:
        return f"{self.member}/{self.format.key(unit)}"


class _CsrRun(JournalledRun):
    def forget(self, regions: Sequence[Region]) -> None:
        """All of it, since any entry of an operand may end up anywhere."""
        self._keeper.renew()
        remove_journals(self.lease)


class NewCsr(NewArray):
    """A group with one lease and one marker. Its own metadata is written last."""

    run_type = _CsrRun

    def __init__(self, location: Location, form: CsrForm, options: Options) -> None:
        super().__init__(location, options)
        self.form = form

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        """Of the member that takes most to write. All have units of one length."""
        members = self._members(chunks)
        for member in members:
            member.check()
        return max((member.layout for member in members), key=lambda layout: layout.scratch)

    def sinks(self, run: Run, mapper: Mapper) -> tuple[Members[Sink], Members[set[Region]]]:
        """And the units of each that earlier runs have stored."""
        assert isinstance(run, JournalledRun)
        sinks = self._sinks(run)
        return Members(*sinks), Members(*(set(sound_claims(sink, mapper)) for sink in sinks))

    @contextlib.contextmanager
    def workroom(self, run: Run) -> Iterator[tuple[Lease, str]]:
        """A lease, and a folder under it that goes when the result is finished."""
        assert isinstance(run, JournalledRun)
        yield run.lease, run.journal.folder

    def array(self) -> zarr.Group:
        return zarr.open_group(self.location.store, path=self.location.path, mode="r+")

    def _members(self, chunks: Shape) -> list[UnitFormat]:
        if self._resumed:  # its chunks stay, though this budget might choose others
            chunks = array_from_document(self._resumed.array).chunks
        arrays = (describe_array(*member, chunks, None, {}, self.options) for member in self.form.members)
        return [UnitFormat(array, self.location, array.dtype) for array in arrays]

    def _sinks(self, run: JournalledRun) -> list[_MemberSink]:
        sinks = []
        for name, units in zip(Members._fields, self._members(run.sink.format.array.chunks), strict=True):
            journal = run.journal if name == "data" else replace(run.journal, run=f"{run.marker.run}/{name}")
            sinks.append(_MemberSink(units, run.lease, journal, False, name))
        return sinks

    def _format(self, contents: Contents, chunks: Shape) -> UnitFormat:
        return self._members(chunks)[0]

    def _check_fits(self, contents: Contents) -> None:
        check_surroundings(self.location)
        is_csr = stored_attributes(self.location).get("encoding-type") == ENCODING["encoding-type"]
        self._occupied = is_csr or holds_array(self.location)

    def _fingerprint(self) -> str | None:
        return open_group("out", self.location, self.options).fingerprint()

    def _clear(self, run: JournalledRun) -> None:
        run.lease.delete([key for key in (".zgroup", ".zmetadata") if self.location.exists(key)])
        delete_array(run.lease, lambda _: False)
        for sink in self._sinks(run):
            delete_array(run.lease, sink.format.is_key, sink.member)

    def _publish(self, run: JournalledRun, record: Json) -> None:
        sources = []
        for sink in self._sinks(run):
            run.lease.put_json(f"{sink.member}/zarr.json", metadata_document(sink.format.array))
            place = self.location.child(sink.member)
            sources.append(ZarrSource.at("out", sink.format.array, place, self.options))
        record = record | {"result": Csr("out", self.form.shape, Members(*sources)).fingerprint()}
        attributes = (self.options.attrs or {}) | ENCODING | {"shape": self.form.shape, ATTRIBUTE: record}
        run.lease.put_json("zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})
        refresh_consolidated(self._groups)


def open_csr_output(out: Any, form: CsrForm, options: Options) -> NewCsr | CsrInMemory:
    if out is not None and not isinstance(out, str | os.PathLike | Member):
        raise InputTypeError(f"out must be a path or a URL for a sparse result, not {type(out).__name__}")
    if options.dims:
        raise InputValueError("dims: the axes of a sparse result have no names")
    if isinstance(out, Member):
        return out.placed(NewCsr(out.location, form, out.restricted(options)))
    location = open_output(out, options).location
    return NewCsr(location, form, options) if location else CsrInMemory(form, options)


def write_span(sink: Sink, span: range, values: Array, context: IOContext) -> None:
    """Whole units of a member."""
    for unit, target in sink.filling((span,), None, context):
        target[...] = values[index(within(unit, (span,)))]
