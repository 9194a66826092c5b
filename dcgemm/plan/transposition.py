"""Plans a transposition. Once the source is viewed in the result's order of axes, it is a change of chunks.

A pass copies one array to another in blocks of whole write units. If no block that fits covers the source's
chunks, they are read again and again. It may then be cheaper to pass through stages, whose chunks lead by
equal ratios from the source's to the result's.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dask.utils import format_bytes, format_time

from dcgemm.plan.extents import choose_chunks
from dcgemm.plan.memory import Footprint, budget_error
from dcgemm.spec.display import PrintedPlan
from dcgemm.spec.limits import MOST_OUTPUT_CHUNKS
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Region, Shape, ceil_div, cells, leading, round_up, whole
from dcgemm.spec.resources import Fleet

_BLOCK_SECONDS = 3e-4  # for its record in the journal, and the Python around it
_COPY_SECONDS, _CACHE = 0.15e-9, 16 << 20  # a byte; twice that through a block far larger than the cache
_LINE_SECONDS, _LINE = 50e-9, 256  # to begin a run of so many bytes in memory
_TASK_SECONDS, _TASKS_A_SLOT = 0.2, 4
_STORAGE_SLOTS = 8  # more of a worker's cores would only wait for its storage
_KERNEL_SCRATCH = 256 << 10
_AMPLE = 192 << 20  # more memory gives no larger chunks
_MOST_PASSES = 4
_STAGE_SCALES = 1, 0.8, 0.6, 0.4, 0.25, 0.12, 0.06, 2, 4
_CLEAR_GAIN = 1.02

Stage = Callable[[Shape], tuple[Layout, Layout]]
"""What it would be to write, and then to read, a stage in these chunks."""


@dataclass(frozen=True)
class Pass:
    source: Layout
    sink: Layout
    block: Shape
    fleet: Fleet

    @property
    def unit(self) -> Shape:
        """Blocks are multiples of it."""
        return self.source.unit if self.sink.exact else self.sink.unit

    @property
    def gathered(self) -> int:
        """Bytes of the buffer in which a block is put together. A single unit needs none."""
        size = math.prod(map(min, self.block, self.sink.shape))
        return 0 if self.block == self.unit else size * self.sink.itemsize

    @functools.cached_property
    def scratch(self) -> int:
        buffers = self.source.scratch + self.gathered + self.sink.scratch
        return buffers + buffers // 16 + _KERNEL_SCRATCH  # as a porter rounds them up

    @functools.cached_property
    def at_once(self) -> int:
        """Tasks on each worker."""
        return sum(self.memory(n + 1) <= self.fleet.memory for n in range(max(self.fleet.slots)))

    def memory(self, tasks: int) -> int:
        return Footprint(0, 0, tasks * self.scratch).total

    def moved(self, layout: Layout) -> int:
        """Bytes of the source or the sink."""
        if layout.exact:
            return round(math.prod(layout.shape) * layout.itemsize * layout.stored_ratio)
        return self._touches(layout) * layout.unit_bytes

    @functools.cached_property
    def work(self) -> float:
        """Seconds of a core."""
        copies = 1 + (self.gathered > 0) + self.gathered / (self.gathered + _CACHE)
        copied = copies * math.prod(self.sink.shape) * self.sink.itemsize
        return (copied * _COPY_SECONDS + _count(self.sink.shape, self.block) * _BLOCK_SECONDS) + sum(
            self.moved(x) * x.byte_seconds
            + self._touches(x) * (x.unit_seconds + x.latency / x.units_per_request)
            for x in (self.source, self.sink)
        )

    @functools.cached_property
    def seconds(self) -> float:
        slots = sum(min(slots, self.at_once, _STORAGE_SLOTS) for slots in self.fleet.slots)
        return self.work / max(1, min(slots, _count(self.sink.shape, self.block))) if slots else math.inf

    @functools.cached_property
    def task(self) -> Shape:
        """The blocks that one task copies in turn."""
        counts = tuple(map(ceil_div, self.sink.shape, self.block))
        tasks = max(
            self.work / _TASK_SECONDS, min(self.work / 0.01, _TASKS_A_SLOT * sum(self.fleet.slots)), 1
        )
        together = leading(counts, int(math.prod(counts) / tasks))
        return tuple(n * extent for n, extent in zip(together, self.block, strict=True))

    def remaining(self, kept: Container[Region]) -> Iterator[Region]:
        """What each task is to copy, if these write units are stored already."""
        for region in cells(whole(self.sink.shape), self.task):
            if kept and any(unit in kept for unit in cells(region, self.unit)):
                blocks = cells(region, self.block)
                yield from (b for b in blocks if not all(unit in kept for unit in cells(b, self.unit)))
            else:
                yield region

    def _touches(self, layout: Layout) -> int:
        """Of a unit by a block."""
        return math.prod(
            ceil_div(n, extent)
            + ceil_div(n, unit)
            - (axis not in layout.skewed) * ceil_div(n, math.lcm(extent, unit))
            for axis, (n, extent, unit) in enumerate(zip(layout.shape, self.block, layout.unit, strict=True))
        )


@dataclass(frozen=True, repr=False)
class TranspositionPlan(PrintedPlan):
    """It prints for people, and `to_dict()` is JSON. The fields are not public."""

    passes: tuple[Pass, ...]
    held: int  # bytes of a result that is kept in memory

    flops, device, sums = 0, "cpu", "K"

    @property
    def blocks(self) -> int:
        return sum(_count(each.sink.shape, each.task) for each in self.passes)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.passes)

    def to_dict(self) -> dict[str, Any]:
        last, slots = self.passes[-1], sum(self.passes[-1].fleet.slots)
        return {
            "shape": list(last.sink.shape),
            "device": self.device,
            "workers": len(last.fleet.slots),
            "slots": slots,
            "passes": len(self.passes),
            "stage_chunks": [list(each.sink.unit) for each in self.passes[:-1]],
            "block": list(map(min, last.task, last.sink.shape)),
            "blocks": self.blocks,
            "tasks": self.blocks,
            "memory": last.fleet.memory + self.held,
            "peak_memory": max(each.memory(each.at_once) for each in self.passes) + self.held,
            "bytes_read": sum(each.moved(each.source) for each in self.passes),
            "bytes_written": sum(each.moved(each.sink) for each in self.passes),
            "occupancy": sum(each.work for each in self.passes) / (slots * self.seconds or 1),
            "seconds": self.seconds,
        }

    def _rows(self) -> dict[str, object]:
        d = self.to_dict()
        return {
            "transpose": f"into {_by(d['shape']) or 'a scalar'}",
            "workers": f"{d['workers']:,}, with {d['slots']:,} slots in all",
            **{
                f"pass {number}": f"chunks of {_by(each.source.unit)} to {_by(each.sink.unit)}, "
                f"in blocks of {_by(tuple(map(min, each.block, d['shape'])))}, {each.at_once} at once"
                for number, each in enumerate(self.passes, 1)
            },
            "tasks": f"{d['tasks']:,}",
            "peak memory": f"{format_bytes(d['peak_memory'])} per worker, of {format_bytes(d['memory'])}",
            "read": format_bytes(d["bytes_read"]),
            "written": format_bytes(d["bytes_written"]),
            "time": f"{format_time(d['seconds'])} (estimated)",
        }


def in_runs(layout: Layout) -> Layout:
    """An array in memory has no chunks, but is slow to cross. Its last axis is taken to be contiguous."""
    if not (layout.exact and layout.resident):
        return layout
    return replace(layout, unit=leading(layout.shape, _LINE // layout.itemsize), unit_seconds=_LINE_SECONDS)


def plan_transposition(
    source: Layout, out: Callable[[Shape], Layout], stage: Stage | None, fleet: Fleet, held: int
) -> tuple[TranspositionPlan, Shape]:
    """A plan, and the chunks that it proposes for the output. `out` says what would come of a proposal."""
    budget, fleet = fleet.memory, replace(fleet, memory=fleet.memory - held)
    sinks: dict[Layout, Shape] = {}
    for chunks in _proposals(source, fleet.memory):
        sinks.setdefault(in_runs(out(chunks)), chunks)
    least = min(_smallest(source, sink, fleet).memory(1) for sink in sinks)
    if least > fleet.memory:
        raise budget_error(budget, least + held, _largest_need(source, [*sinks][-1], held))

    best: tuple[TranspositionPlan, Shape] | None = None
    for sink, chunks in sinks.items():
        # No pass is quicker than one between arrays that have the same chunks.
        floor = _smallest(replace(source, unit=sink.unit), sink, replace(fleet, memory=1 << 60)).seconds
        for stages in range(_MOST_PASSES if stage else 1):
            if best and best[0].seconds <= (stages + 1.2) * floor:
                break
            for route in _routes(source, sink, stage, stages):
                plan = TranspositionPlan(tuple(_best_pass(*ends, fleet) for ends in route), held)
                if not best or plan.seconds * _CLEAR_GAIN < best[0].seconds:
                    best = plan, chunks
    assert best
    return best


def _proposals(source: Layout, memory: int) -> Iterator[Shape]:
    """Chunks like a product's, which follow the source's if they nearly do. Smaller ones may save a stage."""
    usual, smaller, least = (
        choose_chunks(source.shape, source.itemsize, room, source.unit)
        for room in (memory, min(memory, _AMPLE) // 4, 0)
    )
    following = tuple(map(max, usual, map(min, source.unit, source.shape)))
    yield following if math.prod(following) <= 2 * math.prod(usual) else usual
    yield from (smaller, least)


def _routes(
    source: Layout, sink: Layout, stage: Stage | None, stages: int
) -> Iterator[list[tuple[Layout, Layout]]]:
    """The source and sink of each pass, for some ways through so many stages."""
    ends = [(min(a, n), min(b, n)) for a, b, n in zip(source.unit, sink.unit, source.shape, strict=True)]

    def chunks(share: float, scale: float) -> Shape:
        """Multiples of the shorter end's extents, so that blocks can follow both."""
        return tuple(
            min(max(a, b), min(a, b) * max(1, int(scale * a * (b / a) ** share / min(a, b)))) for a, b in ends
        )

    shares = [(number + 1) / (stages + 1) for number in range(stages)]
    for grids in dict.fromkeys(tuple(chunks(share, scale) for share in shares) for scale in _STAGE_SCALES):
        if all(_count(source.shape, grid) <= MOST_OUTPUT_CHUNKS for grid in grids):
            layouts = [source, *itertools.chain(*map(stage, grids) if stage else ()), sink]
            yield list(zip(layouts[::2], layouts[1::2], strict=True))


def _smallest(source: Layout, sink: Layout, fleet: Fleet) -> Pass:
    return Pass(source, sink, source.unit if sink.exact else sink.unit, fleet)


def _best_pass(source: Layout, sink: Layout, fleet: Fleet) -> Pass:
    """Grow the block from one unit, always by the step that gains most for its size."""
    best = _smallest(source, sink, fleet)
    while best.at_once and (
        better := [grown for grown in _grown(best) if grown.seconds * _CLEAR_GAIN < best.seconds]
    ):
        size, seconds = math.prod(best.block), best.seconds
        best = max(better, key=lambda x: math.log(seconds / x.seconds) / math.log(math.prod(x.block) / size))
    return best


def _grown(given: Pass) -> Iterator[Pass]:
    for axis, length in enumerate(given.sink.shape):
        extent, unit, chunk = given.block[axis], given.unit[axis], given.source.unit[axis]
        pieces = ceil_div(min(chunk, length), extent)
        wanted = (
            2 * extent,
            8 * extent,
            chunk,
            ceil_div(chunk, max(pieces - 1, 1)),
            math.lcm(extent, chunk),
            length,
        )
        for longer in sorted({round_up(min(n, length), unit) for n in wanted}):
            if longer > extent:
                yield replace(given, block=(*given.block[:axis], longer, *given.block[axis + 1 :]))


def _largest_need(source: Layout, sink: Layout, held: int) -> str:
    name, layout = max(("a", source), ("out", sink), key=lambda named: named[1].scratch)
    if held > layout.scratch:
        return f"the result takes {format_bytes(held)} in memory (give `out` to store it instead)"
    return f"{name} is stored in units of {format_bytes(layout.unit_bytes)}, which are handled whole"


def _count(shape: Shape, grid: Shape) -> int:
    return math.prod(map(ceil_div, shape, grid))


def _by(extents: Shape) -> str:
    return " × ".join(f"{extent:,}" for extent in extents)
