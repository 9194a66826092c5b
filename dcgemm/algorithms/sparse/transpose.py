"""The transposition of a CSR matrix."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dcgemm.algorithms.sparse.counting_sort import CountingSort
from dcgemm.algorithms.sparse.merge_sort import MergeSort, PageIndex
from dcgemm.algorithms.sparse.operation import SparseOperation, Work
from dcgemm.algorithms.sparse.sorted_runs import SortedRuns
from dcgemm.algorithms.sparse.transpose_plan import CsrPlan, CsrProblem, plan_csr_transposition
from dcgemm.core.arrays import Array
from dcgemm.core.options import Options
from dcgemm.core.region import Region, cells, cut
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr, Members
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.csr import CsrForm, CsrInMemory, NewCsr, open_csr_output, write_span
from dcgemm.io.outputs.destination import refuse_overlap
from dcgemm.io.outputs.protocol import Run
from dcgemm.io.sink import Sink
from dcgemm.runtime.chore import Stop
from dcgemm.runtime.dask.survey import WorkerInfo, gpu_resources_of, resources_of
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import LookForGpus


class CsrTransposition(SparseOperation[CsrPlan]):
    output: NewCsr | CsrInMemory

    def __init__(
        self, a: Operand, order: tuple[int, ...], conjugate: bool, out: Any, options: Options
    ) -> None:
        matrix = a.stored
        assert isinstance(matrix, Csr)
        if order != (1, 0):
            raise InputValueError(f"axes={order} would leave a sparse matrix as it is. Leave it out")
        self.matrix, self.conjugate = matrix, conjugate and matrix.dtype.kind == "c"
        form = CsrForm(matrix.shape[::-1], matrix.entries, matrix.dtype, matrix.index_type)
        output = open_csr_output(out, form, options)
        refuse_overlap(output.location, [(a.name, place) for place in a.places])
        parameters = {"operation": "transpose", "axes": order, "conjugate": self.conjugate}
        super().__init__([a], [a], parameters, form.contents, output, options)

    def choose(self, offers: Sequence[WorkerInfo], look_for_gpus: LookForGpus | None) -> CsrPlan:
        """`device="auto"` means the CPU: a GPU gains less than waking it and the two copies cost."""
        matrix, layout = self.matrix, partial(self.output.layout, self.contents)
        resources = resources_of(self.able(offers), self.options.memory)
        if look_for_gpus and self.options.device == "cuda":
            resources = self._gpus(look_for_gpus())
        problem = CsrProblem(matrix.layout, matrix.entries, matrix.index_type.itemsize, layout)
        return plan_csr_transposition(problem, resources)

    def compute(self, choice: CsrPlan, run: Run, executor: Executor) -> None:
        sinks, kept = self.output.sinks(run, executor.each)
        spans = [list(cut(range(sink.layout.shape[0]), choice.written)) for sink in sinks]
        entries = _not_kept(spans[0], sinks.data, kept.data & kept.indices)
        pointers = _not_kept(spans[2], sinks.indptr, kept.indptr)
        done = len(spans[0]) - len(entries) + len(spans[2]) - len(pointers)
        with self.working(choice, executor, (self.matrix, *sinks), "combine", done) as work:
            if choice.page:
                self._out_of_core(choice, run, sinks, entries, pointers, work)
            else:
                self._in_core(choice, sinks, entries, pointers, work)

    def _in_core(
        self, plan: CsrPlan, sinks: Members[Sink], entries: list[range], pointers: list[range], work: Work
    ) -> None:
        output, parts = self.output, list(cut(range(plan.entries), plan.run))
        result = output.arrays if isinstance(output, CsrInMemory) else output.form.empty()
        job = CountingSort(self.entries(plan), result, {})
        if plan.device == "cuda" and parts:
            work("sort", job.on_gpu, parts)
        else:
            work("count", job.count, parts)
            job.scan(parts)
            work("scatter", job.scatter, parts)

        def write(item: tuple[range, tuple[int, ...]], context: IOContext, stop_if_closed: Stop) -> None:
            span, members = item
            for member in members:
                stop_if_closed()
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
        work: Work,
    ) -> None:
        form, firsts = self.output.form, dict[range, Array]()
        with self.output.workroom(run) as (lease, folder):
            runs = SortedRuns(lease, folder, (form.index_type, form.index_type, form.dtype), plan.page)
            job = MergeSort(self.entries(plan), runs, sinks, plan.device == "cuda")
            work("sort", job.sort, cut(range(plan.entries), plan.run), firsts.__setitem__)
            pages = PageIndex(firsts, plan.page)
            work("merge", job.merge, map(pages.of_entries, entries))
            work("point", job.point, map(pages.of_columns, pointers))

    def _gpus(self, offers: Sequence[WorkerInfo]) -> Resources:
        if self.able(offers) is not offers:
            raise InputValueError(
                'device="cuda": what lies in memory is transposed in this process, and not by the workers. '
                "Store a and give `out`, or use no cluster"
            )
        for offer in offers:
            if not offer.gpu:
                where = "this process" if offer.local else f"worker {offer.address}"
                raise InputValueError(f'device="cuda" needs a GPU in each worker. In {where}, {offer.no_gpu}')
        return gpu_resources_of(offers, self.options.memory, self.options.device_memory)


def _not_kept(spans: list[range], sink: Sink, kept: set[Region]) -> list[range]:
    return [span for span in spans if not kept.issuperset(cells((span,), sink.layout.unit))]
