"""One call of a workflow: its options, its inputs, and the Zarr group that its steps fill."""

import importlib.util
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import dcgemm
from dcgemm.core.options import Options
from dcgemm.errors import ComputeError, DcgemmError, InputTypeError, InputValueError, StorageError

from .named import Named, stored
from .outcome import Outcome
from .record import WORK, Record
from .steps import Steps

_OF_ONE_ARRAY = "chunks", "shards", "compressors", "dims", "run_id"


class Job:
    def __init__(self, workflow: str, out: Any, plot: Any, options: Mapping[str, Any]) -> None:
        self.workflow, self.given, self.options = workflow, dict(options), Options.parse(options)
        for name in _OF_ONE_ARRAY:
            if options.get(name) is not None:
                raise InputTypeError(f"{name} describes one array, and a workflow writes several")
        self.plot = plot and _checked_plot(Path(plot).expanduser())
        self.outcome, self._inputs = Outcome(), dict[str, tuple[str | None, dcgemm.View]]()
        self._temporary = None
        if out is None:
            self._temporary = tempfile.mkdtemp(prefix="dcgemm-", dir=self.options.scratch)
            self._remove = weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
            out = Path(self._temporary, "out.zarr")
        if not isinstance(out, str | os.PathLike):
            raise InputTypeError("out is the path or URL of a Zarr group to create")
        self.path = _absolute(out)

    def open(self, name: str, given: Any) -> dcgemm.View:
        """A view of an input, which the result then depends on."""
        if given is None:
            raise InputValueError(f"{name} is missing. Give it, or simulate it")
        where = str(given.store_path) if isinstance(given, zarr.Array) else given
        path = _absolute(where) if isinstance(where, str | os.PathLike) else None
        if hasattr(
            given, "drop_vars"
        ):  # xarray's coordinates would clash with ours, and outlive an overwrite
            given = given.drop_vars(list(given.coords))
        self._keep_clear_of(name, path)
        view = dcgemm.open(given, storage_options=self.options.storage_options)
        self._keep_clear_of(name, *view.paths)
        self._inputs[name] = path and re.sub(r"(?<=://)[^/]*@|\?.*", "", path), view  # without credentials
        return view

    def group_at(self, path: Any) -> zarr.Group | None:
        try:
            return zarr.open_group(
                path := _absolute(path), mode="r", storage_options=self._storage_options(path)
            )
        except (ValueError, OSError):  # opening it as an array will say what is wrong
            return None

    def complex_type(self, data: Named) -> Any:
        """The data's precision, whatever that of the weights and the steering vectors."""
        try:
            dtype = np.dtype(self.options.dtype or np.result_type(data.values.dtype, np.complex64))
        except TypeError:
            dtype = None
        if dtype not in (np.complex64, np.complex128):
            raise InputValueError(f"dtype={self.options.dtype!r}: expected complex64 or complex128")
        return dtype

    def carry_out(self, compute: Callable[[Steps], object], **parameters: Any) -> bool:
        """Run what is left of `compute`, which `parameters` and the inputs decide. False after a dry run."""

        def plan(outcome: Outcome) -> None:
            compute(Steps(f"{self.path}/{WORK}/planned", None, self.given | {"dry_run": True}, outcome))

        if self.options.dry_run:
            plan(self.outcome)
            return False
        inputs = self._identities()
        call = {name: getattr(self.options, name) for name in ("method", "precision", "missing", "attrs")}
        call |= {name: _described(value) for name, value in parameters.items()} | inputs
        try:
            record = Record(self.path, self.workflow, call, self._storage_options(self.path))
            if record.is_stale(self.options.overwrite):
                if record.steps:
                    plan(Outcome())  # so that a call that cannot work removes nothing
                record.clear(self.options.attrs or {})
            if not record.finished:
                compute(Steps(self.path, record, self.given, self.outcome))
                if self._identities() != inputs:
                    raise ComputeError("an input changed during the run. Repeat it with overwrite")
                record.finish()
            record.tidy()
        except OSError as error:
            if isinstance(error, DcgemmError):
                raise
            raise StorageError(f"out: writing {self.path}: {error}") from error
        self.outcome.group = zarr.open_group(record.group.store, mode="r")
        if self._temporary:  # which lasts while any of its arrays is in use
            self._remove.detach()
            weakref.finalize(self.outcome.group.store, shutil.rmtree, self._temporary, ignore_errors=True)
        return True

    def result(self, name: str) -> Named:
        return stored(self.outcome[name], self.outcome[name].metadata.dimension_names)

    def draw(self, *arguments: Any) -> None:
        if self.plot:
            from . import plots  # Matplotlib is optional

            plots.save(getattr(plots, self.workflow)(*arguments), self.plot)

    def _keep_clear_of(self, name: str, *paths: str | None) -> None:
        for path in filter(None, paths):
            if f"{path}/".startswith(f"{self.path}/") or self.path.startswith(f"{path}/"):
                raise InputValueError(f"out: {self.path} overlaps {name}, at {path}. Choose another path")

    def _identities(self) -> dict[str, Any]:
        return {
            name: {"path": path, "fingerprint": view.fingerprint()}
            for name, (path, view) in self._inputs.items()
        }

    def _storage_options(self, path: str) -> dict[str, Any] | None:
        return self.options.storage_options if "://" in path else None


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"fingerprint": dcgemm.open(value).fingerprint()}
    return value.name if isinstance(value, np.dtype) else value


def _absolute(place: Any) -> str:
    path = os.fspath(place).removeprefix("file://")
    return str(path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path)))


def _checked_plot(path: Path) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise InputValueError("plot needs Matplotlib. Install it, or dcgemm's extra `plot`")
    if path.suffix.lower() not in (".png", ".pdf", ".svg") or not path.parent.is_dir() or path.is_dir():
        raise InputValueError(
            f"plot={str(path)!r}: expected a .png, .pdf or .svg file in a folder that exists"
        )
    return path
