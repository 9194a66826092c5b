"""Chooses among the back ends for a GPU's int8 tensor cores."""

import math
from typing import Any

from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.int8.exact import CudaExact
from dcgemm.backends.cuda.int8.residues import CudaResidues
from dcgemm.backends.cuda.model import arithmetic_type
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.protocol import Backend
from dcgemm.backends.provider import Provider, Request
from dcgemm.core.samples import exact_type, holds_integers, narrowest

_LEAST_SIDE = 512  # of M, N and K: below it residues never win, so they are not worth planning
_LEAST_ROWS = 8  # of samples: with fewer, slabs of padding would be larger than the samples in doubles


def _offer(request: Request, gpu: Gpu) -> Backend[Any, Any] | None:
    (*batch, m, n), depth = request.shape, request.depth
    if not request.is_plain or not depth or request.method == "3m":
        return None
    if request.exact:  # where this declines, the floating-point back end is exact too
        wide = exact_type(request.dtype, depth)
        suits = all(
            narrowest(kind, wide).itemsize == (2 if wide.kind == "c" else 1) for kind in request.given
        )
        return CudaExact(wide, gpu) if suits and min(m, n) >= _LEAST_ROWS and depth >= _LEAST_SIDE else None
    if request.method == "residues" or (request.method == "auto" and min(m, n, depth) >= _LEAST_SIDE):
        dtype = arithmetic_type(request.dtype, depth, any(map(holds_integers, request.given)))
        if math.prod(batch) > 1:  # part of a stack is not dense, as the split into fp16 needs it
            return CudaResidues(CudaBackend(dtype, gpu, Route.CUBLAS), depth, not request.fast)
        return CudaResidues(CudaBackend.for_shape(dtype, gpu, request.shape, depth), depth, not request.fast)
    return None


CUDA_INT8 = Provider(
    "cuda int8",
    "cuda",
    lambda gpu: gpu if gpu and gpu.has_kernels else None,
    _offer,
    insists=lambda request: request.wants_integers,
)
