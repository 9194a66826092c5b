"""A copy as an operation: a transposition, or the conversion of a file. Each pass is one map stage."""

import math
from functools import partial

from dcgemm.algorithms.rechunk.intermediates import Intermediates, intermediate_layouts
from dcgemm.algorithms.rechunk.passes import in_runs
from dcgemm.algorithms.rechunk.plan import TranspositionPlan, plan_transposition
from dcgemm.algorithms.rechunk.tasks import copy_region
from dcgemm.core.options import Options
from dcgemm.core.region import size_of, whole
from dcgemm.io.labels import coordinates, name_axes
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import refuse_overlap
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.tasks import MapTasks
from dcgemm.io.zarr.metadata import Json
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.map import PlannedWork
from dcgemm.runtime.operation import Operation
from dcgemm.runtime.plan import Share
from dcgemm.runtime.reporting.events import Resumed
from dcgemm.runtime.workers.info import Workers


class Copy(Operation[TranspositionPlan]):
    """Stores an operand in the order of its `axes`, with its own type."""

    unverifiable = "verify checks arithmetic, and a transposition does none. Leave it out"

    def __init__(
        self,
        a: Operand,
        conjugate: bool,
        parameters: Json,
        output: Output,
        options: Options,
        named: bool = True,
    ) -> None:
        """Unless it is `named`, the result's axes get names only where the caller or a group needs them."""
        refuse_overlap(output.location, [(a.name, place) for place in a.places])
        self.a, self.conjugate = a, conjugate
        unnamed = [f"{output.axis_prefix}axis_{axis}" for axis in range(len(a.axes))]
        dims = name_axes(a.labels, unnamed, options.dims)
        shown = dims if named or options.dims or output.axis_prefix else None
        shape, dtype = a.source.layout.shape, a.stored.dtype.newbyteorder("=")
        contents = Contents(shape, dtype, shown, coordinates(a.labels, dims), units=a.units)
        super().__init__([a], [a], parameters, contents, output, options)

    def plan(self, workers: Workers) -> TranspositionPlan:
        contents, place = self.contents, self.output.location
        source = in_runs(self.a.stored.layout).viewed(self.a.axes)
        stored = place if place and not place.resident else None
        intermediate = (
            partial(intermediate_layouts, stored, contents.shape, contents.dtype) if stored else None
        )
        # Sending an array to the workers and back would only copy it more.
        resources = workers.able_to_use(source.resident or not stored).resources
        out = partial(self.output.layout, contents)
        return plan_transposition(source, out, intermediate, resources, self.held_bytes(resources))

    def compute(self, plan: TranspositionPlan, run: Run, executor: Executor) -> None:
        passes, size = plan.passes, math.prod(self.contents.shape)
        between = Intermediates(run.sink, [each.sink.unit for each in passes[:-1]])
        sources, sinks = [self.a.source, *between.sources], [*between.sinks, run.sink]
        # Back from the output to the last array that is complete, if any is.
        kept = [set(run.kept(executor.map))]
        while len(kept) < len(passes) and sum(map(size_of, kept[0])) < size:
            kept.insert(0, set(between.kept(-len(kept), executor.map)))
        skipped = len(passes) - len(kept)

        done = skipped * size + sum(size_of(unit) for units in kept for unit in units)
        passed = {whole(self.contents.shape): (range(skipped),)} | {
            unit: (range(1),) for units in kept for unit in units
        }
        executor.emit(Resumed(done / (len(passes) * size or 1), 0, passed))
        itemsize = passes[-1].sink.itemsize
        for number, units in enumerate(kept, skipped):
            each, ends = passes[number], (sources[number], sinks[number])
            copy = partial(copy_region, *ends, each, self.conjugate and number == len(passes) - 1)
            executor.map(
                MapTasks("transpose", copy, each.remaining(units), ends, each.scratch),
                PlannedWork(each.at_once, amount=lambda box: size_of(box) * itemsize, share=Share.of),
            )
            between.keep_from(number)
