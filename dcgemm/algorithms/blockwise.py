"""A function of the caller's, applied to the last axes of arrays, block by block along the others."""

import math
import operator
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dcgemm.backends.cpu.transpose import copy_into
from dcgemm.core.arrays import Array, DType
from dcgemm.core.chunks import nested_chunks
from dcgemm.core.options import Options
from dcgemm.core.region import (
    Region,
    Shape,
    ceil_div,
    cells,
    index,
    leading,
    round_up,
    shape_of,
    unbroadcast,
    whole,
    within,
)
from dcgemm.errors import InputTypeError, InputValueError, OverBudgetError
from dcgemm.io.context import IOContext
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source, read_into
from dcgemm.io.tasks import MapTasks
from dcgemm.io.zarr.metadata import Json
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.map import MapPlan, PlannedWork
from dcgemm.runtime.memory import largest_need, peak_memory, tasks_allowed
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Share
from dcgemm.runtime.reporting.events import Resumed
from dcgemm.runtime.workers.blas import blas_threads
from dcgemm.runtime.workers.info import Workers

_CHUNK_BYTES = 2 << 20  # of the largest array in one call, were it complex128
_WIDEST, _COPIES = 16, 8  # the function may hold so many such arrays at once
_TASK_BYTES, _TASKS_A_SLOT = 64 << 20, 4


@dataclass(frozen=True)
class MapFunction:
    """A function with its operands. Those are viewed with equally many leading axes, which broadcast."""

    function: Callable[..., Any]
    sources: tuple[Source, ...]
    leading: Shape

    @property
    def cores(self) -> list[Shape]:
        return [source.layout.shape[len(self.leading) :] for source in self.sources]

    @property
    def reader_bytes(self) -> int:
        return sum(source.layout.scratch for source in self.sources)

    def read(self, box: Region, context: IOContext, reuse: bool = False) -> list[Array]:
        """Read each operand for a box of the leading axes. Arrays to `reuse` last until the next read."""
        arrays = []
        for number, (source, core) in enumerate(zip(self.sources, self.cores, strict=True)):
            region = (*unbroadcast(box, source.layout.shape[: len(box)]), *whole(core))
            allocate = partial(context.buffer, f"operand {number}") if reuse else np.empty
            buffer = allocate(shape_of(region), source.dtype.newbyteorder("="))
            arrays.append(read_into(buffer, source, region, context))
        return arrays

    def apply(self, arrays: Sequence[Array]) -> Array:
        values, count = self.function(*arrays), len(self.leading)
        if (
            isinstance(values, np.ma.MaskedArray)
            or hasattr(values, "unit")
            or (result := np.asarray(values)).dtype.kind not in "biufc"
        ):
            raise InputTypeError(
                f"the function of a map gave a {type(values).__name__}, not a plain array of numbers"
            )
        expected = np.broadcast_shapes(*(array.shape[:count] for array in arrays))
        if result.shape[:count] != expected:
            raise InputValueError(
                f"the function of a map gave the shape {result.shape}, which must begin with {expected}"
            )
        return result

    def form(self, executor: Executor | None) -> tuple[Shape, DType]:
        """Find the shape and type of the result from the first item, or without an executor from none."""
        if executor and all(self.leading):
            found: list[tuple[Shape, DType]] = []
            scratch = self.reader_bytes + _COPIES * _WIDEST * max(map(math.prod, self.cores))
            first = whole([1] * len(self.leading))
            executor.map(
                MapTasks(
                    "probe", self._form_at, [first], self.sources, scratch, lambda _, form: found.append(form)
                )
            )
            return found[0]
        leading = (0,) * max(len(self.leading), 1)
        empty = [
            np.empty((*leading, *core), x.dtype) for x, core in zip(self.sources, self.cores, strict=True)
        ]
        try:
            result = replace(self, leading=leading).apply(empty)
        except Exception as error:
            raise InputValueError(
                f"there are no values to try the function of a map on, and on empty arrays it raised "
                f"{error!r}. Give the result's shape and dtype"
            ) from error
        return (*self.leading, *result.shape[len(leading) :]), result.dtype

    def _form_at(self, box: Region, context: IOContext) -> tuple[Shape, DType]:
        result = self.apply(self.read(box, context))
        return (*self.leading, *result.shape[len(box) :]), result.dtype


@dataclass(frozen=True, repr=False, kw_only=True)
class BlockwisePlan(MapPlan):
    piece: Shape  # along the leading axes: what the function is called for
    unit: Shape  # what is written at once
    gathered: Shape  # what is read at once, so that no operand's chunks are decoded many times
    task: Shape

    @property
    def blas_threads(self) -> int:
        """Those that each task may give the BLAS."""
        slots = min(self.resources.slots)
        return max(1, slots // max(1, min(self.at_once, self.blocks)))


class Blockwise(Operation[BlockwisePlan]):
    unverifiable = "verify checks products, and cannot check a function. Leave it out"

    def __init__(
        self,
        mapped: MapFunction,
        operands: Sequence[Operand],
        parameters: Json,
        contents: Contents,
        output: Output,
        options: Options,
    ) -> None:
        super().__init__(operands, operands, parameters, contents, output, options)
        self.mapped = mapped

    def plan(self, workers: Workers) -> BlockwisePlan:
        mapped, contents, count = self.mapped, self.contents, len(self.mapped.leading)
        layouts, core = [source.layout for source in mapped.sources], contents.shape[count:]
        resources = workers.able_to_use(any(layout.resident for layout in layouts)).resources
        item = _WIDEST * max(1, math.prod(core), *map(math.prod, mapped.cores))
        largest = max(layouts, key=lambda layout: math.prod(layout.shape) * layout.itemsize)
        items = max(1, min(_CHUNK_BYTES, resources.memory // (8 * _COPIES)) // item)
        chunks = (*nested_chunks(mapped.leading, largest.unit[:count], items), *(max(n, 1) for n in core))
        out = self.output.layout(contents, chunks)
        unit = out.unit[:count]
        piece = leading(tuple(map(min, unit, mapped.leading)), items)  # the caller's chunks may be larger
        result = math.prod(map(min, unit, mapped.leading)) * math.prod(core) * contents.dtype.itemsize

        def scratch(box: Shape) -> int:
            read = sum(
                math.prod(map(min, box, x.shape)) * math.prod(x.shape[count:]) * x.itemsize for x in layouts
            )
            buffers = mapped.reader_bytes + read + out.scratch + result
            return buffers + buffers // 16 + _COPIES * item * math.prod(piece)

        if (least := peak_memory(1, scratch(unit))) > resources.memory:
            cause = f"the function may take {_COPIES} arrays of {format_bytes(item)}"
            stored = largest_need({x.name: x.stored.layout for x in self.read}, 0)
            raise OverBudgetError(
                resources.memory, least, cause if scratch(unit) > 2 * mapped.reader_bytes else stored
            )
        gathered = list(unit)
        for axis in reversed(range(count)):
            chunk = max(min(layout.unit[axis], layout.shape[axis]) for layout in layouts)
            gathered[axis] = round_up(max(chunk, 1), unit[axis])
            while gathered[axis] > unit[axis] and peak_memory(1, scratch(tuple(gathered))) > resources.memory:
                gathered[axis] = round_up(gathered[axis] // 2 - unit[axis] // 2, unit[axis]) or unit[axis]

        counts, at_once = tuple(map(ceil_div, mapped.leading, gathered)), scratch(tuple(gathered))
        tasks = max(_TASKS_A_SLOT * sum(resources.slots), math.prod(mapped.leading) * item // _TASK_BYTES)
        task = tuple(map(operator.mul, leading(counts, math.prod(counts) // tasks), gathered))
        return BlockwisePlan(
            method="a function of each block",
            shape=contents.shape,
            chunks=chunks,
            resources=resources,
            at_once=tasks_allowed(resources.memory, at_once, max(resources.slots)),
            scratch=at_once,
            blocks=math.prod(map(ceil_div, mapped.leading, task)) if all(core) else 0,
            bytes_read=sum(math.prod(layout.shape) * layout.itemsize for layout in layouts),
            bytes_written=math.prod(contents.shape) * contents.dtype.itemsize,
            block=(*task, *chunks[count:]),
            piece=piece,
            unit=unit,
            gathered=tuple(gathered),
            task=task,
        )

    def compute(self, plan: BlockwisePlan, run: Run, executor: Executor) -> None:
        kept, core = run.kept(executor.map), whole(plan.shape[len(plan.task) :])

        def left(task: Region) -> tuple[Region, frozenset[Region]] | None:
            """Give the task with its units that are stored already, or None if all are."""
            boxes = list(cells(task, plan.unit))
            done = frozenset(
                box for box in boxes if all(x in kept for x in cells((*box, *core), run.sink.layout.unit))
            )
            return (task, done) if len(done) < len(boxes) else None

        every = partial(cells, whole(self.mapped.leading), plan.task)
        finished = sum(not left(task) for task in every()) if kept else 0
        executor.emit(Resumed(finished / (plan.blocks or 1), 0, dict.fromkeys(kept, (range(1),))))
        store = partial(_store, self.mapped, self.contents.dtype, run.sink, plan)
        with blas_threads(plan.blas_threads):
            executor.map(
                MapTasks(
                    "map",
                    store,
                    filter(None, map(left, every())),
                    [*self.mapped.sources, run.sink],
                    plan.scratch,
                ),
                PlannedWork(plan.at_once, share=lambda item: Share.of((*item[0], *core))),
            )


def _store(
    mapped: MapFunction,
    dtype: DType,
    sink: Sink,
    plan: BlockwisePlan,
    item: tuple[Region, Set[Region]],
    context: IOContext,
) -> None:
    (task, done), core = item, plan.shape[len(plan.task) :]
    for gathered in cells(task, plan.gathered):
        boxes = [box for box in cells(gathered, plan.unit) if box not in done]
        # The function may change or keep its arguments. So it gets copies, unless it is called for all.
        in_pieces = any(len(span) > length for span, length in zip(gathered, plan.piece, strict=True))
        arrays = mapped.read(gathered, context, reuse=in_pieces) if boxes else []
        for box in boxes:
            region, result = (*box, *whole(core)), None
            for piece in cells(box, plan.piece):
                context.check_cancelled()
                values = mapped.apply(_copies(arrays, within(piece, gathered)) if in_pieces else arrays)
                values = _as_block(values, piece, core, dtype)
                if piece == box:
                    result = values
                else:
                    result = context.buffer("result", shape_of(region), dtype)
                    result[index(within(piece, box))] = values
            assert result is not None
            for unit, target in sink.filling(region, None, context):
                copy_into(target, result[index(within(unit, region))])


def _copies(arrays: Sequence[Array], piece: Region) -> list[Array]:
    return [x[index(unbroadcast(piece, x.shape[: len(piece)]))].copy() for x in arrays]


def _as_block(values: Array, piece: Region, core: Shape, dtype: DType) -> Array:
    """Check what the function gave, and broadcast it over the piece."""
    shape = *shape_of(piece), *core
    if values.shape[len(piece) :] != core or not np.can_cast(values.dtype, dtype, "same_kind"):
        raise InputValueError(
            f"the function of a map gave {values.dtype} of shape {values.shape} for a block of "
            f"{dtype} of shape {shape}"
        )
    return np.broadcast_to(values, shape)
