"""3M as three real products in cuBLAS. Its own cgemm3m runs 4M on Hopper, and zgemm3m takes no batches."""

import functools
from typing import Any

from dcgemm.backends.cuda.kernels import compiler, cublas, elements
from dcgemm.backends.cuda.library import DeviceArray
from dcgemm.core.arrays import DType
from dcgemm.core.region import round_up

_ALIGNMENT = 64  # elements: cuBLAS is fastest on aligned matrices


def scratch_size(a: int, b: int, result: int) -> int:
    """Count the real numbers in the three planes of each of A, B and the result, given their sizes."""
    return sum(round_up(3 * size, _ALIGNMENT) for size in (a, b, result))


@functools.cache
def _kernels(dtype: DType, rank: int) -> dict[str, Any]:
    module = compiler.load("planes.cu", RANK=rank, **compiler.number(dtype))
    return {name: module.get_function(name) for name in ("separate", "join")}


def multiply(
    a: DeviceArray,
    b: DeviceArray,
    total: DeviceArray | None,
    result: DeviceArray,
    diagonal: int | None,
    scratch: DeviceArray,
) -> None:
    """Queue result = total + A·Bᵀ as `cublas.multiply` does, by 3M with its planes in `scratch`."""
    kernels = _kernels(result.dtype, result.ndim)

    def planes_like(values: DeviceArray) -> DeviceArray:
        nonlocal scratch
        planes, scratch = scratch[: 3 * values.size], scratch[round_up(3 * values.size, _ALIGNMENT) :]
        return planes.reshape(3, *values.shape)

    def separated(values: DeviceArray) -> DeviceArray:
        # It must not call itself: that cycle would hold the scratch until Python next collects garbage.
        dense = values.mT if (flipped := values.strides[-2] < values.strides[-1]) else values
        planes = planes_like(dense)
        elements.launch(kernels["separate"], dense.size, dense.data.ptr, elements.box(dense), planes.data.ptr)
        return planes.mT if flipped else planes

    products = planes_like(result)
    for left, right, product in zip(separated(a), separated(b), products, strict=True):
        cublas.multiply(left, right, None, product, diagonal)  # large ones are slower as one batch
    old = 0 if total is None else total.data.ptr
    elements.launch(kernels["join"], result.size, products.data.ptr, old, result.data.ptr)
