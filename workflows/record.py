"""A workflow's output group, and its record of the call and of how far that has come. See docs/formats.md."""

import json
import warnings
from typing import Any

import zarr

from dcgemm.errors import OutputExistsError

FORMAT = 1
ATTRIBUTE = "dcgemm_workflow"
WORK = "work"


class Record:
    """`steps` has each array that was begun: true once it is whole, and until then the blocks written."""

    def __init__(
        self, path: str, workflow: str, call: dict[str, Any], storage_options: dict[str, Any] | None
    ) -> None:
        self.path, self.group = path, _open(path, workflow, storage_options)
        earlier: Any = self.group.attrs[ATTRIBUTE]
        self.finished: bool = earlier.get("finished", False)
        self.steps: dict[str, bool | int] = earlier.get("steps", {})
        self._head = {"format": FORMAT, "workflow": workflow, "call": json.loads(json.dumps(call))}
        self._difference = _difference(earlier.get("call", {}), self._head["call"])

    def is_stale(self, overwrite: bool) -> bool:
        """Whether this call must start afresh. Raises if that would lose another call's work unasked."""
        if self._difference and self.steps and not overwrite:
            raise OutputExistsError(
                f"out: {self.path} holds another call's work: {self._difference}. "
                "Choose another path, or overwrite"
            )
        return bool(self._difference) or (self.finished and (overwrite or not all(map(self.has, self.steps))))

    def clear(self, attributes: dict[str, Any]) -> None:
        """Until the last write, the record matches no call."""
        self.group.attrs.put({ATTRIBUTE: self._head | {"call": {}, "steps": self.steps}})
        for name in self.steps:
            del self.group[name]
        self.steps, self.finished = {}, False
        self.group.attrs.update(attributes)
        self.save()

    def has(self, name: str) -> bool:
        return self.steps.get(name) is True and name in self.group

    def note(self, name: str, progress: bool | int) -> None:
        self.steps[name] = progress
        self.save()

    def save(self) -> None:
        self.group.attrs[ATTRIBUTE] = self._head | {"steps": self.steps, "finished": self.finished}

    def finish(self) -> None:
        self.steps = {name: True for name in self.steps if not name.startswith(f"{WORK}/")}
        self.finished = True
        self.save()

    def tidy(self) -> None:
        """Safe to repeat, so a run that is killed here is tidied by the next."""
        listed = zarr.open_group(self.group.store, mode="r").metadata.consolidated_metadata
        if WORK in self.group or not listed:
            del self.group[WORK]
            with warnings.catch_warnings(action="ignore"):  # that consolidation is not in the v3 standard
                zarr.consolidate_metadata(self.group.store)  # without which xarray warns


def _open(path: str, workflow: str, storage_options: dict[str, Any] | None) -> zarr.Group:
    head: dict[str, Any] = {"format": FORMAT, "workflow": workflow}
    try:
        return zarr.open_group(path, mode="w-", attributes={ATTRIBUTE: head}, storage_options=storage_options)
    except FileExistsError:
        pass
    try:
        group = zarr.open_group(path, mode="r+", use_consolidated=False, storage_options=storage_options)
        record: Any = group.attrs[ATTRIBUTE]
        ours = head.items() <= record.items()
    except (ValueError, KeyError, FileNotFoundError, FileExistsError, NotADirectoryError):
        ours = False
    if not ours:
        raise OutputExistsError(
            f"out: {path} exists, and is not an output of {workflow} that this version knows. "
            "It is never replaced. Choose another path"
        )
    return group


def _difference(earlier: dict[str, Any], call: dict[str, Any]) -> str | None:
    if not earlier:
        return "it was being replaced"
    for name in call | earlier:
        was, now = earlier.get(name), call.get(name)
        if isinstance(now, dict) and now.get("fingerprint", "") is None:
            return f"{name} cannot be identified (it is a Dask array, or its store cannot be listed)"
        if was != now and (name, was, now) != ("missing", "error", "fill"):
            return f"{name} has changed" if isinstance(was, dict) else f"{name} was {was!r}"
    return None
