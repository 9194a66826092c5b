"""Stores a CSR matrix as it is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dcgemm.algorithms.sparse.operation import SparseOperation, not_kept
from dcgemm.algorithms.sparse.plan import reader_bytes
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.options import Options
from dcgemm.core.region import ceil_div, cut
from dcgemm.errors import OverBudgetError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr, Members
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.csr import CsrForm, CsrInMemory, NewCsr, open_csr_output
from dcgemm.io.outputs.destination import refuse_overlap
from dcgemm.io.outputs.protocol import Run
from dcgemm.io.sink import Sink
from dcgemm.io.source import read_into
from dcgemm.io.zarr.metadata import Json
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.map import MapPlan
from dcgemm.runtime.memory import largest_need, peak_memory, tasks_allowed
from dcgemm.runtime.workers.info import Workers

_UNITS_A_TASK = 8


class CsrCopy(SparseOperation[MapPlan]):
    output: NewCsr | CsrInMemory

    def __init__(self, a: Operand, parameters: Json, out: Any, options: Options) -> None:
        assert isinstance(a.stored, Csr)
        self.matrix = matrix = a.stored
        output = open_csr_output(
            out, CsrForm(matrix.shape, matrix.entries, matrix.dtype, matrix.index_type), options
        )
        refuse_overlap(output.location, [(a.name, place) for place in a.places])
        super().__init__([a], [a], parameters, output.form.contents, output, options)

    def plan(self, workers: Workers) -> MapPlan:
        matrix, resources, members = self.matrix, self.able(workers).resources, self.output.form.members
        lengths = [length for (length,), _ in members]
        chunks = choose_chunks((max(lengths),), matrix.dtype.itemsize, resources.memory, (1,))
        out = self.output.layout(self.contents, chunks)
        scratch = reader_bytes(matrix.layout, resources.memory) + out.scratch
        if not (at_once := tasks_allowed(resources.memory, scratch, max(resources.slots))):
            raise OverBudgetError(resources.memory, peak_memory(1, scratch), largest_need({"out": out}, 0))
        nbytes = sum(length * dtype.itemsize for (length,), dtype in members)
        return MapPlan(
            method="copy",
            shape=matrix.shape,
            chunks=chunks,
            resources=resources,
            at_once=at_once,
            scratch=scratch,
            blocks=sum(ceil_div(length, _UNITS_A_TASK * out.unit[0]) for length in lengths),
            bytes_read=nbytes,
            bytes_written=nbytes,
        )

    def compute(self, plan: MapPlan, run: Run, executor: Executor) -> None:
        sinks, kept = self.output.sinks(run, executor.map)
        left = [
            (member, tuple(units))
            for member, sink in enumerate(sinks)
            for span in cut(range(sink.layout.shape[0]), _UNITS_A_TASK * sink.layout.unit[0])
            if (units := not_kept(cut(span, sink.layout.unit[0]), sink, kept[member]))
        ]
        work = self.mapper(plan, executor, sinks, plan.blocks - len(left))
        work("write", partial(_copy, self.matrix, sinks), left)


def _copy(matrix: Csr, sinks: Members[Sink], item: tuple[int, Sequence[range]], context: IOContext) -> None:
    member, spans = item
    for span in spans:
        context.check_cancelled()
        for unit, target in sinks[member].filling((span,), None, context):
            read_into(target, matrix.members[member], unit, context)
