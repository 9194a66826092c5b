"""Plans a CSR transposition: in one piece if the result fits in memory, else as sorted runs to merge."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dcgemm.algorithms.sparse.plan import SparsePlan, reader_bytes, room
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div, round_up
from dcgemm.core.resources import Resources
from dcgemm.errors import OverBudgetError

_LEAST_PART = 1 << 16  # entries that are worth a task
_USUAL_RUN, _USUAL_RUNS, _LONGEST_RUN = 1 << 22, 256, 1 << 30
_PAGE_RANGE = 16, 4096
_PAGE_RECORD = 32  # bytes that the caller keeps for each page
_DEVICE_COPIES = 4  # of the entries: as they came, before and after a digit, and one for all else


@dataclass(frozen=True, repr=False, kw_only=True)
class CsrPlan(SparsePlan):
    run: int  # the entries that one task counts or sorts
    written: int  # the elements of a member that one task writes
    page: int = 0  # entries; 0 if nothing is staged


@dataclass(frozen=True)
class CsrProblem:
    matrix: Layout
    entries: int
    index_bytes: int
    out: Callable[[Shape], Layout]

    @property
    def entry_bytes(self) -> int:
        """With both of its indices."""
        return self.matrix.itemsize + 2 * self.index_bytes

    def csr_bytes(self, axis: int) -> int:
        """Of the matrix, or for axis 1 of its transpose."""
        pointers = self.matrix.shape[axis] + 1
        return self.entries * self.matrix.itemsize + (self.entries + pointers) * self.index_bytes

    def chunks(self, memory: int) -> Shape:
        longest = max(self.entries, self.matrix.shape[1] + 1)
        return choose_chunks((longest,), self.entry_bytes, memory // 2, (1,))


def plan_csr_transposition(problem: CsrProblem, resources: Resources) -> CsrPlan:
    """Plan for the GPUs, if the resources have any."""
    chunks = problem.chunks(resources.memory)
    common = {
        "shape": problem.matrix.shape[::-1],
        "entries": problem.entries,
        "chunks": chunks,
        "resources": resources,
        "device": "cuda" if resources.device_memory else "cpu",
    }
    out = problem.out(chunks)
    for way in (_in_core, _merged):
        for count in range(max(resources.slots), 0, -1):
            if plan := way(problem, out, resources, count, common):
                return plan
    cause = "without `out` the result counts too" if out.exact else "the chunks and sorted runs do not fit"
    raise OverBudgetError(
        resources.memory, 0, cause + " (device_memory counts too)" * bool(resources.device_memory)
    )


def _in_core(
    problem: CsrProblem, out: Layout, resources: Resources, at_once: int, common: dict[str, Any]
) -> CsrPlan | None:
    (height, width), entries = problem.matrix.shape, problem.entries
    # Each part counts every column, so it should have more entries than that.
    parts = 1 if resources.device_memory else max(1, min(at_once, entries // max(width, _LEAST_PART)))
    counts = 0 if resources.device_memory else width * problem.index_bytes
    held = problem.csr_bytes(1) + parts * counts
    scratch = max(reader_bytes(problem.matrix, resources.memory) + counts, out.scratch)
    on_device = _DEVICE_COPIES * entries * problem.entry_bytes + (height + width) * problem.index_bytes
    if resources.device_memory and (on_device > resources.device_memory or entries > _LONGEST_RUN):
        return None
    if resources.remote or scratch > room(resources, held, at_once):
        return None
    written = round_up(ceil_div(max(entries, width + 1), 4 * at_once), out.unit[0])
    writers = 0 if out.exact else ceil_div(entries, written) + ceil_div(width + 1, written)
    return CsrPlan(
        method="counting sort in memory",
        at_once=at_once,
        scratch=scratch,
        held=held,
        blocks=max(1, 2 * parts - bool(resources.device_memory) + writers),
        bytes_read=problem.csr_bytes(0) + (0 if resources.device_memory else entries * problem.index_bytes),
        bytes_written=problem.csr_bytes(1),
        run=ceil_div(max(entries, 1), parts),
        written=written,
        **common,
    )


def _merged(
    problem: CsrProblem, out: Layout, resources: Resources, at_once: int, common: dict[str, Any]
) -> CsrPlan | None:
    entries, [unit], (least, most) = problem.entries, out.unit, _PAGE_RANGE
    result = problem.csr_bytes(1) if out.exact else 0
    records = 0 if resources.remote else (resources.memory - result) // 8
    # A run as it was read, as it is sorted and as it is stored; an object store makes two more copies.
    each = (5 if out.latency else 3) * problem.entry_bytes + 8
    fixed = max(reader_bytes(problem.matrix, resources.memory), out.scratch)
    wanted = min(max(_USUAL_RUN, entries // _USUAL_RUNS), ceil_div(entries, sum(resources.slots)))
    run = min(
        max(wanted, 2 * unit, _LEAST_PART),
        _LONGEST_RUN,
        (room(resources, result + records, at_once) - fixed) // each,
    )
    if resources.device_memory:
        run = min(run, resources.device_memory // (at_once * _DEVICE_COPIES * problem.entry_bytes))
    if run <= 0 or (page := min(most, run // (8 * ceil_div(entries, run) + 8))) < least:
        return None
    run -= run % page
    runs, pages = ceil_div(entries, run), ceil_div(entries, page)
    # A merge reads up to two pages of each run more than it writes.
    written = (run - (2 * runs + 2) * page) // unit * unit
    if written <= 0 or (not resources.remote and pages * _PAGE_RECORD > records):
        return None
    return CsrPlan(
        method=f"merge of {runs:,} sorted runs",
        at_once=at_once,
        scratch=fixed + run * each,
        held=result + pages * _PAGE_RECORD,
        blocks=runs + ceil_div(entries, written) + ceil_div(problem.matrix.shape[1] + 1, written),
        bytes_read=problem.csr_bytes(0) + 2 * entries * problem.entry_bytes,
        bytes_written=problem.csr_bytes(1) + entries * problem.entry_bytes,
        run=run,
        written=written,
        page=page,
        **common,
    )
