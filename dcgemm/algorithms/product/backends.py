"""Chooses the back end for a product, and the workers that can run it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dcgemm.algorithms.product.statement import Product
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused import FusedBackend
from dcgemm.backends.cpu.tile import standard_tile
from dcgemm.backends.cuda.backend import CudaBackend
from dcgemm.backends.cuda.model import arithmetic_type
from dcgemm.backends.cuda.reducer import CudaReducer
from dcgemm.backends.cuda.series import CudaSeriesBackend
from dcgemm.backends.protocol import Backend
from dcgemm.backends.series.backend import SeriesBackend
from dcgemm.core.options import Options
from dcgemm.core.resources import Resources
from dcgemm.core.samples import holds_integers
from dcgemm.errors import InputValueError
from dcgemm.runtime.dask.survey import WorkerInfo, gpu_resources_of, resources_of


def on_cores(
    product: Product, offers: Sequence[WorkerInfo], options: Options
) -> tuple[Backend[Any, Any], Resources]:
    # Any worker can run the narrowest one's kernel, and all then give the same bits.
    target, resources = min(offer.target for offer in offers), resources_of(offers, options.memory)
    if product.expansions:
        return SeriesBackend(product.expansions, product.dtype, target), resources
    (*batch, m, n), dtype, depth = product.shape, product.dtype, product.depth
    backend = CpuBackend.for_shape(dtype, target, math.prod(batch), m, n, depth, method=options.method)
    if product.reduction and product.reduction.with_a and m > n:
        # With rows in the lanes, the product lies in memory as the pad of A does.
        tile = replace(standard_tile(target, dtype, backend.method), transposed=True)
        backend = replace(backend, tile=tile)

    given = [factor.for_pads[0] for factor in product.factors]
    narrow = any(x.dtype.names or holds_integers(x.dtype) for x in given)
    # Samples that a view has widened, to weigh them, come in chunks too large to pack for both sides.
    widened = product.uplo and any(0 < x.layout.stored_ratio < 1 for x in given)
    late = given and (narrow or widened or product.reduction)
    return FusedBackend.like(backend, [x.dtype for x in given], depth) if late else backend, resources


def on_gpus(
    product: Product, offers: Sequence[WorkerInfo], options: Options
) -> tuple[Backend[Any, Any], Resources]:
    """Workers that have none stay idle."""
    kinds = [offer.gpu.kind for offer in offers if offer.gpu]
    if not kinds:
        where = "this process" if offers[0].local else f"worker {offers[0].address}"
        raise InputValueError(
            f'device="cuda", but no worker has a usable GPU. In {where}, {offers[0].no_gpu}'
        )
    resources = gpu_resources_of(
        [offer for offer in offers if offer.gpu], options.memory, options.device_memory
    )
    if product.expansions:
        return CudaSeriesBackend(product.expansions, product.dtype, offers[0].target, min(kinds)), resources
    integers = any(holds_integers(x.for_pads[0].dtype) for x in product.factors)
    dtype, fast = arithmetic_type(product.dtype, product.depth, integers), options.precision == "fast"
    kind = CudaReducer if product.reduction else CudaBackend
    backend = kind.for_shape(dtype, min(kinds), product.shape, product.depth, fast, options.method)
    return backend, resources
