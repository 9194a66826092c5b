"""Transposition: any permutation of axes, between any two chunkings."""

import math
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from dcgemm.algorithms.rechunk.passes import in_runs
from dcgemm.algorithms.rechunk.plan import TranspositionPlan, plan_transposition
from dcgemm.algorithms.rechunk.tasks import Transposing
from dcgemm.algorithms.sparse.operation import sparse_input
from dcgemm.algorithms.sparse.transpose import CsrTransposition
from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.api.arguments.operands import Opener
from dcgemm.api.result import Result
from dcgemm.core.options import Options, checked, integers
from dcgemm.core.region import Region, Shape, size_of, whole
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.labels import coordinates, name_axes
from dcgemm.io.opening import ZarrArray
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output, refuse_overlap
from dcgemm.io.outputs.intermediates import Intermediates, intermediate_layouts
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.runtime.dask.survey import WorkerInfo, own_offer, resources_of
from dcgemm.runtime.events import Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import LookForGpus, Operation, work_through
from dcgemm.runtime.progress import bar
from dcgemm.runtime.report import Tally


def transpose(
    a: Any, out: Any = None, *, axes: Sequence[int] | None = None, conjugate: bool = False, **options: Any
) -> Result:
    """Store `a` with its axes permuted, like `numpy.transpose`: by default they are reversed.

    The type is kept. `conjugate=True` also negates the imaginary parts. Operands, `out` and the options are
    those of `gemm`, and any chunks may lead to any others: see docs/transpose.md.
    A CSR matrix gives a CSR matrix: see docs/sparse.md.
    """
    tally, parsed = Tally(time.perf_counter()), Options.parse(options)
    if conjugate not in (True, False):
        raise InputTypeError(f"conjugate={conjugate!r:.60}: expected True or False")
    output = open_output(out, parsed)
    sparse = sparse_input("a", a, parsed)
    operand = sparse or _checked_dense(Opener("a", parsed, output.location)(a), conjugate)
    order = checked("axes", axes, partial(_permutation, len(operand.shape)))
    kept = operand.stored.dtype.newbyteorder("=")
    if parsed.dtype is not None:
        raise InputTypeError(f"dtype does not apply: a transposition keeps the type, {kept}")
    if isinstance(out, ZarrArray) and out.dtype.newbyteorder("=") != kept:
        raise InputTypeError(f"out holds {out.dtype}, but a transposition keeps the type, {kept}")
    if parsed.verify:
        raise InputValueError("verify checks arithmetic, and a transposition does none. Leave it out")
    if sparse:
        return CsrTransposition(sparse, order, bool(conjugate), out, parsed).run(tally)
    return _Transposition(replace(operand, axes=order), bool(conjugate), output, parsed).run(tally)


def _checked_dense(a: Operand, conjugate: bool) -> Operand:
    """Records of numbers stay records, although a product would take them for complex samples."""
    dtype = a.stored.dtype
    for field in [dtype[name] for name in dtype.names] if dtype.names else [dtype]:
        require_numbers(a.name, field)
    if dtype.names and conjugate:
        raise InputTypeError(
            'a holds records, which have no conjugate of their own type. Pass dcgemm.samples(a, "record")'
        )
    return a


def _permutation(ndim: int, axes: Any) -> tuple[int, ...]:
    if axes is None:
        return tuple(reversed(range(ndim)))
    given = integers(axes) if isinstance(axes, str) else tuple(map(operator.index, axes))
    if len(given) != ndim:
        raise ValueError(f"expected each of a's {ndim} axes once")
    return normalize_axis_tuple(given, ndim)


@dataclass(frozen=True)
class _Planned:
    plan: TranspositionPlan
    chunks: Shape


class _Transposition(Operation[_Planned]):
    def __init__(self, a: Operand, conjugate: bool, output: Output, options: Options) -> None:
        refuse_overlap(output.location, [(a.name, place) for place in a.places])
        self.a, self.conjugate = a, conjugate and a.stored.dtype.kind == "c"
        unnamed = [f"{output.axis_prefix}axis_{axis}" for axis in range(len(a.axes))]
        dims = name_axes(a.labels, unnamed, options.dims)
        dtype = a.stored.dtype.newbyteorder("=")
        contents = Contents(a.source.layout.shape, dtype, dims, coordinates(a.labels, dims))
        parameters = {"operation": "transpose", "axes": a.axes, "conjugate": self.conjugate}
        super().__init__([a], [a], parameters, contents, output, options)

    def choose(self, offers: Sequence[WorkerInfo], look_for_gpus: LookForGpus | None) -> _Planned:
        contents, place = self.contents, self.output.location
        source = in_runs(self.a.stored.layout).viewed(self.a.axes)
        stage = (
            partial(intermediate_layouts, place, contents.shape, contents.dtype)
            if place and not place.resident
            else None
        )
        if (source.resident or not stage) and not all(offer.local for offer in offers):
            offers = [own_offer(None)]  # sending an array to the workers and back would only copy it more
        resources, held = resources_of(offers, self.options.memory), self.output.held_bytes(contents)
        return _Planned(
            *plan_transposition(source, partial(self.output.layout, contents), stage, resources, held)
        )

    def compute(self, choice: _Planned, run: Run, executor: Executor) -> None:
        passes, size = choice.plan.passes, math.prod(self.contents.shape)
        stages = Intermediates(run.sink, [each.sink.unit for each in passes[:-1]])
        sources, sinks = [self.a.source, *stages.sources], [*stages.sinks, run.sink]
        # Back from the output to the last array that is complete, if any is.
        kept = [set(run.kept(executor.each))]
        while len(kept) < len(passes) and sum(map(size_of, kept[0])) < size:
            kept.insert(0, set(stages.kept(-len(kept), executor.each)))
        skipped = len(passes) - len(kept)
        done, total = (
            skipped * size + sum(size_of(unit) for units in kept for unit in units),
            len(passes) * size,
        )
        passed = {unit: (range(1),) for units in kept for unit in units}
        executor.emit(
            Resumed(done / (total or 1), 0, {whole(self.contents.shape): (range(skipped),)} | passed)
        )

        itemsize = self.contents.dtype.itemsize
        with bar(total * itemsize, "B", self.options.progress, done * itemsize) as advance:

            def copied(region: Region, _: None) -> None:
                advance(size_of(region) * itemsize)

            for number, units in enumerate(kept, skipped):
                each, last = passes[number], number == len(passes) - 1
                errand = Transposing(sources[number], sinks[number], each, self.conjugate and last)
                work_through(executor, errand, each.remaining(units), copied, each.at_once)
                stages.keep_from(number)
