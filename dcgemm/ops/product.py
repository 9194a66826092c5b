"""The path that every product takes: survey the workers, plan, begin the output, run, finish it."""

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dcgemm.errors import InputValueError
from dcgemm.kernels.cpu.backend import CpuBackend
from dcgemm.ops.labels import MATRIX_AXES, Labels, coordinates, name_axes
from dcgemm.ops.operands import Input
from dcgemm.ops.result import Result
from dcgemm.plan.planner import Plan, plan_with_chunks
from dcgemm.plan.traffic import least_read
from dcgemm.runtime.cluster import connect
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.job import Job, Operand
from dcgemm.runtime.progress import progress_bar
from dcgemm.runtime.report import Tally
from dcgemm.runtime.survey import CALLER_MEMORY, fleet_of, wait_for_offers
from dcgemm.spec.arrays import DType
from dcgemm.spec.options import Options
from dcgemm.spec.problem import Axes, Layout, Problem
from dcgemm.spec.region import Shape
from dcgemm.spec.resources import Fleet
from dcgemm.store.output import Contents, Output, refuse_overlap
from dcgemm.store.sink import AxesSink
from dcgemm.version import __version__


@dataclass(frozen=True)
class Product:
    """alpha·A·B + beta·C, as an operation states it."""

    a: Input  # viewed as (*batch, M, K)
    b: Input  # viewed as (*batch, N, K)
    c: Input | None  # viewed as (*batch, M, N)
    alpha: complex
    beta: complex
    dtype: DType
    shape: Shape  # (*batch, M, N)
    labels: Labels  # of those axes
    out_axes: Axes  # None for an M or N that the result lacks, because an operand is a vector
    provenance: dict[str, Any]

    @property
    def inputs(self) -> list[Input]:
        return [self.a, self.b, self.c] if self.c else [self.a, self.b]

    def stored(self, per_axis: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(item for item, axis in zip(per_axis, self.out_axes, strict=True) if axis is not None)


def run_product(product: Product, output: Output, options: Options, tally: Tally) -> Result:
    refuse_overlap(output.location, [(x.name, place) for x in product.inputs for place in x.places])
    contents = _contents(product, output, options)
    output.check(contents)

    a, b = product.a.source.layout, product.b.source.layout
    depth = a.shape[-1] if product.alpha else 0
    factors, addend = [product.a, product.b] if depth else [], product.c if product.beta else None
    read = [*factors, addend] if addend else factors
    problem = Problem(product.dtype, product.shape, depth, a, b, addend.source.layout if addend else None)

    def out_layout(chunks: Shape) -> Layout:
        return output.layout(contents, product.stored(chunks)).viewed(product.out_axes)

    with connect(options) as client, contextlib.ExitStack() as stack:
        offers = wait_for_offers(client, [x.stored for x in read if not x.staging], options.timeout)
        *batch, m, n = problem.shape
        # Any worker can run the narrowest one's kernel, and all then give the same bits.
        target = min(offer.target for offer in offers)
        backend = CpuBackend.for_shape(problem.dtype, target, math.prod(batch), m, n, depth)
        fleet = fleet_of(offers, options.memory)
        held = _held_by_worker(output.held_bytes(contents), fleet)
        plan, chunks = plan_with_chunks(problem, out_layout, backend.model, fleet, held)
        if options.dry_run:
            return Result(None, None, plan, contents.dims, contents.coordinates)

        _warn_of_rereading(plan)
        for operand in read:
            if operand.staging:
                stack.enter_context(operand.staging.staged(client))
        with (
            output.writing(contents, product.stored(chunks)) as sink,
            progress_bar(problem.flops, options.progress) as bar,
        ):
            job = Job(
                problem.dtype,
                backend,
                tuple(Operand(factor.source, factor.conjugate) for factor in factors),
                Operand(addend.source) if addend else None,
                AxesSink(sink, product.out_axes),
                product.alpha,
                product.beta,
            )
            Executor(client, plan, job, [tally, bar], options.timeout).run(offers)
    return Result(output.array(), tally.report(plan), plan, contents.dims, contents.coordinates)


def _contents(product: Product, output: Output, options: Options) -> Contents:
    unnamed = (*(f"batch_{axis}" for axis in range(len(product.shape) - 2)), *MATRIX_AXES)
    labels = product.stored(product.labels)
    dims = name_axes(labels, [output.axis_prefix + name for name in product.stored(unnamed)], options.dims)
    operands = {operand.name: operand.describe() for operand in product.inputs}
    provenance = {
        "version": __version__,
        **product.provenance,
        "method": options.method,
        "operands": operands,
    }
    return Contents(product.stored(product.shape), product.dtype, dims, coordinates(labels, dims), provenance)


def _warn_of_rereading(plan: Plan) -> None:
    read, least = plan.cost.bytes_read, least_read(plan.problem, plan.fleet.memory)
    if read > max(8 * least, 16 << 30):
        logging.getLogger("dcgemm").warning(
            f"This product will decode {format_bytes(read)}, {read // least} times what it must, because its "
            "operands' chunks do not suit its budget. Squarer chunks or more memory would make it faster"
        )


def _held_by_worker(result_bytes: int, fleet: Fleet) -> int:
    """A result in memory counts against the budget of a worker in the caller's process."""
    if fleet.remote and result_bytes > CALLER_MEMORY:
        raise InputValueError(
            f"the result takes {format_bytes(result_bytes)}, more than this process has. Give `out`"
        )
    return 0 if fleet.remote else result_bytes
