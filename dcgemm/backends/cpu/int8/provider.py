"""Chooses among the back ends for the processor's integer units."""

import math
from typing import Any

from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused import FusedBackend
from dcgemm.backends.cpu.int8.exact import ExactBackend
from dcgemm.backends.cpu.int8.residues import ResidueBackend
from dcgemm.backends.cpu.int8.units import AMX, CELL, PLAIN, Unit, host_unit
from dcgemm.backends.cpu.target import Target, host_target
from dcgemm.backends.protocol import Backend
from dcgemm.backends.provider import Provider, Request
from dcgemm.core.arrays import DType
from dcgemm.core.region import round_up
from dcgemm.core.samples import exact_type, narrowest

_LEAST_SIDE = 256  # of M, N and K: below it residues never win, so they are not worth planning


def _offer(request: Request, hardware: tuple[Unit, Target]) -> Backend[Any, Any] | None:
    unit, target = hardware
    if not request.is_plain or not request.depth or request.method == "3m":
        return None
    if request.exact and unit != PLAIN:
        return _exact(request, unit, target)
    may_pay = unit == AMX and min(*request.shape[-2:], request.depth) >= _LEAST_SIDE
    if request.method == "residues" or (request.method == "auto" and may_pay):
        fallback = FusedBackend(
            _floating(request, request.dtype, target), (request.dtype,) * 2, request.dtype
        )
        return ResidueBackend(fallback, unit, request.depth, guarded=not request.fast)
    return None


def _exact(request: Request, unit: Unit, target: Target) -> FusedBackend:
    """Take the integer unit, unless floating point is as exact and wastes less on padding."""
    wide = exact_type(request.dtype, request.depth)
    a, b = (narrowest(kind, wide) for kind in request.given)
    floating = FusedBackend(_floating(request, wide, target), (a, b), wide)
    if not a.itemsize == b.itemsize == (2 if wide.kind == "c" else 1):
        return floating

    def seconds(backend: FusedBackend, depth: int) -> float:
        model = backend.model
        return math.prod(map(round_up, request.shape[-2:], model.tile)) * depth / model.flop_rate

    integer = ExactBackend(floating.early, (a, b), wide, unit)
    return (
        integer
        if seconds(integer, round_up(request.depth, CELL)) < seconds(floating, request.depth)
        else floating
    )


def _floating(request: Request, dtype: DType, target: Target) -> CpuBackend:
    *batch, m, n = request.shape
    return CpuBackend.for_shape(dtype, target, math.prod(batch), m, n, request.depth)


CPU_INT8 = Provider(
    "cpu int8",
    "cpu",
    lambda _: (host_unit(), host_target()),
    _offer,
    can_run=lambda found, planned: found[0] >= planned[0],
    insists=lambda request: request.wants_integers,
)
