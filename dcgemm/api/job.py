"""A job of several steps, each of which stores one array in a Zarr group."""

import contextlib
import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import numpy as np

from dcgemm.api.arguments.operands import Opener
from dcgemm.api.call import Call, Statement, Step, result_of, started
from dcgemm.api.gemm import gemm
from dcgemm.api.hemm import hemm, symm
from dcgemm.api.herk import herk
from dcgemm.api.map import state_map
from dcgemm.api.quadform import quadform
from dcgemm.api.result import Result
from dcgemm.api.series import series
from dcgemm.api.transpose import transpose
from dcgemm.api.types import CallOptions, JobOptions, OperandLike, PathLike
from dcgemm.core.options import Options, checked, label
from dcgemm.errors import InputTypeError, InputValueError, OperandChangedError
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output, refuse_overlap
from dcgemm.io.outputs.group import GroupOutput
from dcgemm.io.zarr.metadata import Json
from dcgemm.io.zarr.opening import ZarrGroup
from dcgemm.runtime import job as runtime
from dcgemm.runtime.memory import naming_least_budget
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.events import StepsPlanned
from dcgemm.runtime.reporting.report import Report

P = ParamSpec("P")

_OF_ONE_ARRAY = CallOptions.__optional_keys__ - JobOptions.__optional_keys__
_OF_A_STEP = {
    *_OF_ONE_ARRAY,
    "device",
    "precision",
    "method",
    "compressors",
    "attrs",
    "missing",
    "verify",
} - {"run_id"}


def job(
    out: PathLike,
    *,
    name: str = "job",
    inputs: Mapping[str, OperandLike] | None = None,
    parameters: Mapping[str, Any] | None = None,
    **options: Unpack[JobOptions],
) -> "Job":
    """Begin a job of several steps, each of which stores one array in a Zarr group.

    Use it in a `with` statement. The steps share one lease, budget, progress bar and entry on the live
    page, and each input is fingerprinted once. The same program twice resumes.

    Parameters
    ----------
    out
        The path or URL of the group to create.
    name
        What the job is called on the live page and in the group's record.
    inputs, parameters
        The operands and the other values that decide the result, by name. If they are given, another call
        with the same `out` is refused before any step runs. A parameter is JSON or a NumPy array.
    **options
        The options of `gemm` that concern a whole job, which `JobOptions` lists.

    Returns
    -------
    Job
        Its methods are the steps.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> x = np.array([[2.0, 0, 0], [0, 0, 4]])
    >>> with dcgemm.job("out.zarr", name="whiten") as job:
    ...     r = job.herk(x, "covariance")
    ...     w = job.map(lambda r: np.linalg.inv(np.linalg.cholesky(r)), r, "weights", core=2, key="v1")
    ...     white = job.gemm(w, x, "white")
    >>> white.array[:]
    array([[1., 0., 0.],
           [0., 0., 1.]])
    """
    return Job(out, name, inputs, parameters, options)


def _as_step(operation: Callable[P, Result]) -> Callable[Concatenate["Job", P], Result]:
    signature = inspect.signature(operation)

    def step(self: "Job", /, *arguments: P.args, **keywords: P.kwargs) -> Result:
        bound = signature.bind(*arguments, **keywords)
        bound.arguments["out"] = Step(partial(self._step, bound.arguments.get("out"), True))
        return operation(*bound.args, **bound.kwargs)

    step.__name__, step.__doc__ = (
        operation.__name__,
        f"Run `dcgemm.{operation.__name__}` as a step, whose name is `out`.",
    )
    return step


class Job:
    """The steps of a job, which `dcgemm.job` begins. Each runs when it is called, and returns its `Result`.

    `gemm`, `herk`, `hemm`, `symm`, `quadform`, `series` and `transpose` take the arguments of the functions
    of those names, with the name of an array in the group as `out`. A step that is named `work/…` is
    removed when the job is finished.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> with dcgemm.job("powers.zarr") as job:
    ...     square = job.gemm(np.eye(2), np.eye(2), "work/square")
    ...     job.attrs["shape"] = job.herk(square, "fourth").array.shape
    >>> list(job.group.array_keys()), job.group.attrs["shape"]
    (['fourth'], [2, 2])
    """

    gemm, herk, hemm, symm = _as_step(gemm), _as_step(herk), _as_step(hemm), _as_step(symm)
    quadform, series, transpose = _as_step(quadform), _as_step(series), _as_step(transpose)

    def __init__(
        self,
        out: Any,
        name: str,
        inputs: Mapping[str, Any] | None,
        parameters: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._options = Options.parse(options)
        if given := sorted(key for key in _OF_ONE_ARRAY if options.get(key) is not None):
            raise InputTypeError(
                f"{given[0]} describes one array, and a job writes several. Give it to a step"
            )
        if not isinstance(out, str | os.PathLike):
            raise InputTypeError("out is the path or URL of a Zarr group to create")
        place = open_output(out, self._options).location
        assert place
        self._name, self._inputs, self._parameters = checked("name", name, label), inputs, parameters
        self._group, self._lazy = GroupOutput(place, self._name, self._options), dict[str, DaskSource]()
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
            self._running = stack.enter_context(started(self._name, self._options, self._group.location))
            inputs = {
                name: Opener(name, self._options, self._group.location, self._lazy)(x)
                for name, x in (self._inputs or {}).items()
            }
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

    def map(
        self,
        function: Callable[..., Any],
        x: "OperandLike | tuple[OperandLike, ...]",
        out: str,
        *,
        core: int | Sequence[int] = 0,
        key: Any = None,
        shape: Sequence[int] | None = None,
        **options: Unpack[CallOptions],
    ) -> Result:
        """Store a function of the last axes of an array, computed on the workers.

            result[i, …] = function(x[i, …])    for each index i of the leading axes

        Parameters
        ----------
        function
            It gets the last `core` axes whole, with any number of leading ones, and returns an array with
            the same leading axes. It may be called more than once for the same values.
        x
            An operand, or a tuple of them, whose leading axes broadcast, for as many arguments.
        out
            The name of the result in the group.
        core
            How many last axes the function needs whole: one number, or one for each operand.
        key
            Text or numbers that change whenever the function does. Without it, the step does not resume.
        shape
            The shape of the result. Unless it and `dtype` are given, a trial of the function finds them.
        **options
            The options that describe this array, such as `dtype`, `chunks` and `dims`.

        Returns
        -------
        Result
            The array, with the plan and the report of the step.

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> with dcgemm.job("spectra.zarr") as job:
        ...     values = job.map(np.linalg.eigvalsh, np.diag([3.0, 1.0])[None], "values", core=2, key=1)
        >>> values.array[:]
        array([[1., 3.]])
        """
        return self._step(out, key is not None, partial(state_map, function, x, core, key, shape), options)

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
        steps = {str(group.location.child(name)) for name in group.visited}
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
