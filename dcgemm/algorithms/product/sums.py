"""Adds and scales sums on the host."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece, strips
from dcgemm.core.region import Region, cells, index, leading, whole
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial, Sink

WIDE_STRIP_BYTES = 2 << 20
_STRIP = 1 << 14  # elements: a temporary that stays in cache


def fold_partials(
    sink: Sink,
    region: Region,
    partials: Sequence[range],
    into: Partial,
    context: IOContext,
    sum_type: DType | None = None,
) -> None:
    """Add partial sums from left to right, so the bits do not depend on how many are folded at once."""
    for unit, target in sink.filling(region, into, context):
        with np.errstate(all="ignore"):
            terms = ([(whole(target.shape), sink.read_partial(unit, k, context))] for k in partials)
            if sum_type is None or sum_type == target.dtype:
                add_up(terms, target)
            else:
                target[...] = add_up(terms, context.buffer("wide", target.shape, sum_type))


def rounded_once(
    region: Region, target: Array, sum_type: DType | None, context: IOContext
) -> Iterator[Piece]:
    """Yield arrays in which to add up a region. If they are wider than `target`, each is rounded into it."""
    if sum_type is None or sum_type == target.dtype:
        yield region, target
        return
    for strip, narrow in strips(region, target, WIDE_STRIP_BYTES // sum_type.itemsize):
        yield strip, (wide := context.buffer("wide", narrow.shape, sum_type))
        narrow[...] = wide


def add_up(terms: Iterator[Iterable[Piece]], target: Array) -> Array:
    for part, values in next(terms):
        target[index(part)] = values
    for part, values in itertools.chain.from_iterable(terms):
        window = target[index(part)]
        window += values
    return target


def scale(values: Array, factor: complex) -> Array:
    """In place. A real factor scales each part alone, since its 0j times infinity would give NaN."""
    if factor.imag:
        values *= factor
    elif factor != 1:
        part: Any
        for part in (values.real, values.imag) if np.iscomplexobj(values) else (values,):
            part *= factor.real
    return values


def add_scaled(target: Array, factor: complex, addend: Array) -> None:
    for strip in map(index, cells(whole(target.shape), leading(target.shape, _STRIP))):
        target[strip] += scale(addend[strip].astype(target.dtype), factor)
