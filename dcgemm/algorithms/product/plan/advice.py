"""The changes to a product's budget and operands whose gain the planner estimates for the live page."""

import math
from collections.abc import Iterator
from dataclasses import replace

from dcgemm.algorithms.product.problem import Problem
from dcgemm.core.layout import Layout
from dcgemm.core.resources import Resources
from dcgemm.io.zarr.source import PLAIN_BYTE_SECONDS

_SIDE = 1024  # of chunks that suit nearly any product


def alternatives(problem: Problem, resources: Resources) -> Iterator[tuple[str, Problem, Resources]]:
    """Yield each change in words, with the problem and the resources that it would give."""
    memory = 2 ** math.ceil(math.log2(max(4 * resources.memory, 1 << 26)))
    size = f"{memory >> 30}GiB" if memory >= 1 << 30 else f"{memory >> 20}MiB"
    yield f"memory={size}", problem, replace(resources, memory=memory)
    for words, change in (f"operands in chunks of {_SIDE} × {_SIDE}", _squared), ("no codec", _plain):
        a, b = (x if x.exact else change(x) for x in (problem.a, problem.b))
        if (a, b) != (problem.a, problem.b):
            yield words, replace(problem, a=a, b=b), resources


def _squared(layout: Layout) -> Layout:
    if min(layout.shape[-2:]) < _SIDE:
        return layout
    unit = (*[1] * (len(layout.shape) - 2), _SIDE, _SIDE)
    return replace(layout, unit=unit, scratch=layout.scratch * _SIDE**2 // math.prod(layout.unit))


def _plain(layout: Layout) -> Layout:
    return replace(layout, byte_seconds=min(layout.byte_seconds, PLAIN_BYTE_SECONDS))
