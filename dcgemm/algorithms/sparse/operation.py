"""What the operations on a sparse matrix have in common."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, TypeVar

from dcgemm.algorithms.sparse.entries import Entries, outline, surveyed
from dcgemm.algorithms.sparse.plan import block_length, reader_bytes
from dcgemm.algorithms.sparse.slabs import Slabs
from dcgemm.core.region import Region, cells
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source
from dcgemm.io.tasks import MapTasks
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.map import MapPlan, PlannedWork
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Share
from dcgemm.runtime.reporting.events import Resumed
from dcgemm.runtime.workers.info import Workers

P = TypeVar("P", bound=MapPlan)


class SparseOperation(Operation[P]):
    """It reads all the indices before it touches the output, so that malformed CSR leaves nothing behind."""

    matrix: Csr
    conjugate = False
    counts_as = "combine"  # the report's stream for its tasks

    @functools.cached_property
    def slabs(self) -> Slabs:
        return outline(self.matrix)

    def entries(self, plan: P) -> Entries:
        return Entries(self.matrix, self.slabs, block_length(plan.resources.memory), self.conjugate)

    def inspect(self, plan: P, executor: Executor) -> None:
        self.slabs = surveyed(
            self.entries(plan), reader_bytes(self.matrix.layout, plan.resources.memory), executor
        )

    def able(self, workers: Workers) -> Workers:
        """Choose its workers. What lies in the caller's memory is worked on there."""
        place = self.output.location
        return workers.able_to_use(
            not place or place.resident or any(x.stored.layout.resident for x in self.read)
        )

    def mapper(self, plan: P, executor: Executor, sinks: Sequence[Sink], done: int) -> Callable[..., None]:
        """Give a function that runs (stream, function, items[, deliver]). `done` tasks are not needed."""
        stores: list[Source | Sink] = [*(operand.stored for operand in self.read), *sinks]
        numbers = itertools.count(done)  # of the tasks' cells on the map

        def run(
            stream: str, function: Callable[[Any, IOContext], Any], items: Iterable[Any], *deliver: Any
        ) -> None:
            tasks = MapTasks(stream, function, items, stores, plan.scratch, *deliver)
            cell = functools.cache(lambda _: Share.of((range(plan.blocks)[next(numbers) :][:1],)))
            executor.map(tasks, PlannedWork(plan.at_once, self.counts_as, share=cell))

        kept: dict[Region, tuple[range, ...]] = {(range(done),): (range(1),)} if done else {}
        executor.emit(Resumed(done / (plan.blocks or 1), plan.flops * done // (plan.blocks or 1), kept))
        return run


def not_kept(spans: Iterable[range], sink: Sink, kept: Set[Region]) -> list[range]:
    """Select the spans of a CSR member of which some unit is not stored."""
    return [span for span in spans if not all(unit in kept for unit in cells((span,), sink.layout.unit))]
