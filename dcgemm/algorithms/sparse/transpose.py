"""The transposition of a CSR matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dcgemm.algorithms.sparse.counting_sort import CountingSort
from dcgemm.algorithms.sparse.merge_sort import MergeSort, PageIndex
from dcgemm.algorithms.sparse.operation import SparseOperation, not_kept
from dcgemm.algorithms.sparse.sorted_runs import SortedRuns
from dcgemm.algorithms.sparse.transpose_plan import CsrPlan, CsrProblem, plan_csr_transposition
from dcgemm.core.arrays import Array
from dcgemm.core.options import Options
from dcgemm.core.region import cut
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr, Members
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.csr import CsrForm, CsrInMemory, NewCsr, open_csr_output, write_span
from dcgemm.io.outputs.destination import refuse_overlap
from dcgemm.io.outputs.protocol import Run
from dcgemm.io.sink import Sink
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.workers.info import Workers


class CsrTransposition(SparseOperation[CsrPlan]):
    output: NewCsr | CsrInMemory
    unverifiable = "verify checks arithmetic, and a transposition does none. Leave it out"

    def __init__(
        self, a: Operand, order: tuple[int, ...], conjugate: bool, out: Any, options: Options
    ) -> None:
        matrix = a.stored
        assert isinstance(matrix, Csr)
        if order != (1, 0):
            raise InputValueError(f"axes={order} would leave a sparse matrix as it is. Leave it out")
        self.matrix, self.conjugate = matrix, conjugate
        form = CsrForm(matrix.shape[::-1], matrix.entries, matrix.dtype, matrix.index_type)
        output = open_csr_output(out, form, options)
        refuse_overlap(output.location, [(a.name, place) for place in a.places])
        parameters = {"operation": "transpose", "axes": order, "conjugate": self.conjugate}
        super().__init__([a], [a], parameters, form.contents, output, options)

    def plan(self, workers: Workers) -> CsrPlan:
        """`device="auto"` means the CPU: a GPU gains less than waking it and the two copies cost."""
        matrix, layout = self.matrix, partial(self.output.layout, self.contents)
        on_gpus = workers.ask and self.options.device == "cuda"
        resources = self._gpus(workers) if on_gpus else self.able(workers).resources
        return plan_csr_transposition(
            CsrProblem(matrix.layout, matrix.entries, matrix.index_type.itemsize, layout), resources
        )

    def compute(self, plan: CsrPlan, run: Run, executor: Executor) -> None:
        sinks, kept = self.output.sinks(run, executor.map)
        spans = [list(cut(range(sink.layout.shape[0]), plan.written)) for sink in sinks]
        entries = not_kept(spans[0], sinks.data, kept.data & kept.indices)
        pointers = not_kept(spans[2], sinks.indptr, kept.indptr)
        done = len(spans[0]) - len(entries) + len(spans[2]) - len(pointers)
        work = self.mapper(plan, executor, sinks, done)
        if plan.page:
            self._out_of_core(plan, run, sinks, entries, pointers, work)
        else:
            self._in_core(plan, sinks, entries, pointers, work)

    def _in_core(
        self,
        plan: CsrPlan,
        sinks: Members[Sink],
        entries: list[range],
        pointers: list[range],
        work: Callable[..., None],
    ) -> None:
        output, parts = self.output, list(cut(range(plan.entries), plan.run))
        result = output.arrays if isinstance(output, CsrInMemory) else output.form.empty()
        tasks = CountingSort(self.entries(plan), result, {})
        if plan.device == "cuda" and parts:
            work("sort", tasks.on_gpu, parts)
        else:
            work("count", tasks.count, parts)
            tasks.scan(parts)
            work("scatter", tasks.scatter, parts)

        def write(item: tuple[range, tuple[int, ...]], context: IOContext) -> None:
            span, members = item
            for member in members:
                context.check_cancelled()
                write_span(sinks[member], span, result[member][span.start :], context)

        if output.location:
            work(
                "write", write, [*((span, (0, 1)) for span in entries), *((span, (2,)) for span in pointers)]
            )

    def _out_of_core(
        self,
        plan: CsrPlan,
        run: Run,
        sinks: Members[Sink],
        entries: list[range],
        pointers: list[range],
        work: Callable[..., None],
    ) -> None:
        form, firsts = self.output.form, dict[range, Array]()
        with self.output.workroom(run) as (lease, folder):
            runs = SortedRuns(lease, folder, (form.index_type, form.index_type, form.dtype), plan.page)
            tasks = MergeSort(self.entries(plan), runs, sinks, plan.device == "cuda")
            work("sort", tasks.sort, cut(range(plan.entries), plan.run), firsts.__setitem__)
            pages = PageIndex(firsts, plan.page)
            work("merge", tasks.merge, map(pages.of_entries, entries))
            work("point", tasks.point, map(pages.of_columns, pointers))

    def _gpus(self, workers: Workers) -> Resources:
        if self.able(workers) is not workers:
            raise InputValueError(
                'device="cuda": what lies in memory is transposed in this process, and not by the workers. '
                "Store a and give `out`, or use no cluster"
            )
        workers = workers.with_gpus()
        for info in workers.infos:
            if not info.gpu:
                raise InputValueError(
                    f'device="cuda" needs a GPU in each worker. In {info.name}, {info.no_gpu}'
                )
        return workers.gpu_resources
