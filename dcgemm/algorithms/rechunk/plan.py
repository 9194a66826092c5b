"""Plans a copy into other chunks. A transposition is one, once its source is viewed in the result's order.

If no block that fits covers the source's chunks, a pass reads them again and again. It may then be cheaper to
go through intermediate arrays, whose chunks lead by equal ratios from the source's to the result's.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dask.utils import format_bytes, format_time

from dcgemm.algorithms.rechunk.passes import CLEAR_GAIN, Pass, best_pass, cell_count, in_runs, smallest_pass
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.limits import MOST_OUTPUT_CHUNKS
from dcgemm.core.region import Shape
from dcgemm.core.resources import Resources
from dcgemm.errors import OverBudgetError
from dcgemm.runtime.memory import largest_need
from dcgemm.runtime.plan import BlockGrid, Plan, by

_AMPLE = 192 << 20  # more memory gives no larger chunks
_MOST_PASSES = 4
_SCALES = 1, 0.8, 0.6, 0.4, 0.25, 0.12, 0.06, 2, 4

Intermediate = Callable[[Shape], tuple[Layout, Layout]]
"""Says how an intermediate array in these chunks would be written, and how it would be read."""


@dataclass(frozen=True, repr=False)
class TranspositionPlan(Plan):
    passes: tuple[Pass, ...]
    held: int  # bytes of a result that is kept in memory

    chunks: Shape
    flops, device = 0, "cpu"

    @property
    def amount(self) -> tuple[int, str]:
        sink = self.passes[-1].sink
        return len(self.passes) * math.prod(sink.shape) * sink.itemsize, "B"

    def grid(self) -> BlockGrid:
        last = self.passes[-1]
        return BlockGrid.regular(last.sink.shape, last.task, len(self.passes))

    @property
    def blocks(self) -> int:
        return sum(cell_count(each.sink.shape, each.task) for each in self.passes)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.passes)

    def to_dict(self) -> dict[str, Any]:
        last, slots = self.passes[-1], sum(self.passes[-1].resources.slots)
        return {
            "shape": list(last.sink.shape),
            "device": self.device,
            "workers": len(last.resources.slots),
            "slots": slots,
            "passes": len(self.passes),
            "stage_chunks": [list(each.sink.unit) for each in self.passes[:-1]],
            "block": list(map(min, last.task, last.sink.shape)),
            "blocks": self.blocks,
            "tasks": self.blocks,
            "memory": last.resources.memory + self.held,
            "peak_memory": max(each.memory(each.at_once) for each in self.passes) + self.held,
            "bytes_read": sum(each.moved(each.source) for each in self.passes),
            "bytes_written": sum(each.moved(each.sink) for each in self.passes),
            "occupancy": sum(each.work for each in self.passes) / (slots * self.seconds or 1),
            "seconds": self.seconds,
        }

    def _rows(self) -> dict[str, object]:
        d = self.to_dict()
        return {
            "transpose": f"into {by(*d['shape']) or 'a scalar'}",
            "workers": f"{d['workers']:,}, with {d['slots']:,} slots in all",
            **{
                f"pass {number}": f"chunks of {by(*each.source.unit)} to {by(*each.sink.unit)}, "
                f"in blocks of {by(*tuple(map(min, each.block, d['shape'])))}, {each.at_once} at once"
                for number, each in enumerate(self.passes, 1)
            },
            "tasks": f"{d['tasks']:,}",
            "peak memory": f"{format_bytes(d['peak_memory'])} per worker, of {format_bytes(d['memory'])}",
            "read": format_bytes(d["bytes_read"]),
            "written": format_bytes(d["bytes_written"]),
            "time": f"{format_time(d['seconds'])} (estimated)",
        }


def plan_transposition(
    source: Layout,
    out: Callable[[Shape], Layout],
    intermediate: Intermediate | None,
    resources: Resources,
    held: int,
) -> TranspositionPlan:
    """Plan the quickest route. `out` gives the output's layout if these chunks are proposed for it."""
    budget, resources = resources.memory, replace(resources, memory=resources.memory - held)
    sinks: dict[Layout, Shape] = {}
    for chunks in _proposals(source, resources.memory):
        sinks.setdefault(in_runs(out(chunks)), chunks)
    least = min(smallest_pass(source, sink, resources).memory(1) for sink in sinks)
    if least > resources.memory:
        raise OverBudgetError(budget, least + held, largest_need({"a": source, "out": [*sinks][-1]}, held))

    best: TranspositionPlan | None = None
    for sink, chunks in sinks.items():
        # No pass is quicker than one between arrays that have the same chunks.
        floor = smallest_pass(
            replace(source, unit=sink.unit), sink, replace(resources, memory=1 << 60)
        ).seconds
        for intermediates in range(_MOST_PASSES if intermediate else 1):
            if best and best.seconds <= (intermediates + 1.2) * floor:
                break
            for route in _routes(source, sink, intermediate, intermediates):
                plan = TranspositionPlan(tuple(best_pass(*ends, resources) for ends in route), held, chunks)
                if not best or plan.seconds * CLEAR_GAIN < best.seconds:
                    best = plan
    assert best
    return best


def _proposals(source: Layout, memory: int) -> Iterator[Shape]:
    """Propose chunks like a product's, or the source's if those are near. Smaller ones may save a pass."""
    usual, smaller, least = (
        choose_chunks(source.shape, source.itemsize, room, source.unit)
        for room in (memory, min(memory, _AMPLE) // 4, 0)
    )
    following = tuple(map(max, usual, map(min, source.unit, source.shape)))
    yield following if math.prod(following) <= 2 * math.prod(usual) else usual
    yield from (smaller, least)


def _routes(
    source: Layout, sink: Layout, intermediate: Intermediate | None, intermediates: int
) -> Iterator[list[tuple[Layout, Layout]]]:
    """The source and sink of each pass, for some ways through so many intermediates."""
    ends = [(min(a, n), min(b, n)) for a, b, n in zip(source.unit, sink.unit, source.shape, strict=True)]

    def chunks(share: float, scale: float) -> Shape:
        """Multiples of the shorter end's extents, so that blocks can follow both."""
        return tuple(
            min(max(a, b), min(a, b) * max(1, int(scale * a * (b / a) ** share / min(a, b)))) for a, b in ends
        )

    shares = [(number + 1) / (intermediates + 1) for number in range(intermediates)]
    for grids in dict.fromkeys(tuple(chunks(share, scale) for share in shares) for scale in _SCALES):
        if all(cell_count(source.shape, grid) <= MOST_OUTPUT_CHUNKS for grid in grids):
            layouts = [source, *itertools.chain(*map(intermediate, grids) if intermediate else ()), sink]
            yield list(zip(layouts[::2], layouts[1::2], strict=True))
