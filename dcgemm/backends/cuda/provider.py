"""Chooses among the back ends for an NVIDIA GPU."""

from typing import Any

import numpy as np

from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.hemv import CudaHemv
from dcgemm.backends.cuda.model import arithmetic_type
from dcgemm.backends.cuda.reducer import CudaReducer
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.cuda.series import CudaSeriesBackend
from dcgemm.backends.protocol import Backend
from dcgemm.backends.provider import Accuracy, Provider, Request
from dcgemm.core.samples import holds_integers

_FP16_TERM = 2**-10  # the relative error of a·b, when both are rounded to 11 bits


def _offer(request: Request, gpu: Gpu) -> Backend[Any, Any]:
    if request.expansions:
        return CudaSeriesBackend(request.expansions, request.dtype, host_target(), gpu)
    if triangle := request.triangle:
        return CudaHemv(request.dtype, gpu, Route.CUBLAS, triangle.side, triangle.lower, triangle.conjugate)
    dtype = arithmetic_type(request.dtype, request.depth, any(map(holds_integers, request.given)))
    kind = CudaReducer if request.reduction else CudaBackend
    return kind.for_shape(dtype, gpu, request.shape, request.depth, request.fast, request.method)


def _accuracy(request: Request) -> Accuracy:
    """Bound a GPU's errors. Only complex64 has an fp16 route, and cuBLAS may add all of K in one chain."""
    return Accuracy(_FP16_TERM * (request.fast and request.dtype == np.complex64), one_chain=True)


def _can_run(found: Gpu, planned: Gpu) -> bool:
    return found.has_kernels >= planned.has_kernels


CUDA = Provider("cuda", "cuda", lambda gpu: gpu, _offer, _accuracy, _can_run)
