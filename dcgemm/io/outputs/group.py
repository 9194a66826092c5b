"""A Zarr group that a job fills step by step, under one lease. docs/formats.md describes its record."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import zarr

from dcgemm.core.options import Options
from dcgemm.errors import InputValueError, OutputExistsError
from dcgemm.io.checkpoint.keeper import LeaseKeeper, owner
from dcgemm.io.checkpoint.lease import LEASES, RUN_FOLDER, Lease, read_document
from dcgemm.io.checkpoint.provenance import difference, is_served
from dcgemm.io.formats.csr import Members
from dcgemm.io.outputs.replacing import delete_array
from dcgemm.io.outputs.run import tidy
from dcgemm.io.storage.deletion import delete_if_empty
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.groups import (
    check_surroundings,
    consolidated,
    enclosing_groups,
    ensure_groups,
    node_type,
    refresh_consolidated,
)
from dcgemm.io.zarr.metadata import Json

if TYPE_CHECKING:
    from dcgemm.io.outputs.stored import StoredOutput

GROUP_FORMAT = 1
GROUP_ATTRIBUTE = "dcgemm_workflow"
WORK = "work"
"""The folder of the steps that last only until their job is finished."""

_NAME = re.compile(rf"({WORK}/)?(?!__|\.|zarr\.json$|{WORK}$)[^/\\\0]{{1,200}}")
_TORN_METADATA = re.compile(r"zarr\.\w+\.partial")  # what Zarr leaves if it is killed at its first write

Placed = TypeVar("Placed", bound="StoredOutput")


class GroupOutput:
    """Decides what becomes of the group, and keeps its record of the call and of the steps.

    If the call is `declared`, it has all that decides the result, so any step of an equal call may be kept
    or redone. Otherwise each step's own record says whether it is the one that is asked for.
    """

    def __init__(self, location: Location, name: str, options: Options) -> None:
        self.location, self.overwrite = location, options.overwrite
        self.attributes = dict(options.attrs or {})
        self.is_scratch = False  # its place follows from an output's, so any operation may have begun it
        self.steps: dict[str, bool | int] = {}  # each is True once it is whole
        self.visited: set[str] = set()  # by this run
        self.declared = self.stale = self.finished = self._begun = False
        self._head: Json = {"format": GROUP_FORMAT, "workflow": name}
        self._seen: Json = {}

    def check(self, call: Json, declared: bool) -> None:
        """Compare what the place holds with this call, and raise if it must not be replaced."""
        self._head["call"], self.declared, self._seen = json.loads(json.dumps(call)), declared, self._look()
        earlier = job_record(self._seen)
        self.steps = {
            name: state for name, state in earlier.get("steps", {}).items() if _NAME.fullmatch(name)
        }
        cause = _difference(earlier.get("call", {}), self._head["call"])
        if cause and self.steps and not self.overwrite:
            raise OutputExistsError(
                f"out: {self.location} holds another call's work: {cause}. Choose another path, or start "
                "afresh with overwrite=True (--overwrite)"
            )
        finished = bool(earlier.get("finished"))
        self.stale = bool(cause) or (finished and (self.overwrite or not all(map(self.holds, self.steps))))
        self.finished = finished and not self.stale
        if not self.stale:
            self.attributes |= {k: v for k, v in self._seen["attributes"].items() if k != GROUP_ATTRIBUTE}

    def member(self, name: Any, resumes: bool = True) -> "Member":
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputValueError(
                f'{name!r:.80} cannot name a step. Give a name such as "vis", or "{WORK}/sums" for an array '
                "that is removed at the end"
            )
        if name in self.visited:
            raise InputValueError(f"the job has a step or a coordinate named {name!r} already")
        return Member(self, name, resumes)

    def holds(self, name: str) -> bool:
        with storage_errors(f"out: opening {self.location}"):
            return self.steps.get(name) is True and self.location.exists(f"{name}/zarr.json")

    def begin(self, lease: Lease) -> None:
        """Mark it as unfinished, and remove another call's work."""
        if self._begun:
            return
        if self._look() != self._seen:
            raise OutputExistsError(f"out: another run has just written to {self.location}. Try again")
        self._begun, self.finished = True, False
        if self.stale and self.steps:
            self._save(lease, call={})  # until the last is removed, the record matches no call
            self.remove(lease, list(self.steps))
        self.stale = False
        self._save(lease)
        with storage_errors(f"out: creating {self.location}"):
            lease.delete(list(filter(_TORN_METADATA.fullmatch, self.location.list_names())))
            ensure_groups(enclosing_groups(self.location))

    def note(self, lease: Lease, steps: Mapping[str, bool]) -> None:
        self.steps |= steps
        self._save(lease)

    def remove(self, lease: Lease, names: Sequence[str]) -> None:
        """Delete these steps' arrays. Other files in their folders stay."""
        for name in names:
            with storage_errors(f"out: tidying {self.location}"):
                _delete_step(lease, name)
            self.steps.pop(name, None)

    def discard(self, lease: Lease) -> None:
        """Delete every step's array, and remember the call that they were for."""
        self.begin(lease)
        names = list(self.steps)
        self.note(lease, dict.fromkeys(names, False))
        self.remove(lease, names)

    def finish(self, leased: Callable[[], Lease]) -> None:
        """Make it a finished output. A group that is one already is at most tidied."""
        same = self._seen.get("attributes", {}).items() >= self.attributes.items()
        with storage_errors(f"out: finishing {self.location}"):
            if self.finished and same and self._is_tidy():
                return
            self.begin(lease := leased())
            unvisited = (name for name in self.steps if name not in self.visited)
            replaced = self.overwrite and not self.declared
            self.remove(lease, [name for name in unvisited if replaced or self.steps[name] is not True])
            self.steps = {name: True for name in self.steps if not name.startswith(f"{WORK}/")}
            self.finished = True
            self._save(lease)
            work = self.location.child(WORK)
            names = [] if work.folder and work.folder.is_symlink() else work.list_names()
            self.remove(lease, [*filter(_NAME.fullmatch, (f"{WORK}/{name}" for name in names)), WORK])
            lease.put("zarr.json", consolidated(self.location))
            refresh_consolidated(enclosing_groups(self.location))

    def opened(self) -> zarr.Group:
        with storage_errors(f"out: opening {self.location}"):
            return zarr.open_group(self.location.store, mode="r", zarr_format=3)

    def _is_tidy(self) -> bool:
        work = self.location.child(WORK)
        # Some object stores go on listing folders that have been emptied.
        has_work = work.folder.is_dir() if work.folder else work.list_keys()
        left_over = has_work or self.location.child(LEASES).list_keys()
        return bool(self._seen.get("consolidated_metadata") and not left_over)

    def _save(self, lease: Lease, **changes: Any) -> None:
        record = self._head | {"steps": self.steps, "finished": self.finished} | changes
        attributes = self.attributes | {GROUP_ATTRIBUTE: record}
        lease.put_json("zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})

    def _look(self) -> Json:
        """Read the group's metadata, which is empty if there is none. Raises if the place is not ours."""
        location, name = self.location, self._head["workflow"]
        with storage_errors(f"out: opening {location}"):
            check_surroundings(location)
            if not (location.folder and location.folder.is_file()):
                document = read_document(location, "zarr.json")
                record = job_record(document)
                if record.get("format") == GROUP_FORMAT and (
                    self.is_scratch or record.get("workflow") == name
                ):
                    return document
                if all(key == RUN_FOLDER or _TORN_METADATA.fullmatch(key) for key in location.list_names()):
                    return {}
        raise OutputExistsError(
            f"out: {location} exists, and is not an output of {name} that this version knows. "
            "It is never replaced. Choose another path"
        )


@dataclass(frozen=True)
class Member:
    """The place of one step's array in its job's group."""

    group: GroupOutput
    name: str
    resumes: bool  # something identifies what the step computes

    @property
    def location(self) -> Location:
        return self.group.location.child(self.name)

    @property
    def groups(self) -> list[Location]:
        """Those in which it is to be opened. An array that will be removed is in none."""
        return [] if self.name.startswith(f"{WORK}/") else [self.group.location]

    @property
    def is_stale(self) -> bool:
        """Whether whatever lies there must go, whichever call made it."""
        return self.group.stale or (not self.resumes and self.name in self.group.steps)

    @property
    def is_whole(self) -> bool:
        return self.group.declared and self.group.holds(self.name)

    @property
    def counted(self) -> int:
        """The chunks that it has stored without a journal, if the group's record counts them."""
        progress = self.group.steps.get(self.name)
        return progress if self.group.declared and type(progress) is int else 0

    def restricted(self, options: Options) -> Options:
        """Leave `overwrite` only for an array that the job did not write. The group decides on its own."""
        return replace(options, overwrite=options.overwrite and self.name not in self.group.steps)

    def placed(self, output: Placed) -> Placed:
        output.member = self
        return output

    def may_replace(self, earlier: Json, call: Json) -> bool:
        """Say whether an array or a run with another record may go. It may if only earlier steps differ."""
        group, inside = self.group, f"{self.group.location}/"
        if self.name not in group.steps:
            return False
        steps = {name for name, x in call["operands"].items() if inside in f"{x['path']}{x.get('view')}"}
        return group.declared or group.overwrite or not earlier or not difference(earlier, call, steps)

    def begin(self, keeper: LeaseKeeper, in_place_of_old: bool, coordinates: Iterable[str]) -> None:
        """Enter it in the group's record, with the coordinates that it will bring."""
        group, lease = self.group, keeper.lease
        group.begin(lease)
        if in_place_of_old and self.name in group.steps:
            # The program has changed here, so the later steps of the old one would be in the way.
            changed = group.overwrite and self.resumes and not group.declared
            group.remove(lease, list(group.steps.keys() - group.visited) if changed else [self.name])
        new = [name for name in coordinates if self.groups and not group.location.exists(f"{name}/zarr.json")]
        group.note(lease, dict.fromkeys(new, True) | {self.name: False})


def refuse_step_of_running_job(location: Location) -> None:
    """Keep a call that writes one array from a place that the lease of its group covers."""
    with storage_errors(f"out: opening {location}"):
        for group in itertools.islice(location.parents(), 1):
            record = job_record(read_document(group, "zarr.json")) if node_type(group) == "group" else {}
            if (
                location.name in record.get("steps", ())
                and not record.get("finished")
                and (writer := owner(group))
            ):
                raise OutputExistsError(
                    f"out: another run ({writer}) is writing {group}. Wait for it, or stop it"
                )


def job_record(document: Json) -> Json:
    """Find a job's record in the metadata of a group. It is empty if there is none."""
    attributes = document.get("attributes")
    record = attributes.get(GROUP_ATTRIBUTE) if isinstance(attributes, dict) else None
    return record if isinstance(record, dict) else {}


def _delete_step(lease: Lease, name: str) -> None:
    """Delete the dense or CSR array of a step, and its folder unless that holds other files."""
    member = lease.within(name)
    folder = member.location.folder
    delete_array(lease, lambda _: False, name)
    if folder and not folder.is_dir():  # it was a link, or is the user's file
        return
    for part in Members._fields:
        delete_array(member, lambda _: False, part)
    tidy(member)
    if folder:
        delete_if_empty([folder, *(folder / part for part in Members._fields)])


def _difference(earlier: Json, call: Json) -> str | None:
    if not earlier:
        return "it was being replaced"
    for name in call | earlier:
        was, now = earlier.get(name), call.get(name)
        if isinstance(was, dict) and isinstance(now, dict) and "fingerprint" in now:
            if now["fingerprint"] is None:
                return f"{name} cannot be identified (it is a Dask array, or its store cannot be listed)"
            was, now = ({"fingerprint": x.get("fingerprint")} for x in (was, now))  # which covers its path
        if not is_served(name, was, now):
            return f"{name} has changed" if isinstance(was, dict) else f"{name} was {was!r}"
    return None
