"""The GPU under test. Whatever asks for it is skipped, with the reason, where there is none."""

import functools

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.gpu import NoGpuError, find_gpu
from dcgemm.backends.cuda.model import CudaModel


@functools.cache
def _found():
    try:
        return find_gpu().kind
    except NoGpuError as error:
        return error


def has_gpu():
    return not isinstance(_found(), NoGpuError)


def gpu(with_kernels=False):
    if not has_gpu():
        pytest.skip(f"needs a GPU: {_found()}")
    if with_kernels and not _found().has_kernels:
        pytest.skip(f"needs a Hopper GPU, not {_found().name}")
    return _found()


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    """Makes "cuda" the default device of every product, in a module that imports it."""
    gpu()
    for name in ("gemm", "herk", "hemm", "symm", "quadform", "operator"):
        monkeypatch.setattr(dcgemm, name, functools.partial(getattr(dcgemm, name), device="cuda"))


class EagerModel(CudaModel):
    def suits_tensor_cores(self, shape, depth):
        return self.route.on_tensor_cores


class EagerBackend(CudaBackend):
    """Takes the tensor cores even for blocks that are too small to gain by it."""

    @property
    def model(self):
        return EagerModel.of(self.dtype, self.gpu, self.route)


def cuda(dtype, route, eager=False):
    return (EagerBackend if eager else CudaBackend)(np.dtype(dtype), gpu(route.on_tensor_cores), route)
