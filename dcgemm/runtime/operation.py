"""The path that every operation takes: look at the output, plan, compute what is left, check it, seal it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from dcgemm.algorithms.verify.verdict import Verdict
from dcgemm.api.arguments.operands import open_input
from dcgemm.api.result import Result
from dcgemm.api.session import executor_for, look_for_gpus, note_finished, staged
from dcgemm.core.limits import check_chunks, check_shape
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape
from dcgemm.errors import ComputeError
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.source import Source
from dcgemm.io.zarr.metadata import Json
from dcgemm.runtime.dask.survey import WorkerInfo, own_offer
from dcgemm.runtime.events import Planned, Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.fingerprints import Witness
from dcgemm.runtime.map import Errand, Errands, Item, Value
from dcgemm.runtime.report import Tally

LookForGpus = Callable[[], Sequence[WorkerInfo]]


class Choice(Protocol):
    """What an operation's planning comes to."""

    @property
    def plan(self) -> Any:
        """An outline, as `spec/outline.py` has it."""

    @property
    def chunks(self) -> Shape:
        """Proposed for the output."""


C = TypeVar("C", bound=Choice)


class Operation(ABC, Generic[C]):
    """Of the operands `given`, some are `read`. `parameters` is all else that decides the result."""

    def __init__(
        self,
        given: Sequence[Operand],
        read: Sequence[Operand],
        parameters: Json,
        contents: Contents,
        output: Output,
        options: Options,
    ) -> None:
        for operand in read:
            check_chunks(operand.name, operand.stored.layout)
        self._check_shapes({operand.name: operand.shape for operand in read} | {"the result": contents.shape})
        named = {"run_id": options.run_id} if options.run_id else {}
        self._read, self.output, self.options = read, output, options
        self._witness = Witness(given, read, parameters | {"missing": options.missing} | named)
        self._operation: str = parameters["operation"]
        self.contents = replace(contents, call=self._witness.call)

    @abstractmethod
    def choose(self, offers: Sequence[WorkerInfo], look_for_gpus: LookForGpus | None) -> C:
        """Plan for these workers, or refuse. With no way to look for GPUs, the plan will not be run."""

    @abstractmethod
    def compute(self, choice: C, run: Run, executor: Executor) -> None:
        """Give `run.sink` all that the run has not kept, and emit `Resumed`."""

    def inspect(self, choice: C, executor: Executor) -> None:
        """The last chance to refuse the operands before the output is touched."""

    def verify(self, choice: C | None, result: Source, executor: Executor) -> Verdict:
        """With no choice, an earlier call made it. An operation that has no check must refuse the option."""
        raise NotImplementedError

    def run(self, tally: Tally) -> Result:
        options, contents = self.options, self.contents
        finished, verification = self.output.check(contents), None
        job = self._read, options, self._operation, self.output.location
        if finished is None:
            with executor_for(*job) as executor:
                choice = self.choose(executor.offers, partial(look_for_gpus, executor))
                executor.emit(Planned(choice.plan))
                if not options.dry_run:
                    executor.listeners.append(tally)
                    verification = self._produce(choice, executor)
        else:  # which needs no workers
            choice = self.choose([own_offer(options.threads)], None)
            tally(Resumed(1, choice.plan.flops))
            note_finished(*job, choice.plan)
            verification = finished.get("verification")
            if options.verify and not verification and not options.dry_run and finished.get("into") != "c":
                verification = self._verify_finished()

        if options.dry_run:
            return Result(None, None, choice.plan, contents.dims, contents.coordinates)
        unguarded = tuple(operand.name for operand in self._read if operand.stored.unguarded)
        report = tally.report(choice.plan, unguarded, verification)
        return Result(self.output.array(), report, choice.plan, contents.dims, contents.coordinates)

    def _check_shapes(self, shapes: dict[str, Shape]) -> None:
        for name, shape in shapes.items():
            check_shape(name, shape)

    def _produce(self, choice: C, executor: Executor) -> Json | None:
        """Returns the verdict, if there was a verification."""
        verification = None
        self._witness.call()  # before anything is read
        self.inspect(choice, executor)
        contents = replace(self.contents, sums=choice.plan.sums)
        with staged(self._read, executor), self.output.writing(contents, choice.chunks) as run:
            if run.computed:
                executor.emit(Resumed(1, choice.plan.flops))
            else:
                self.compute(choice, run, executor)
                verdict = self.verify(choice, run.result(), executor) if self.options.verify else None
                self._witness.confirm(run, contents.shape)
                if verdict is not None and not verdict.ok:
                    run.forget([_region(block, contents.shape) for block in verdict.bad_blocks])
                    raise ComputeError(f"the result was not finished, as it failed its check. {verdict}")
                verification = None if verdict is None else verdict.to_dict()
            return run.seal(executor.each, verification)

    def _verify_finished(self) -> Json:
        result = open_input("out", self.output.array(), self.options, None).stored
        with executor_for(self._read, self.options, "verify", self.output.location) as executor:
            verdict = self.verify(None, result, executor)
        if not verdict.ok:
            raise ComputeError(f"the finished result fails its check. {verdict}")
        return verdict.to_dict()


def work_through(
    executor: Executor,
    errand: Errand[Item, Value],
    items: Iterable[Item],
    deliver: Callable[[Item, Value], object],
    at_once: int,
    counts_as: str = "combine",
) -> None:
    """Like `executor.each`, for errands that are the operation itself. Its plan allows so many `at_once`."""
    workers = executor.beside_caller() if errand.resident else executor
    workers.listeners = executor.listeners
    resources = replace(workers.resources, slots=(at_once,))
    workers.run(Errands(errand, items, deliver, resources, executor.emit, counts_as))


def _region(block: tuple[slice, ...], shape: Shape) -> Region:
    return tuple(range(length)[part] for length, part in zip(shape, block, strict=True))
