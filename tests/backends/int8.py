"""The back ends on integer units, for the tests."""

from dataclasses import dataclass

import numpy as np

from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused import FusedBackend
from dcgemm.backends.cpu.int8.exact import ExactBackend
from dcgemm.backends.cpu.int8.residues import ResidueBackend
from dcgemm.backends.cpu.int8.units import host_unit
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.cuda.int8.exact import CudaExact
from dcgemm.backends.cuda.int8.residues import CudaResidues
from dcgemm.backends.cuda.routes import Route
from dcgemm.core.samples import pair_type, parts_of
from tests.gpus import cuda, gpu

INT8 = np.dtype(np.int8)


def _floating(dtype):
    return CpuBackend.for_shape(np.dtype(dtype), host_target(), 1, 1, 1, 1)


def exact(dtype, unit=None):
    held = pair_type(INT8) if np.dtype(dtype).kind == "c" else INT8
    return ExactBackend(_floating(dtype), (held, held), np.dtype(dtype), unit or host_unit())


def residues(dtype, unit=None, guarded=True):
    fallback = FusedBackend.like(_floating(dtype), [np.dtype(dtype)] * 2, depth=1)
    return ResidueBackend(fallback, unit or host_unit(), 256, guarded)


def cuda_exact(dtype):
    return CudaExact(np.dtype(dtype), gpu(with_kernels=True))


def cuda_residues(dtype, guarded=True):
    gpu(with_kernels=True)
    return CudaResidues(cuda(dtype, Route.CUBLAS), 256, guarded)


@dataclass(frozen=True)
class OfSamples:
    """Gives an exact back end the whole numbers of its pieces as int8, in the same order in memory."""

    backend: object

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "backend"), name)

    def pack(self, side, shape, pieces, *others):
        return self.backend.pack(side, shape, self._narrowed(pieces), *others)

    def pack_both(self, shape, pieces, *others):
        return self.backend.pack_both(shape, self._narrowed(pieces), *others)

    def _narrowed(self, pieces):
        for region, values in pieces:
            if self.dtype.kind != "c":
                yield region, values.astype(INT8)
                continue
            samples = np.empty_like(values, pair_type(INT8))
            parts_of(samples)[..., 0], parts_of(samples)[..., 1] = values.real, values.imag
            yield region, samples
