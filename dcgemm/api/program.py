"""Runs an operation that takes several steps: inside the caller's job, or as a job of its own.

A job of its own keeps its intermediate arrays in a group in scratch, which lasts until the result is whole.
"""

import contextlib
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dcgemm.api.arguments.operands import WithCoordinates, with_numbers
from dcgemm.api.call import Call, Statement, Step, perform, result_of
from dcgemm.api.group_job import OF_ONE_ARRAY, GroupJob
from dcgemm.api.map import state_map
from dcgemm.api.result import Result
from dcgemm.api.views.view import View, pinned
from dcgemm.core.arrays import DType
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.units import Units
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.labels import AxisLabel, Labels, coordinates, name_axes
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output, refuse_overlap
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.views.base import leaves
from dcgemm.io.zarr.metadata import Json
from dcgemm.io.zarr.scratch import scratch_location
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.reporting.report import combined

_OF_THE_RESULT = {*OF_ONE_ARRAY, "attrs", "compressors"}
_USUAL_BUDGET = 512 << 20  # by which to size blocks, if the call gives none


@dataclass(frozen=True)
class Steps:
    """What a program works with. Its views have no labels: it gives those to its result alone."""

    job: GroupJob
    inputs: Mapping[str, Operand]
    prefix: str  # of the intermediate arrays' names
    last: Any  # runs the step that stores the result, as `Step.run` does
    options: Mapping[str, Any]  # of the call

    @property
    def budget(self) -> int:
        return (self.job._supposed or self.job._options).memory or _USUAL_BUDGET

    def work(self, name: str) -> Any:
        """Give the `out` of an intermediate array."""
        return Step(partial(self.job._step, f"work/{self.prefix}{name}", True))

    def result(self, labels: Labels, units: Units = ()) -> Any:
        """Give the `out` of the result."""
        own = {name: value for name, value in self.options.items() if name in _OF_THE_RESULT - {"dtype"}}
        return Step(
            lambda state, keywords: self.last(partial(labelled, state, labels, units), {**keywords, **own})
        )

    def view(self, x: Any) -> View:
        """Open an input or a step's result once, for any number of later steps."""
        operand = self.job._opener("x")(x)
        return pinned(replace(operand, stored_labels=(AxisLabel(),) * len(operand.shape), units=(), attrs={}))

    def map(
        self, function: Callable[..., Any], operands: Mapping[View, int], out: Any, shape: Shape, dtype: DType
    ) -> Result:
        """Store a function of operands, each with the number of its core axes."""
        state = partial(state_map, function, tuple(operands), [*operands.values()], "1", shape)
        return perform("map", state, out, {"dtype": dtype})


Program = Callable[[Steps], Result]


def labelled(state: Statement, labels: Labels, units: Units, call: Call) -> Operation[Any]:
    operation, unnamed = state(call), [f"{call.output.axis_prefix}axis_{axis}" for axis in range(len(labels))]
    dims = name_axes(labels, unnamed, call.options.dims)
    operation.contents = replace(
        operation.contents, dims=dims, coordinates=coordinates(labels, dims), units=units
    )
    return operation


def run_program(
    name: str,
    program: Program,
    inputs: Mapping[str, Any],
    parameters: Json,
    out: Any,
    options: Mapping[str, Any],
) -> Result:
    """`parameters` and the `inputs` must decide the result."""
    inputs = {key: WithCoordinates(x) for key, x in inputs.items()}
    if not isinstance(out, Step):
        return _OwnJob(name, inputs, parameters, out, options).carry_out(program)
    job, step = out.job, out.name
    opened = {key: with_numbers(job._opener(key)(x)) for key, x in inputs.items()}
    shared = {key: value for key, value in options.items() if key not in _OF_THE_RESULT}

    def last(state: Statement, keywords: Mapping[str, Any]) -> Result:
        return out.run(state, {**shared, **keywords})

    job._group.member(step)  # which checks the name
    return program(Steps(job, opened, f"{step.removeprefix('work/')}-", last, options))


class _OwnJob(GroupJob):
    def __init__(
        self, name: str, inputs: Mapping[str, Any], parameters: Json, out: Any, options: Mapping[str, Any]
    ) -> None:
        self._keywords, self._out = options, out
        self._place = open_output(out, parsed := Options.parse(options)).location
        self._resumes = bool(self._place and not self._place.resident)
        work = scratch_location(self._place, parsed, lasting=self._resumes)
        shared = {key: value for key, value in options.items() if key not in _OF_THE_RESULT}
        self._call_record = {
            "operation": name,
            **parameters,
            "arithmetic": parsed.dtype and str(parsed.dtype),
        }
        super().__init__(work, name, inputs, self._call_record, shared)
        self._shown, self._group.is_scratch = self._place, True
        self._only_planned = False  # the last step's operands, which so cannot be used to verify it
        self._last: Callable[[Options], Operation[Any]] | None = None

    def carry_out(self, program: Program) -> Result:
        results: list[Result] = []
        began = time.perf_counter()

        def steps(_: GroupJob) -> None:
            if not self.planning and self._is_done():
                results.append(self._perform(self._last))
            else:
                results.append(program(Steps(self, self._opened, "", self._finish, self._keywords)))

        try:
            with self:
                refuse_overlap(
                    self._place, [(x.name, place) for x in self._opened.values() for place in x.places]
                )
                self._opened = {name: with_numbers(x) for name, x in self._opened.items()}
                self.run(steps)
        except BaseException as error:
            if not self._resumes or isinstance(error, np.linalg.LinAlgError):
                with contextlib.suppress(OSError):
                    self._remove_work()
            raise
        self._remove_work()
        plan, reports = (
            max(self.plans.values(), key=lambda plan: (plan.flops, plan.seconds)),
            [*self.reports.values()],
        )
        report = combined(reports, time.perf_counter() - began) if reports else None
        if report and self._options.verify and not report.verification:
            warnings.warn(f"verify checks products, and this {self._name} had none", stacklevel=1)
        return replace(results[-1], plan=plan, report=report)

    def _finish(self, state: Statement, keywords: Mapping[str, Any]) -> Result:
        own = Options.parse(keywords)
        given = {key: getattr(own, key) for key, value in keywords.items() if value is not None}

        def stated(options: Options) -> Operation[Any]:
            operation = state(self._call(replace(options, verify=False, **given), self._out))
            # The intermediate arrays will be gone when the same call comes again.
            operation.stand_for(self._call_record, [*self._opened.values()])
            if options.verify and not operation.unverifiable and not self._only_planned:
                operation.options = replace(operation.options, verify=True)
            return operation

        self._last = stated
        return self._perform(stated)

    def _perform(self, stated: Any) -> Result:
        if self._supposed:
            performed = self._job.plan(stated, self._supposed)
        else:
            performed = self._job.perform(stated, self._options, self._name)
        self.plans[self._name] = performed.plan
        if performed.report:
            self.reports[self._name] = performed.report
        return result_of(performed)

    def _is_done(self) -> bool:
        """Say whether the output holds the result. It raises if something else is in the way."""
        assert self._last
        operation = self._last(self._options)
        contents = replace(operation.contents, call=partial(operation.record, self._job.fingerprints))
        done = operation.output.check(contents, self._job.lease) is not None
        self._only_planned = done and any(
            isinstance(leaf, PlannedSource) for x in operation.read for leaf in leaves(x.stored)
        )
        return done

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """The group is never finished, but removed."""

    def _remove_work(self) -> None:
        if self._group.steps and not self._options.dry_run:
            with storage_errors(f"removing {self._group.location}"):
                self._group.location.delete_all()
