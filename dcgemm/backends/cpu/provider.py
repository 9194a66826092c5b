"""Chooses among the floating-point back ends for the processor."""

import math
from dataclasses import replace
from typing import Any

from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused import FusedBackend
from dcgemm.backends.cpu.hemv import CpuHemv
from dcgemm.backends.cpu.target import Target, host_target
from dcgemm.backends.cpu.thin import CpuThin
from dcgemm.backends.cpu.tile import standard_tile
from dcgemm.backends.protocol import Backend
from dcgemm.backends.provider import Provider, Request
from dcgemm.core.samples import holds_integers


def _offer(request: Request, target: Target) -> Backend[Any, Any] | None:
    if request.expansions:
        return None
    (*batch, m, n), dtype, reduction = request.shape, request.dtype, request.reduction
    backend = CpuBackend.for_shape(dtype, target, math.prod(batch), m, n, request.depth, request.method)
    if triangle := request.triangle:
        return CpuHemv(dtype, backend.model, triangle.side, triangle.lower, triangle.conjugate)
    if reduction and reduction.with_a and m > n:
        # With rows in the lanes, the product lies in memory as the pad of A does.
        backend = replace(
            backend, tile=replace(standard_tile(target, dtype, backend.method), transposed=True)
        )
    narrow = any(kind.names or holds_integers(kind) for kind in request.given)
    if request.given and (narrow or request.bulky or reduction):
        return FusedBackend.like(backend, request.given, request.depth)
    return backend


def _offer_thin(request: Request, target: Target) -> Backend[Any, Any] | None:
    large = request.streamed
    if (
        not large
        or not request.is_plain
        or request.method == "3m"
        or request.given[large.side] != request.dtype
    ):
        return None
    count = request.shape[-1 - large.side]
    return CpuThin.for_vectors(request.dtype, target, large.side, count, large.conjugate)


CPU = Provider("cpu", "cpu", lambda _: host_target(), _offer)
CPU_THIN = Provider("cpu thin", "cpu", lambda _: host_target(), _offer_thin)
