"""Plans a product from sizes alone, for a cluster that need not exist yet."""

import math
from dataclasses import replace
from functools import partial

from dcgemm.algorithms.product.plan.planner import ProductPlan, plan_with_chunks
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import H100
from dcgemm.backends.model import KernelModel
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
    """For uncompressed operands in a file system, in chunks of about chunk² elements, and cores like ours.

    A resources that has device memory has an H100 in each worker.
    """
    *batch, m, n = shape
    nowhere = scratch_location(None, Options())

    def operand(free: int) -> Layout:
        rows = min(free, max(chunk, chunk**2 // depth))
        columns = min(depth, chunk**2 // rows)
        chunks = (*(max(1, min(length, chunk**2 // (rows * columns))) for length in batch), rows, columns)
        return describe_scratch("an operand", nowhere, (*batch, free, depth), dtype, chunks).layout

    problem = Problem(dtype, shape, depth, operand(m), operand(n))
    kernel: KernelModel
    if resources.device_memory:
        kernel = CudaBackend.for_shape(dtype, H100, shape, depth).model
    else:
        kernel = CpuBackend.for_shape(dtype, host_target(), math.prod(batch), m, n, depth).model
        kernel = replace(kernel, flop_rate=flop_rate or kernel.flop_rate)
    out = partial(NewArray(nowhere, Options()).layout, Contents(shape, dtype, None, {}))
    return plan_with_chunks(problem, out, kernel, resources)[0]
