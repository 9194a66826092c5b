"""Plans a product from sizes alone, for a cluster that need not exist yet."""

from dataclasses import replace
from functools import partial

from dcgemm.algorithms.product.epilogues.scale import Scale
from dcgemm.algorithms.product.plan.planner import ProductPlan, plan_product
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cuda.gpu import H100
from dcgemm.backends.provider import Request
from dcgemm.backends.registry import offers, probe_hardware
from dcgemm.core.arrays import DType
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.resources import Resources
from dcgemm.io.outputs.new_array import NewArray
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.zarr.scratch import describe_scratch, scratch_location


def plan_sizes(
    shape: Shape, depth: int, dtype: DType, chunk: int, resources: Resources, flop_rate: float | None
) -> ProductPlan:
    """Plan 4M for uncompressed operands in a file system, in chunks of about chunk² elements.

    The workers' cores are like ours. Resources that have device memory have an H100 in each worker.
    """
    *batch, m, n = shape
    nowhere = scratch_location(None, Options())

    def operand(free: int) -> Layout:
        rows = min(free, max(chunk, chunk**2 // depth))
        columns = min(depth, chunk**2 // rows)
        chunks = (*(max(1, min(length, chunk**2 // (rows * columns))) for length in batch), rows, columns)
        return describe_scratch("an operand", nowhere, (*batch, free, depth), dtype, chunks).layout

    problem = Problem(dtype, shape, depth, operand(m), operand(n), Scale())
    device, gpu = ("cuda", H100) if resources.device_memory else ("cpu", None)
    request = Request(dtype, shape, depth, (dtype, dtype), method="4m")
    backend, _ = next(offers(request, device, [probe_hardware(gpu)]))
    if flop_rate and isinstance(backend, CpuBackend):
        clock = backend.target.clock * flop_rate / backend.model.flop_rate
        backend = replace(backend, target=replace(backend.target, clock=clock))
    out = partial(NewArray(nowhere, Options()).layout, Contents(shape, dtype, None, {}))
    return plan_product(problem, out, backend, resources)
