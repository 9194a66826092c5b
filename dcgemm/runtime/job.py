"""A job: operations that run in turn, with one cluster, budget, lease, set of fingerprints and event stream.

Every operation takes the same path: look at the output, plan, compute what is left, check it, and seal it.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from dask.system import CPU_COUNT

from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, size_of, whole
from dcgemm.errors import ComputeError, InputValueError, OperandChangedError
from dcgemm.io.checkpoint.keeper import LeaseKeeper, held
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.storage.location import Location
from dcgemm.io.views.base import leaves
from dcgemm.io.zarr.metadata import Json
from dcgemm.io.zarr.opening import open_zarr
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.connect import connect
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.fingerprints import OperandFingerprints
from dcgemm.runtime.memory import naming_least_budget
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting import events
from dcgemm.runtime.reporting.progress import ProgressBar
from dcgemm.runtime.reporting.report import Report, Tally
from dcgemm.runtime.staging import Staging
from dcgemm.runtime.workers.info import Workers, describe_worker

State = Callable[[Options], Operation[Any]]
"""Checks a call and opens its operands. It is called again, with other budgets, if the first is too small."""
_MOST_LISTED = 4  # places of one operand


class Performed(NamedTuple):
    operation: Operation[Any]
    plan: Plan
    report: Report | None = None  # None after a dry run
    computed: bool = False  # its output did not hold the result already


class Job:
    """A context manager. It connects to its cluster and takes its lease only when it first needs them."""

    def __init__(self, options: Options, listener: events.Listener) -> None:
        self.options, self.fingerprints = options, OperandFingerprints()
        self._stack, self._bar = contextlib.ExitStack(), ProgressBar(options.progress)
        self._listeners: list[events.Listener] = [listener, self._bar]
        self._keepers: dict[str, LeaseKeeper] = {}
        self._staging = Staging(self._stack, options.timeout)
        self._stack.callback(self._bar.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def emit(self, event: events.Event) -> None:
        for listener in self._listeners:
            listener(event)

    def lease(self, location: Location) -> LeaseKeeper:
        """Give the lease on the job's output, or on the group of its intermediate arrays."""
        if location.url not in self._keepers:
            self._keepers[location.url] = self._stack.enter_context(held(location))
        return self._keepers[location.url]

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self._stack.enter_context(connect(self.options))

    def executor(self, operands: Iterable[Operand]) -> Executor:
        """Wait for workers, all of which must see the stored operands."""
        found = (leaf for operand in operands for leaf in leaves(operand.stored))
        stored = [leaf for leaf in found if not isinstance(leaf, DaskSource)]
        cluster, options = self.cluster, self.options
        ask = functools.cache(partial(cluster.wait_for_workers, (), options.timeout))
        self.emit(events.Connecting(cluster))
        infos = cluster.wait_for_workers(stored, options.timeout)
        workers = Workers(infos, options.memory, options.device_memory, ask)
        self.emit(events.Connected(workers.resources.memory))
        return Executor(cluster, workers, options.timeout, self.emit)

    def make_readable(self, operands: Sequence[Operand]) -> None:
        """Compute the Dask arrays among them. Each stays in scratch until the job ends."""
        for operand in operands:
            if any(isinstance(leaf, PlannedSource) for leaf in leaves(operand.stored)):
                raise InputValueError(
                    f"{operand.name} is the result of a dry run, which has a plan but no array"
                )
        if lazy := [operand for operand in operands if operand.lazy]:
            self._staging.store(lazy, self.cluster)

    def begin_step(self, name: str, operands: Iterable[Operand], plan: Plan | None) -> None:
        self.emit(events.StepBegan(name, {x.name: _listed(x.places) for x in operands}, plan))

    def plan(self, state: State, options: Options) -> Performed:
        """Plan an operation without looking at its output. A budget other than the job's is supposed."""
        operation = _stated(state, options)
        workers = self.executor(operation.read).workers
        if options.memory and options.memory != self.options.memory:
            workers = workers.given(options.memory)
        return Performed(operation, _planned(operation, workers))

    def perform(self, state: State, options: Options, step: str = "") -> Performed:
        """Run an operation, or return at once if its output holds the result already."""
        tally = Tally(time.perf_counter())
        with naming_least_budget(lambda memory: self.plan(state, replace(options, memory=memory))):
            operation = _stated(state, options)
            contents = replace(operation.contents, call=partial(operation.record, self.fingerprints))
            finished = operation.output.check(contents, self.lease)
            if operation.reads_to_plan and not options.dry_run:
                contents.call()  # which takes the fingerprints, before anything is read
            executor = self.executor(operation.read) if finished is None else None
            plan = _planned(operation, executor.workers if executor else self._own_workers())

        self.begin_step(step, operation.read, plan)
        self._listeners.append(tally)
        try:
            if finished is not None:
                self.emit(events.Resumed(1, plan.flops))
            if options.dry_run:
                return Performed(operation, plan)
            if executor:
                verification = self._produce(operation, plan, replace(contents, sums=plan.sums), executor)
            else:
                verification = self._verify_finished(operation, finished or {})
        finally:
            self._listeners.remove(tally)
        unguarded = tuple(operand.name for operand in operation.read if operand.stored.unguarded)
        self.emit(events.StepEnded(report := tally.report(plan, unguarded, verification)))
        return Performed(operation, plan, report, finished is None)

    def _own_workers(self) -> Workers:
        """Stand in for the workers, of which a result that is finished needs none."""
        return Workers([describe_worker(self.options.threads or CPU_COUNT)], self.options.memory)

    def _produce(
        self, operation: Operation[Any], plan: Plan, contents: Contents, executor: Executor
    ) -> Json | None:
        """Compute and seal the output. Returns the verdict, if there was a verification."""
        verification = None
        operands = contents.call()["operands"]  # which takes the fingerprints, before anything is read
        place = operation.output.location
        resumes = bool(place and not place.resident) and all(x["fingerprint"] for x in operands.values())
        self.emit(events.Keeping(resumes))
        self.make_readable(operation.read)
        operation.inspect(plan, executor)
        with operation.output.writing(contents, plan.chunks, self.lease) as run:
            if run.computed:
                self.emit(events.Resumed(1, plan.flops))
            else:
                operation.compute(plan, run, executor)
                verdict = (
                    operation.verification(plan, run.result()).run(executor)
                    if operation.options.verify
                    else None
                )
                if changed := self.fingerprints.changed(operation.read):
                    # Or changing it back would make the mixture resumable.
                    run.forget([whole(contents.shape)])
                    self.emit(events.Keeping(resumes=False))
                    raise OperandChangedError.of(changed.name, changed.place)
                if verdict is not None and not verdict.ok:
                    run.forget(bad := [_region(block, contents.shape) for block in verdict.bad_blocks])
                    self.emit(events.Keeping(resumes, sum(map(size_of, bad)) / math.prod(contents.shape)))
                    raise ComputeError(f"the result was not finished, as it failed its check. {verdict}")
                verification = None if verdict is None else verdict.to_dict()
            return run.seal(executor.map, verification)

    def _verify_finished(self, operation: Operation[Any], record: Json) -> Json | None:
        """Check an earlier call's result, if that is asked for and has not been done."""
        verification: Json | None = record.get("verification")
        if verification or not operation.options.verify or record.get("into") == "c":
            return verification
        result = open_zarr("out", operation.output.array(), operation.options, None)
        verdict = operation.verification(None, result).run(self.executor(operation.read))
        if not verdict.ok:
            raise ComputeError(f"the finished result fails its check. {verdict}")
        return verdict.to_dict()


def _listed(places: Sequence[str]) -> str | None:
    more = f" and {len(places) - _MOST_LISTED:,} more" * (len(places) > _MOST_LISTED)
    return ", ".join(places[:_MOST_LISTED]) + more or None


def _stated(state: State, options: Options) -> Operation[Any]:
    operation = state(options)
    if operation.options.verify and operation.unverifiable:
        raise InputValueError(operation.unverifiable)
    return operation


def _planned(operation: Operation[Any], workers: Workers) -> Plan:
    plan: Plan = operation.plan(workers)
    if operation.options.verify:
        operation.verification(plan, operation.output.planned(operation.contents, plan.chunks)).plan(workers)
    return plan


def _region(block: tuple[slice, ...], shape: Shape) -> Region:
    return tuple(range(length)[part] for length, part in zip(shape, block, strict=True))
