"""A pass, which copies one array to another in blocks of whole write units; its cost; and the best block."""

import functools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, ceil_div, cells, leading, round_up, whole
from dcgemm.core.resources import Resources
from dcgemm.runtime.memory import peak_memory, tasks_allowed

_BLOCK_SECONDS = 3e-4  # for its record in the journal, and the Python around it
_COPY_SECONDS, _CACHE = 0.15e-9, 16 << 20  # a byte; twice that through a block far larger than the cache
_LINE_SECONDS, _LINE = 50e-9, 256  # to begin a run of so many bytes in memory
_TASK_SECONDS, _TASKS_A_SLOT = 0.2, 4
_STORAGE_SLOTS = 8  # more of a worker's cores would only wait for its storage
_KERNEL_SCRATCH = 256 << 10
CLEAR_GAIN = 1.02


@dataclass(frozen=True)
class Pass:
    source: Layout
    sink: Layout
    block: Shape
    resources: Resources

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
        return buffers + buffers // 16 + _KERNEL_SCRATCH  # as a context rounds them up

    @functools.cached_property
    def at_once(self) -> int:
        """The tasks that run at once on each worker."""
        return tasks_allowed(self.resources.memory, self.scratch, max(self.resources.slots))

    def memory(self, tasks: int) -> int:
        return peak_memory(tasks, self.scratch)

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
        return (copied * _COPY_SECONDS + cell_count(self.sink.shape, self.block) * _BLOCK_SECONDS) + sum(
            self.moved(x) * x.byte_seconds
            + self._touches(x) * (x.unit_seconds + x.latency / x.units_per_request)
            for x in (self.source, self.sink)
        )

    @functools.cached_property
    def seconds(self) -> float:
        slots = sum(min(slots, self.at_once, _STORAGE_SLOTS) for slots in self.resources.slots)
        return self.work / max(1, min(slots, cell_count(self.sink.shape, self.block))) if slots else math.inf

    @functools.cached_property
    def task(self) -> Shape:
        """The blocks that one task copies in turn."""
        counts = tuple(map(ceil_div, self.sink.shape, self.block))
        tasks = max(
            self.work / _TASK_SECONDS, min(self.work / 0.01, _TASKS_A_SLOT * sum(self.resources.slots)), 1
        )
        together = leading(counts, int(math.prod(counts) / tasks))
        return tuple(n * extent for n, extent in zip(together, self.block, strict=True))

    def remaining(self, kept: Container[Region]) -> Iterator[Region]:
        """What each task is to copy, if these write units are stored already."""
        for region in cells(whole(self.sink.shape), self.task):
            if kept and any(unit in kept for unit in cells(region, self.unit)):
                for block in cells(region, self.block):
                    units = list(cells(block, self.unit))
                    left = [unit for unit in units if unit not in kept]
                    yield from [block] if len(left) == len(units) else left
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


def in_runs(layout: Layout) -> Layout:
    """An array in memory has no chunks, but is slow to cross. Its last axis is taken to be contiguous."""
    if not (layout.exact and layout.resident):
        return layout
    return replace(layout, unit=leading(layout.shape, _LINE // layout.itemsize), unit_seconds=_LINE_SECONDS)


def smallest_pass(source: Layout, sink: Layout, resources: Resources) -> Pass:
    return Pass(source, sink, source.unit if sink.exact else sink.unit, resources)


def best_pass(source: Layout, sink: Layout, resources: Resources) -> Pass:
    """Grow the block from one unit, always by the step that gains most for its size."""
    best = smallest_pass(source, sink, resources)
    while best.at_once and (
        better := [grown for grown in _grown(best) if grown.seconds * CLEAR_GAIN < best.seconds]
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


def cell_count(shape: Shape, grid: Shape) -> int:
    return math.prod(map(ceil_div, shape, grid))
