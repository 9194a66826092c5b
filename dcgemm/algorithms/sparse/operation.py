"""What the operations on a sparse matrix have in common."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from dcgemm.algorithms.sparse.entries import Entries, outline, surveyed
from dcgemm.algorithms.sparse.plan import P, block_length, reader_bytes
from dcgemm.algorithms.sparse.slabs import Slabs
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr, is_sparse, open_csr
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source
from dcgemm.runtime.chore import Chore, Stop
from dcgemm.runtime.dask.survey import WorkerInfo, own_offer
from dcgemm.runtime.events import Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import Operation, work_through
from dcgemm.runtime.progress import bar


def sparse_input(name: str, given: Any, options: Options) -> Operand | None:
    given = given.array if isinstance(given, Result) else given
    if not is_sparse(name, given, options):
        return None
    matrix = open_csr(name, given, options)
    return Operand(name, matrix, matrix.place, (AxisLabel(),) * 2, (0, 1))


class Work(Protocol):
    """Runs a task for each item."""

    def __call__(
        self,
        stream: str,
        task: Callable[[Any, IOContext, Stop], Any],
        items: Iterable[Any],
        deliver: Callable[[Any, Any], object] = ...,
    ) -> None: ...


class SparseOperation(Operation[P]):
    """It reads all the indices before it touches the output, so that malformed CSR leaves nothing behind."""

    matrix: Csr
    conjugate: bool

    @functools.cached_property
    def slabs(self) -> Slabs:
        if not self.options.dry_run:
            self.contents.call()  # which takes the fingerprints, before anything is read
        return outline(self.matrix)

    def entries(self, plan: P) -> Entries:
        return Entries(self.matrix, self.slabs, block_length(plan.resources.memory), self.conjugate)

    def inspect(self, choice: P, executor: Executor) -> None:
        scratch = reader_bytes(self.matrix.layout, choice.resources.memory)
        self.slabs = surveyed(self.entries(choice), scratch, executor)

    def able(self, offers: Sequence[WorkerInfo]) -> Sequence[WorkerInfo]:
        """What lies in the caller's memory is worked on there."""
        place = self.output.location
        resident = not place or place.resident or any(x.stored.layout.resident for x in self._read)
        return [own_offer(None)] if resident and not all(offer.local for offer in offers) else offers

    @contextlib.contextmanager
    def working(
        self, plan: P, executor: Executor, stores: tuple[Source | Sink, ...], counts_as: str, done: int
    ) -> Iterator[Work]:
        """`done` of the plan's tasks are not needed."""

        def work(
            stream: str,
            task: Callable[[Any, IOContext, Stop], Any],
            items: Iterable[Any],
            deliver: Callable[[Any, Any], object] = lambda *_: None,
        ) -> None:
            def ended(item: Any, value: Any) -> None:
                deliver(item, value)
                advance(1)

            chore = Chore(stream, task, plan.scratch, stores)
            work_through(executor, chore, items, ended, plan.at_once, counts_as)

        executor.emit(Resumed(done / (plan.blocks or 1), plan.flops * done // (plan.blocks or 1)))
        with bar(plan.blocks, "task", self.options.progress, done) as advance:
            yield work

    def _check_shapes(self, shapes: dict[str, Shape]) -> None:
        """A sparse matrix may have any number of elements."""
        super()._check_shapes({name: shape for name, shape in shapes.items() if name != self.matrix.name})
