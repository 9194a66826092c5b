"""One call of a workflow: its options, its inputs, and the job that computes it."""

import importlib.util
import os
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
from dcgemm.errors import InputTypeError, InputValueError

from .named import Named, stored
from .outcome import Outcome
from .steps import Steps

_OF_ONE_ARRAY = "chunks", "shards", "compressors", "dims", "run_id"


class Workflow:
    def __init__(self, name: str, out: Any, plot: Any, options: Mapping[str, Any]) -> None:
        self.name, self.given, self.options = name, dict(options), Options.parse(options)
        for option in _OF_ONE_ARRAY:
            if options.get(option) is not None:
                raise InputTypeError(f"{option} describes one array, and a workflow writes several")
        self.plot = plot and _checked_plot(Path(plot).expanduser())
        self.outcome, self._inputs = Outcome(), dict[str, dcgemm.View]()
        self._temporary = None
        if out is None:
            self._temporary = tempfile.mkdtemp(prefix="dcgemm-", dir=self.options.scratch)
            self._remove = weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
            out = Path(self._temporary, "out.zarr")
        if not isinstance(out, str | os.PathLike):
            raise InputTypeError("out is the path or URL of a Zarr group to create")
        self.path = _absolute(out)

    def open(self, name: str, given: Any) -> dcgemm.View:
        """Open an input, which the result then depends on."""
        if given is None:
            raise InputValueError(f"{name} is missing. Give it, or simulate it")
        if hasattr(given, "drop_vars"):  # xarray's coordinates would clash with ours
            given = given.drop_vars(list(given.coords))
        self._inputs[name] = dcgemm.open(given, storage_options=self.options.storage_options)
        return self._inputs[name]

    def group_at(self, path: Any) -> zarr.Group | None:
        storage_options = self.options.storage_options if "://" in (path := _absolute(path)) else None
        try:
            return zarr.open_group(path, mode="r", storage_options=storage_options)
        except (ValueError, OSError):  # opening it as an array will say what is wrong
            return None

    def complex_type(self, data: Named) -> Any:
        """Take the data's precision, whatever that of the weights and the steering vectors."""
        try:
            dtype = np.dtype(self.options.dtype or np.result_type(data.values.dtype, np.complex64))
        except TypeError:
            dtype = None
        if dtype not in (np.complex64, np.complex128):
            raise InputValueError(f"dtype={self.options.dtype!r}: expected complex64 or complex128")
        return dtype

    def carry_out(self, compute: Callable[[Steps], object], **parameters: Any) -> bool:
        """Run what is left of `compute`, which `parameters` and the inputs decide. False after a dry run."""
        options = {name: value for name, value in self.given.items() if name != "dtype"}
        job = dcgemm.job(self.path, name=self.name, inputs=self._inputs, parameters=parameters, **options)
        with job:
            steps = Steps(job)
            job.run(lambda _: compute(steps))
        if job.planning:
            self.outcome.plans = {name: plan for name, plan in job.plans.items() if name in steps.products}
            return False
        self.outcome.group = job.group
        self.outcome.reports = {
            name: report for name, report in job.reports.items() if name in steps.products
        }
        if self.options.report and (report := Path(self.options.report)).exists():
            for name in self.outcome.reports:  # where programs look for each product's page
                shutil.copyfile(report, report.with_stem(f"{report.stem}-{Path(name).name}"))
        if self._temporary:  # which lasts while any of its arrays is in use
            self._remove.detach()
            weakref.finalize(self.outcome.group.store, shutil.rmtree, self._temporary, ignore_errors=True)
        return True

    def result(self, name: str) -> Named:
        return stored(self.outcome[name], self.outcome[name].metadata.dimension_names)

    def draw(self, *arguments: Any) -> None:
        if self.plot:
            from . import plots  # Matplotlib is optional

            plots.save(getattr(plots, self.name)(*arguments), self.plot)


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
