"""Chooses a back end for the workers at hand, and gets a plan for it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dask.utils import format_bytes

from dcgemm.errors import InputValueError
from dcgemm.kernels.cpu.backend import CpuBackend
from dcgemm.ops.statement import Product
from dcgemm.plan.planner import Plan, plan_with_chunks
from dcgemm.plan.traffic import least_read
from dcgemm.plan.verification import WIDTHS, plan_check
from dcgemm.runtime.survey import CALLER_MEMORY, Offer, fleet_of
from dcgemm.spec.options import Options
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Shape
from dcgemm.spec.resources import Fleet
from dcgemm.store.output import Contents, Output


@dataclass(frozen=True)
class Planned:
    backend: CpuBackend
    plan: Plan
    chunks: Shape  # proposed for the output


def plan_product(
    product: Product, output: Output, contents: Contents, offers: Sequence[Offer], options: Options
) -> Planned:
    def out_layout(chunks: Shape) -> Layout:
        return output.layout(contents, product.stored(chunks)).viewed(product.out_axes)

    *batch, m, n = product.shape
    # Any worker can run the narrowest one's kernel, and all then give the same bits.
    target = min(offer.target for offer in offers)
    backend = CpuBackend.for_shape(product.dtype, target, math.prod(batch), m, n, product.depth)
    fleet = fleet_of(offers, options.memory)
    held = _held_by_worker(output.held_bytes(contents), fleet)
    plan, chunks = plan_with_chunks(product.problem, out_layout, backend.model, fleet, held)
    if options.verify and all(product.shape):  # so that it is refused now, if it does not fit
        plan_check(plan.problem, plan.out, product.shape, fleet, held, WIDTHS)
    return Planned(backend, plan, product.stored(chunks))


def warn_of_rereading(plan: Plan) -> None:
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
