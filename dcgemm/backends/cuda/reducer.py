"""The back end of a reduced product on a GPU. Only the reduced sums leave the device."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cuda.backend import CudaBackend, DeviceBlock, DeviceSum
from dcgemm.backends.cuda.kernels import compiler, elements
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.model import CudaModel
from dcgemm.backends.cuda.streams import borrowed_stream
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate, Array, DType
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Shape, index

_WARP = 32


class _ReducingModel(CudaModel):
    def working_bytes(self, shape: Shape, depth: int) -> int:
        return super().working_bytes(shape, depth) + self.sum_bytes(shape)


@dataclass(frozen=True)
class CudaReducer(CudaBackend):
    @functools.cached_property
    def model(self) -> CudaModel:
        return _ReducingModel.of(self.dtype, self.gpu, self.route)

    def reduce(
        self,
        a: DeviceBlock,
        b: DeviceBlock,
        total: DeviceSum | None,
        mate: DeviceBlock | None,
        reduction: Reduction,
        first_column: int,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
    ) -> Array:
        rows, columns = a.values.shape[-2], b.values.shape[-2]
        product = self.multiply(a, b, total, allocate, cancellation, counts).data[..., :rows, :columns]
        mates = cupy.broadcast_to(mate.values, product.shape) if mate else product
        [groups] = reduction.groups((range(first_column, first_column + columns),))
        result = np.empty((*product.shape[:-1], len(groups)), reduction.sum_type(self.dtype))
        sums: DeviceArray = allocate(result.shape, result.dtype)
        kernel, longest = _kernel(self.dtype, sums.dtype), min(reduction.length, columns, _WARP)
        lanes = 1 << (longest.bit_length() - 1)
        sizes = rows, columns, len(groups), reduction.length, first_column % reduction.length, lanes
        with borrowed_stream() as copier, copier.stream:
            for stack in stacks(product.shape[:-2]):
                target = sums[stack]
                arrays = _stack_struct(product[stack]), _stack_struct(mates[stack]), target.data.ptr
                between = target.strides[0] // target.itemsize
                elements.launch(kernel, target.size * lanes, *arrays, between, *sizes)
            for region, values in copier.download(sums):
                result[index(region)] = values
        return result


def constants(dtype: DType, sum_type: DType) -> dict[str, int | str]:
    return {"SUM_PARTS": compiler.number(sum_type)["PARTS"], **compiler.number(dtype)}


@functools.cache
def _kernel(dtype: DType, sum_type: DType) -> Any:
    return compiler.load("reduce.cu", **constants(dtype, sum_type)).get_function("reduce")


def _stack_struct(stack: DeviceArray) -> Array:
    return elements.struct(stack.data.ptr, *elements.steps(stack))
