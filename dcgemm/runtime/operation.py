"""What a job asks of an operation, which stores one array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from dcgemm.core.limits import check_chunks, check_shape
from dcgemm.core.options import Options
from dcgemm.core.resources import Resources
from dcgemm.io.formats.csr import Csr
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.source import Source
from dcgemm.io.zarr.metadata import Json
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.fingerprints import OperandFingerprints
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.verdict import Verdict
from dcgemm.runtime.workers.info import Workers, require_room
from dcgemm.version import __version__

P = TypeVar("P", bound=Plan)


class Verification(Protocol):
    """The check of a result."""

    def plan(self, workers: Workers) -> int:
        """Refuse now, if it would not fit these workers. Returns the bytes that it will read."""

    def run(self, executor: Executor) -> Verdict: ...


class Operation(ABC, Generic[P]):
    """A checked call, with its operands open. Of those `given`, some are `read`.

    `parameters` is all else that decides the result, as JSON.
    """

    unverifiable: str | None = None  # why `verify` is refused
    reads_to_plan = False  # planning looks at the operands' values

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
            if not isinstance(operand.stored, Csr):  # which may have any number of elements
                check_shape(operand.name, operand.shape)
        check_shape("the result", contents.shape)
        self.given, self.read, self.contents = given, read, contents
        self.output, self.options, self._recorded = output, options, (given, read)
        self.parameters = parameters | {"missing": options.missing}
        if options.run_id:
            self.parameters["run_id"] = options.run_id

    @abstractmethod
    def plan(self, workers: Workers) -> P:
        """Plan for these workers, or refuse."""

    @abstractmethod
    def compute(self, plan: P, run: Run, executor: Executor) -> None:
        """Emit `Resumed`, and run the stages that give `run.sink` all that the run has not kept."""

    def inspect(self, plan: P, executor: Executor) -> None:
        """Take the last chance to refuse the operands before the output is touched."""

    def verification(self, plan: P | None, result: Source) -> Verification:
        """Give the check of a result, unless it is `unverifiable`. With no plan, an earlier call made it."""
        raise NotImplementedError

    def held_bytes(self, resources: Resources) -> int:
        """Count what a result in memory takes of the budget, which it shares only with local workers."""
        nbytes = self.output.held_bytes(self.contents)
        if resources.remote:
            require_room("the result", nbytes, "Give `out`")
        return 0 if resources.remote else nbytes

    def stand_for(self, parameters: Json, inputs: Sequence[Operand]) -> None:
        """Record a larger call in place of its own, as the last of that call's steps."""
        shared = {name: getattr(self.options, name) for name in ("method", "precision", "missing", "run_id")}
        self.parameters = {name: x for name, x in (parameters | shared).items() if x is not None}
        self._recorded = inputs, inputs

    def record(self, fingerprints: OperandFingerprints) -> Json:
        """Describe the call, for the output's record of it."""
        given, used = self._recorded
        read = {x.name: fingerprints.of(x) for x in (*self.read, *used)}  # the last of a name counts
        operands = {x.name: x.describe() | {"fingerprint": read.get(x.name, "unread")} for x in given}
        return {"version": __version__, **self.parameters, "operands": operands}
