"""Plans a product for the workers at hand, on the device that suits it."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dcgemm.algorithms.product.backends import on_cores, on_gpus
from dcgemm.algorithms.product.hemv import Sweeper, Sweeping
from dcgemm.algorithms.product.hemv_plan import plan_hemv
from dcgemm.algorithms.product.plan.planner import ProductPlan, plan_with_chunks
from dcgemm.algorithms.product.plan.traffic import least_read
from dcgemm.algorithms.product.reduced_plan import plan_reduced
from dcgemm.algorithms.product.reduction import Reducing
from dcgemm.algorithms.product.stage import Multiplying
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.verify.plan import WIDTHS, plan_check
from dcgemm.backends.cpu.hemv import CpuHemv
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.hemv import CudaHemv
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Backend
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError
from dcgemm.io.outputs.protocol import Contents, Output
from dcgemm.io.views.triangles import Mirrored
from dcgemm.runtime.dask.survey import CALLER_MEMORY, WorkerInfo, resources_of

_WORTH_WAKING_A_GPU = 0.25  # seconds on the cores: the first job on a GPU waits a second or two for CUDA
_CLEAR_GAIN = 1.1


@dataclass(frozen=True)
class Planned:
    backend: Backend[Any, Any]
    plan: ProductPlan
    chunks: Shape  # proposed for the output
    phase: type[Multiplying] = Multiplying


def plan_product(
    product: Product,
    output: Output,
    contents: Contents,
    offers: Sequence[WorkerInfo],
    options: Options,
    look_for_gpus: Callable[[], Sequence[WorkerInfo]] | None = None,
) -> Planned:
    """On the device that `options` name, or the faster by the cost model. With no way to look, on the CPU."""

    def out_layout(chunks: Shape) -> Layout:
        return output.layout(contents, product.stored(chunks)).viewed(product.out_axes)

    def planned(backend: Backend[Any, Any], resources: Resources) -> Planned:
        held = _held_by_worker(output.held_bytes(contents), resources)
        if not (made := _sweep(product, out_layout, backend, resources, held)):
            planner, phase = (
                (plan_reduced, Reducing) if product.reduction else (plan_with_chunks, Multiplying)
            )
            plan, chunks = planner(product.problem, out_layout, backend.model, resources, held)
            made = Planned(backend, plan, product.stored(chunks), phase)
        if options.verify and all(product.shape):  # so that it is refused now, if it does not fit
            cores = resources_of(offers, options.memory)
            plan_check(made.plan.problem, made.plan.out, product.shape, cores, held, WIDTHS)
        return made

    if look_for_gpus and options.device == "cuda":
        return planned(*on_gpus(product, look_for_gpus(), options))
    best = planned(*on_cores(product, offers, options))
    if look_for_gpus and options.device == "auto" and best.plan.cost.seconds() > _WORTH_WAKING_A_GPU:
        with contextlib.suppress(InputValueError):  # there is none, or a budget is too small for it
            other = planned(*on_gpus(product, look_for_gpus(), options))
            if other.plan.seconds * _CLEAR_GAIN < best.plan.seconds:
                return other
    return best


def _sweep(
    product: Product,
    out: Callable[[Shape], Layout],
    general: Backend[Any, Any],
    resources: Resources,
    held: int,
) -> Planned | None:
    """On the device of the general product's back end."""
    for side, factor in zip(Side, product.factors, strict=False):
        if isinstance(matrix := factor.source, Mirrored):
            triangle = side, matrix.lower, matrix.conjugate
            sweeper: Sweeper = (
                CudaHemv(product.dtype, general.gpu, Route.CUBLAS, *triangle)
                if isinstance(general, CudaBackend)
                else CpuHemv(product.dtype, general.model, *triangle)
            )
            kernel = sweeper.model, sweeper.working_bytes
            if swept := plan_hemv(product.problem, side, matrix.lower, out, *kernel, resources, held):
                return Planned(sweeper, swept[0], product.stored(swept[1]), Sweeping)
    return None


def warn_of_rereading(plan: ProductPlan) -> None:
    read, least = plan.cost.bytes_read, least_read(plan.problem, plan.resources.buffer_memory)
    if read > max(8 * least, 16 << 30):
        logging.getLogger("dcgemm").warning(
            f"This product will decode {format_bytes(read)}, {read // least} times what it must, because its "
            "operands' chunks do not suit its budget. Squarer chunks or more memory would make it faster"
        )


def _held_by_worker(result_bytes: int, resources: Resources) -> int:
    """A result in memory counts against the budget of a worker in the caller's process."""
    if resources.remote and result_bytes > CALLER_MEMORY:
        raise InputValueError(
            f"the result takes {format_bytes(result_bytes)}, more than this process has. Give `out`"
        )
    return 0 if resources.remote else result_bytes
