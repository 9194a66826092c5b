"""Plans a product from sizes alone, for a cluster that need not exist yet."""

import math
from dataclasses import replace
from functools import partial

from dcgemm.kernels.cpu.backend import CpuBackend
from dcgemm.kernels.cpu.target import host_target
from dcgemm.kernels.cuda.backend import CudaBackend
from dcgemm.kernels.cuda.gpu import H100
from dcgemm.plan.planner import Plan, plan_with_chunks
from dcgemm.spec.arrays import DType
from dcgemm.spec.options import Options
from dcgemm.spec.problem import Layout, Problem
from dcgemm.spec.region import Shape
from dcgemm.spec.resources import Fleet, KernelModel
from dcgemm.store.new_array import NewArray
from dcgemm.store.output import Contents
from dcgemm.store.scratch import describe_scratch, scratch_location


def plan_sizes(
    shape: Shape, depth: int, dtype: DType, chunk: int, fleet: Fleet, flop_rate: float | None
) -> Plan:
    """For uncompressed operands in a file system, in chunks of about chunk² elements, and cores like ours.

    A fleet that has device memory has an H100 in each worker.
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
    if fleet.device_memory:
        kernel = CudaBackend.for_shape(dtype, H100, shape, depth).model
    else:
        kernel = CpuBackend.for_shape(dtype, host_target(), math.prod(batch), m, n, depth).model
        kernel = replace(kernel, flop_rate=flop_rate or kernel.flop_rate)
    out = partial(NewArray(nowhere, Options()).layout, Contents(shape, dtype, None, {}))
    return plan_with_chunks(problem, out, kernel, fleet)[0]
