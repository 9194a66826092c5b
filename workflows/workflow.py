"""One call of a workflow: its options, its inputs, and the job that computes it."""

import importlib.util
import os
import shutil
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import dcgemm
from dcgemm.core.options import Options
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.view_flags import with_views

from .named import Named, stored
from .outcome import Outcome
from .steps import Steps

_USUAL_BUDGET = 8 << 30  # for the tables, if the call gives none
_OF_ONE_ARRAY = "chunks", "shards", "compressors", "dims", "run_id"


class Workflow:
    def __init__(self, name: str, out: Any, plot: Any, options: Mapping[str, Any]) -> None:
        self.flags_absent = str(options.get("missing")).lower() == "flag"
        self.name, self.given = name, dict(options)
        if self.flags_absent:
            self.given["missing"] = "fill"
        self.options = Options.parse(self.given)
        self.budget = self.options.memory or _USUAL_BUDGET
        self._indexes: dict[str, tuple[str, Any]] = {}  # of xarray's inputs, with the first that had each
        self._data: dcgemm.View | None = None
        for option in _OF_ONE_ARRAY:
            if options.get(option) is not None:
                raise InputTypeError(f"{option} describes one array, and a workflow writes several")
        self.plot = plot and _checked_plot(Path(plot).expanduser())
        self.outcome, self._inputs = Outcome(), dict[str, dcgemm.View]()
        self.seconds = 0.0  # that the job took, unless an earlier run had done some of it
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
        if hasattr(given, "drop_vars") and given.coords:  # xarray's coordinates would clash with ours
            self._check_coordinates(name, given)
            given = given.drop_vars(list(given.coords))
        self._inputs[name] = dcgemm.open(given, storage_options=self.options.storage_options)
        return self._inputs[name]

    def viewed(self, given: Any, samples: Any, index: Any) -> Any:
        """Apply `input_samples` and `input_slice` to the main input."""
        flags = {"input": given, "input_samples": samples, "input_slice": index}
        return with_views(flags | {"storage_options": self.options.storage_options})["input"]

    def absence(self, data: Named) -> list[Named]:
        """Give the factor that flags a recording's missing frames, and absent chunks if that is asked for."""
        self._data = view = data.values
        if not self.flags_absent and "frame_axes" not in view.attrs:
            return []
        alike = tuple(slice(1 if axis in view.attrs.get("frame_axes", ()) else None) for axis in view.dims)
        present = view.present()[alike] if "frame_axes" in view.attrs else view.present()
        self.flags_absent = True
        return [Named(self.open("present", present), data.axes)]

    @property
    def paths(self) -> list[str]:
        """Those of the inputs."""
        return [path for view in self._inputs.values() for path in view.paths]

    def group_at(self, path: Any) -> zarr.Group | None:
        storage_options = self.options.storage_options if "://" in (path := _absolute(path)) else None
        try:
            return zarr.open_group(path, mode="r", storage_options=storage_options)
        except (ValueError, OSError):  # opening it as an array will say what is wrong
            return None

    def begun(self) -> list[str]:
        """List the steps of the unfinished run that this call is to resume, if there is one."""
        group = None if self.options.overwrite else self.group_at(self.path)
        record: Any = {} if group is None else group.attrs.get("dcgemm_workflow")
        return (
            list(record.get("steps", ())) if isinstance(record, dict) and not record.get("finished") else []
        )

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
        began = time.perf_counter()
        with job:
            steps = Steps(job)
            job.run(lambda _: compute(steps))
        if job.planning:
            self.outcome.plans = {name: plan for name, plan in job.plans.items() if name in steps.products}
            return False
        self.outcome.group = job.group
        if job.reports.keys() == job.plans.keys() and not any(x.flops_resumed for x in job.reports.values()):
            self.seconds = (time.perf_counter() - began) * bool(job.reports)
        self.outcome.reports = {
            name: report for name, report in job.reports.items() if name in steps.products
        }
        self._warn_of_absent_chunks(job)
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

    def _check_coordinates(self, name: str, given: Any) -> None:
        for axis, index in given.indexes.items():
            first, known = self._indexes.setdefault(axis, (name, index))
            if len(known) == len(index) and not known.equals(index):
                raise InputValueError(
                    f"{first} and {name} have different coordinates along {axis!r}. Align them first, with "
                    "xarray.align or reindex"
                )
        warnings.warn(
            f"the result will not have the coordinates of {name} ({', '.join(map(str, given.coords))}). Pass "
            "frequencies as frequency, and drop the others with drop_vars",
            stacklevel=1,
        )

    def _warn_of_absent_chunks(self, job: dcgemm.Job) -> None:
        """The reports also count those of the flags, which are as they should be."""
        counted = any(report.absent_chunks for report in job.reports.values())
        if (
            counted
            and not self.flags_absent
            and not self.given.get("missing")
            and self._data
            and not self._data.present().all()
        ):
            warnings.warn(
                "the input has absent chunks, which were read as its fill value and so lower each mean. With "
                'missing="flag" they get no weight, and with missing="fill" this warning goes',
                stacklevel=1,
            )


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
