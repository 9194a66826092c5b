"""The machinery of a job that fills a group: it plans and runs steps, and keeps the group's record."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from dcgemm.api.arguments.operands import Opener
from dcgemm.api.call import Call, Statement, result_of, started
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, JobOptions
from dcgemm.core.options import Options, checked, label
from dcgemm.errors import InputTypeError, InputValueError, OperandChangedError
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output, refuse_overlap
from dcgemm.io.outputs.group import GroupOutput
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.metadata import Json
from dcgemm.io.zarr.opening import ZarrGroup
from dcgemm.runtime import job as runtime
from dcgemm.runtime.memory import naming_least_budget
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.events import StepsPlanned
from dcgemm.runtime.reporting.report import Report

OF_ONE_ARRAY = CallOptions.__optional_keys__ - JobOptions.__optional_keys__
_OF_A_STEP = {
    *OF_ONE_ARRAY,
    "device",
    "precision",
    "method",
    "compressors",
    "attrs",
    "missing",
    "verify",
} - {"run_id"}


class GroupJob:
    """A job whose steps are statements. `dcgemm.Job` adds the operations to it."""

    def __init__(
        self,
        out: Any,
        name: str,
        inputs: Mapping[str, Any] | None,
        parameters: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._options = Options.parse(options)
        if given := sorted(key for key in OF_ONE_ARRAY if options.get(key) is not None):
            raise InputTypeError(
                f"{given[0]} describes one array, and a job writes several. Give it to a step"
            )
        if not isinstance(out, str | os.PathLike | Location):
            raise InputTypeError("out is the path or URL of a Zarr group to create")
        place = out if isinstance(out, Location) else open_output(out, self._options).location
        assert place
        self._shown: Location | None = place  # as the output, on the live page
        self._opened: dict[str, Operand] = {}  # the inputs
        self._name, self._inputs, self._parameters = checked("name", name, label), inputs, parameters
        self._group, self._lazy = GroupOutput(place, self._name, self._options), dict[str, DaskSource]()
        self._place_of = functools.cache(lambda step: str(place.child(step)))
        self._stack = contextlib.ExitStack()
        self._running: runtime.Job | None = None
        self._supposed: Options | None = self._options if self._options.dry_run else None  # while it plans
        self.plans: dict[str, Plan] = {}
        """The plan of each step, by name."""
        self.reports: dict[str, Report] = {}
        """The report of each step that this run has computed, by name."""

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of the group. What is put here is stored when the job is finished."""
        return self._group.attributes

    @property
    def planning(self) -> bool:
        """Whether steps are only being planned, so that their results have shapes and types but no values."""
        return self._supposed is not None

    @property
    def group(self) -> ZarrGroup:
        """The finished group."""
        if not self._group.finished:
            raise InputValueError("the job is not finished, so it has no group to give")
        return self._group.opened()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._running = stack.enter_context(started(self._name, self._options, self._shown))
            self._opened = inputs = {name: self._opener(name)(x) for name, x in (self._inputs or {}).items()}
            self._keep_clear_of(inputs.values())
            if not self.planning:
                self._group.check(
                    self._record(inputs), declared=self._inputs is not None or self._parameters is not None
                )
            stack.push(self._end)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self._stack.__exit__(*error)
        finally:
            self._running = None

    def run(self, program: Callable[[Self], object]) -> None:
        """Plan all the steps of a program, and then call it again to run them.

        So a step that cannot work is refused before anything is written, and the progress is that of the
        whole job. If a job with declared inputs is finished already, the program is not called.

        Parameters
        ----------
        program
            A function of the job, which calls its steps. While `planning` is true, results have no values.

        Examples
        --------
        >>> import dcgemm
        >>> with dcgemm.job("gram.zarr") as job:
        ...     job.run(lambda job: job.herk([[3.0, 4.0]], "gram"))
        >>> job.group["gram"][:]
        array([[25.]])
        """
        if self._group.finished and self._group.declared:
            self._group.visited |= self._group.steps.keys()
            return
        with naming_least_budget(lambda memory: self._plan(program, replace(self._options, memory=memory))):
            self._plan(program, self._options)
        self._job.emit(StepsPlanned({name: plan.seconds for name, plan in self.plans.items()}))
        if not self.planning:
            self.plans.clear()
            program(self)

    @property
    def _job(self) -> runtime.Job:
        if not self._running:
            raise InputValueError("a job's steps run inside its `with` statement")
        return self._running

    def _opener(self, name: str) -> Opener:
        return Opener(name, self._options, self._group.location, self._lazy)

    def _call(self, options: Options, out: Any) -> Call:
        # A supposed budget would choose other chunks for a Dask operand.
        lazy = self._lazy if options.memory == self._options.memory else {}
        return Call(options, out, self._job, lazy)

    def _plan(self, program: Callable[[Self], object], options: Options) -> None:
        before, visited = self._supposed, set(self._group.visited)
        self._supposed = replace(options, dry_run=True)
        try:
            program(self)
        finally:
            self._supposed, self._group.visited = before, visited

    def _step(self, name: Any, resumes: bool, state: Statement, keywords: Mapping[str, Any]) -> Result:
        own = Options.parse(keywords)
        given = [key for key, value in keywords.items() if value is not None]
        if refused := set(given) - _OF_A_STEP:
            raise InputTypeError(
                f"{min(refused)} is not an option of one step. Give it to dcgemm.job, if that takes it"
            )
        shared = replace(self._supposed or self._options, attrs=None, verify=False)
        options, member = (
            replace(shared, **{key: getattr(own, key) for key in given}),
            self._group.member(name, resumes),
        )

        def stated(options: Options) -> Operation[Any]:
            operation = state(self._call(options, member))
            self._keep_clear_of(operation.given)
            if self._options.verify and "verify" not in given and not operation.unverifiable:
                operation.options = replace(operation.options, verify=True)
            return operation

        if self.planning:
            with naming_least_budget(lambda memory: self._job.plan(stated, replace(options, memory=memory))):
                performed = self._job.plan(stated, options)
        else:
            performed = self._job.perform(stated, options, name)
            if self._group.steps.get(name) is not True:
                self._group.begin(lease := self._lease())
                self._group.note(lease, {name: True})
            if performed.report and performed.computed:
                self.reports[name] = performed.report
        self.plans[name] = performed.plan
        self._group.visited |= {name, *(performed.operation.contents.coordinates if member.groups else ())}
        return result_of(performed)

    def _keep_clear_of(self, operands: Iterable[Operand]) -> None:
        """Refuse an operand that overlaps the group, unless it is one of this run's steps."""
        group = self._group
        steps = set(map(self._place_of, group.visited))
        for operand in operands:
            try:
                refuse_overlap(
                    group.location, [(operand.name, place) for place in operand.places if place not in steps]
                )
            except InputValueError as error:
                raise InputValueError(f"the job's group overlaps {operand.name}: {error}") from None

    def _record(self, inputs: Mapping[str, Operand]) -> Json:
        """Describe the call, for the group's record of it."""
        call = {name: getattr(self._options, name) for name in ("method", "precision", "missing", "attrs")}
        call |= {name: checked(name, value, _described) for name, value in (self._parameters or {}).items()}
        for name, operand in inputs.items():
            call[name] = {
                "path": operand.place,
                "fingerprint": operand.identify(self._job.fingerprints.of(operand)),
            }
        return call

    def _lease(self) -> Lease:
        return self._job.lease(self._group.location).lease

    def _end(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Finish the group, if the steps have all run and no input has changed."""
        if self.planning:
            return
        changed = None if error or self._group.finished else self._job.fingerprints.changed()
        if changed or isinstance(error, OperandChangedError):
            self._group.discard(self._lease())
        if changed:
            raise OperandChangedError.of(changed.name, changed.place)
        if not error:
            self._group.finish(self._lease)


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        operand = Operand.of("", ArraySource(value))
        return {"fingerprint": operand.identify(operand.stored.fingerprint())}
    return value.name if isinstance(value, np.dtype) else json.loads(json.dumps(value, allow_nan=False))
