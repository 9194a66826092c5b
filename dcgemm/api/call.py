"""The way from a public function to the job that runs it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dcgemm.api.arguments.operands import Opener, with_numbers
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.dashboard.monitor import monitoring
from dcgemm.dashboard.state import Title
from dcgemm.io.formats.csr import is_sparse, open_csr
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.outputs.group import Member
from dcgemm.io.outputs.protocol import Output
from dcgemm.io.storage.location import Location
from dcgemm.runtime.job import Job, Performed
from dcgemm.runtime.operation import Operation


@dataclass(frozen=True)
class Call:
    """What a public function needs to state its operation: the options, the output, and operands opened."""

    options: Options
    out: Any
    job: Job | None = None
    lazy: dict[str, DaskSource] = field(default_factory=dict)

    @functools.cached_property
    def output(self) -> Output:
        return open_output(self.out, self.options)

    def opener(self, name: str) -> Opener:
        if self.out is None:
            return Opener(name, self.options, None, self.lazy)
        whole = self.out.group if isinstance(self.out, Member) else self.output
        return Opener(name, self.options, whole.location, self.lazy)

    def dense(self, name: str, given: Any) -> Operand:
        """Open an operand of numbers, or of records that stand for complex samples."""
        return with_numbers(self.opener(name)(given))

    def sparse(self, name: str, given: Any) -> Operand | None:
        """Open an operand, if it is sparse."""
        given = given.array if isinstance(given, Result) else given
        if not is_sparse(name, given, self.options):
            return None
        matrix = open_csr(name, given, self.options)
        return Operand.of(name, matrix, matrix.place)


Statement = Callable[[Call], Operation[Any]]


@dataclass(frozen=True)
class Step:
    """Stands for `out` in a call that is one step of a larger job, which then runs it."""

    run: Callable[[Statement, Mapping[str, Any]], Result]
    job: Any = None  # the caller's, in which an operation of several steps runs them
    name: Any = None


def perform(name: str, state: Statement, out: Any, keywords: Mapping[str, Any]) -> Result:
    """Run the operation that `state` states, as a job of its own unless `out` is a step."""
    if isinstance(out, Step):
        return out.run(state, keywords)
    options = Options.parse(keywords)
    with started(name, options, Call(options, out).output.location) as job:
        return result_of(job.perform(lambda options: state(Call(options, out, job)), options))


@contextlib.contextmanager
def started(name: str, options: Options, out: Location | None = None) -> Iterator[Job]:
    """Start a job that shows on the live page and in the log."""
    with (
        monitoring(Title(name, str(out) if out else None, options.run_id), options) as monitor,
        Job(options, monitor) as job,
    ):
        yield job


def result_of(performed: Performed) -> Result:
    (operation, plan, report, _), contents = performed, performed.operation.contents
    output = operation.output
    array, planned = (output.array(), None) if report else (None, output.planned(contents, plan.chunks))
    return Result(array, report, plan, contents.dims, contents.coordinates, planned, contents.units)
