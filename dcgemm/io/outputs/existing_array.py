"""An array of the caller's, filled or updated. It opens all along, so an attribute says "unfinished"."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr

from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.errors import InputTypeError, InputValueError, OutputExistsError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.checkpoint.lease import Lease, read_document
from dcgemm.io.checkpoint.marker import Marker
from dcgemm.io.checkpoint.provenance import ATTRIBUTE, FORMAT, difference, parameters
from dcgemm.io.outputs.group import refuse_step_of_running_job
from dcgemm.io.outputs.protocol import Contents, Leasing, Run
from dcgemm.io.outputs.replacing import APPLIED
from dcgemm.io.outputs.run import JournalledRun
from dcgemm.io.outputs.stored import StoredOutput, refuse_packing
from dcgemm.io.storage.kinds import Icechunk, is_cached
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.internals import set_handle_attribute
from dcgemm.io.zarr.keys import check_chunk_keys
from dcgemm.io.zarr.metadata import Json, check_current, metadata_document, relocated, stored_attributes
from dcgemm.io.zarr.units import UnitFormat


class ExistingArray(StoredOutput):
    axis_prefix = ""

    def __init__(self, array: "zarr.Array[Any]", options: Options) -> None:
        super().__init__(Location.of(array), options)
        self._array = array

    def held_bytes(self, contents: Contents) -> int:
        return self._array.nbytes if self.location.resident else 0

    def array(self) -> "zarr.Array[Any]":
        """Return the caller's handle, unless that reads through a cache, which the run has passed over."""
        return relocated(self._array, self.location) if is_cached(self._array.store) else self._array

    def _begin(self, run: JournalledRun) -> None:
        if is_cached(self._array.store):
            warnings.warn(
                f"out: {self.location} is written past the cache that it was opened with, so that handle "
                "may go on showing the old values. Use the result's array, or open it without the cache",
                stacklevel=1,
            )
        self._record(run.lease, run.marker.record | {"unfinished": True})

    def _publish(self, run: JournalledRun, record: Json) -> None:
        self._record(run.lease, record)

    def _check_fits(self, contents: Contents) -> None:
        array, stored = self._array, np.dtype(self._array.dtype)
        if isinstance(self.location.unwrapped(), Icechunk):
            raise InputValueError(
                f"out: {self.location} is an Icechunk array, whose store cannot hold a lease or a journal. "
                "Write the result to a path, and copy it from there with icechunk.dask.store_dask"
            )
        if array.read_only or not array.store.supports_deletes:
            raise InputValueError(
                f"out: {self.location} is read-only or cannot replace chunks. Open it with mode='r+'"
            )
        check_current("out", metadata_document(array), self.location)
        check_chunk_keys("out", array, self.location)
        refuse_step_of_running_job(self.location)
        refuse_packing(self.location, stored_attributes(self.location))
        if array.shape != contents.shape:
            raise InputValueError(f"out has shape {array.shape}, but the result has shape {contents.shape}")
        rounds = stored.kind in "fc" and np.can_cast(contents.dtype, stored, "same_kind")
        if not rounds and stored.name != contents.dtype.name:
            raise InputTypeError(f"out holds {stored.name}, which cannot hold a {contents.dtype} result")
        if self.options.dtype is not None and stored.name != contents.dtype.name:
            raise InputTypeError(f"out holds {stored.name}, but dtype asks for {contents.dtype}")

    def _parameters(self, contents: Contents) -> Json:
        return {"into": "c" if self.updating else "an existing array"}

    def _holds(self, record: Json, contents: Contents) -> bool:
        known = record.get("result") and not self.options.overwrite
        return bool(known and not self._why_not_the_result(record, contents))

    def _format(self, contents: Contents, chunks: Shape) -> UnitFormat:
        array = relocated(self._array, self.location)
        return UnitFormat(array, self.location, contents.dtype, contents.sum_type)

    def _record(self, lease: Lease, record: Json) -> None:
        if not record.get("unfinished") and ("applied" in record or self.location.exists(APPLIED)):
            listed = {name: record.get(name, {}) for name in ("run", "result", "applied")}
            lease.put_json(APPLIED, {"format": FORMAT, **listed}, durable=self.updating)
        v3 = self._array.metadata.zarr_format == 3
        key = "zarr.json" if v3 else ".zattrs"
        document = self.location.get_json(key) or {}
        (document.setdefault("attributes", {}) if v3 else document)[ATTRIBUTE] = record
        lease.put_json(key, document, durable=self.updating)
        set_handle_attribute(self._array, ATTRIBUTE, record)  # or the handle would write the old one back


class UpdatedArray(ExistingArray):
    """It is also `c`, so what has been applied to it once must never be applied again."""

    updating = True
    _other_update: str | None = None
    _applied: Json  # the identity of each update that the array has had, by its run_id

    def held_bytes(self, contents: Contents) -> int:
        return 2 * super().held_bytes(contents)

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape, leasing: Leasing) -> Iterator[Run]:
        with super().writing(contents, chunks, leasing) as run:
            yield run
        if self._other_update:
            raise OutputExistsError(
                f"out: {self.location} was part way through an earlier update, which has now been completed. "
                f"Nothing else was applied. This call may be another update, since {self._other_update}. "
                "Repeat it only if it is, and is wanted as well"
            )

    def _record(self, lease: Lease, record: Json) -> None:
        applied = dict(self._applied)
        if "run_id" in record and not record.get("unfinished"):
            applied[record["run_id"]] = _identity(record)
        super()._record(lease, record | {"applied": applied} if applied else record)

    def _already_applied(self, record: Json, sealed: Marker | None, contents: Contents) -> bool:
        run_id, self._applied = self.options.run_id, self._read_applied(record)
        if run_id in self._applied:
            same = bool(self._applied[run_id] == _identity(self._call(contents)))
            if not same and not self.options.overwrite:
                raise OutputExistsError(
                    f"out: {self.location} has had an update with run_id={run_id!r}, but with other "
                    "operands or parameters. Give this one another run_id"
                )
        else:  # an update that is sealed but not tidied has never returned to its caller
            same = bool(sealed and _identity(sealed.record) == _identity(self._call(contents)))
        if same:
            self._check_verified(record if record.get("run_id") == run_id else None)
        return same

    def _read_applied(self, record: Json) -> Json:
        """Read the named updates from their own key, if the array has one.

        The attribute lists them too. But Zarr writes an old copy of it back when any attribute is set
        through an old handle, or through a group with consolidated metadata.
        """
        marker, listed = self._seen[0], read_document(self.location, APPLIED)
        in_attribute, applied = record.get("applied", {}), listed.get("applied")
        if listed.get("format") != FORMAT or not isinstance(applied, dict):
            return dict(in_attribute)
        if marker and marker.run == listed.get("run") != record.get("run"):  # it has yet to be sealed
            applied.pop(marker.record.get("run_id"), None)
        run_id = self.options.run_id
        if (run_id in applied) != (run_id in in_attribute) and listed.get("result") != self._fingerprint():
            raise OutputExistsError(
                f"out: the attributes of {self.location} and its {APPLIED} disagree on whether it has had "
                f"the update run_id={run_id!r}, and its chunks have changed. If the attributes are right, "
                f"as in an array restored from a backup, remove {APPLIED}"
            )
        return applied

    def _resumes(self, marker: Marker, contents: Contents) -> bool:
        if not marker.updating:
            raise self._not_its_values()
        if not marker.copying:
            return super()._resumes(marker, contents)
        call = self._call(contents)
        if not (self.options.run_id and _identity(marker.record) == _identity(call)):
            self._other_update = difference(marker.record, call, trusted={"c"})
        self._check_verified(marker.record)
        return True

    def _holds(self, record: Json, contents: Contents) -> bool:
        if record.get("unfinished"):
            raise self._not_its_values()
        return False

    def _check_verified(self, record: Json | None) -> None:
        if self.options.verify and record and "verification" not in record:
            raise InputValueError(
                f"out: {self.location} was updated without verify, and its old values are gone. "
                "Leave out verify"
            )

    def _not_its_values(self) -> InputValueError:
        return InputValueError(
            f"c: {self.location} is an output that was never finished. Repeat the call that began it"
        )


def _identity(record: Json) -> str:
    call = parameters(record)
    if call.get("method") == "auto":  # release 0.1.0 hashed its default as "4m"
        call["method"] = "4m"
    return digest([call, {name: x for name, x in record["operands"].items() if name != "c"}])
