"""Looks into the graph of a Dask array that only slices and transposes. What it does not know is opaque."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from dcgemm.core.region import whole
from dcgemm.io.lazy import xarray_internals
from dcgemm.io.lazy.selection import OpaqueError, Selection

Chunks = list[tuple[int, ...]]


def selection_of(array: Any) -> Selection:
    found, _ = _traced(array.dask.layers, array.name)
    if found.shape != array.shape:
        raise OpaqueError
    return found


def _traced(layers: Mapping[str, Any], name: str) -> tuple[Selection, Chunks]:
    from dask.array import chunk, core

    layer: Any = layers.get(name)
    task: Any = getattr(layer, "task", None)
    inputs: Any = getattr(layer, "indices", ())
    function = getattr(task, "func", None)
    if function in (core.getter, core.getter_nofancy, core.getter_inline, chunk.getitem) and len(inputs) == 2:
        (base, _), (slices, _) = inputs
        if type(found := layer.io_deps.get(slices)).__name__ != "ArraySliceDep":
            raise OpaqueError
        if (key := getattr(base, "key", "")) in layers and type(base).__name__ == "TaskRef":
            base = layers[key][key]
        return xarray_internals.unwrapped(base), list(found.chunks)
    if function is np.transpose and len(inputs) == 1:
        (inner, chunks), [(_, order)] = _traced(layers, inputs[0][0]), inputs
        axes = tuple(map(order.index, layer.output_indices))
        if axes != tuple(task.kwargs.get("axes", ())):
            raise OpaqueError
        return inner.then(whole(inner.shape), axes), [chunks[axis] for axis in axes]
    if (
        layer is None
        or task
        or not all(getattr(x, "func", None) is chunk.getitem or _is_alias(x) for x in layer.values())
    ):
        raise OpaqueError
    return _sliced(layers, layer)


def _is_alias(task: Any) -> bool:
    return type(task).__name__ == "Alias"


def _sliced(layers: Mapping[str, Any], layer: Mapping[Any, Any]) -> tuple[Selection, Chunks]:
    """Put together the slice of which each task takes its share from one block."""
    taken = {key[1:]: _share(task, len(key) - 1) for key, task in layer.items()}
    if len(parents := {source[0] for source, _ in taken.values()}) != 1:
        raise OpaqueError
    inner, chunks = _traced(layers, parents.pop())
    starts = [[0, *itertools.accumulate(lengths)] for lengths in chunks]
    axes, spans = None, list[dict[int, range]]({} for _ in chunks)  # of each axis, by the new block's number
    for block, ((_, *source), items) in taken.items():
        own, old = list[int | None](), iter(range(len(chunks)))
        for item in items:
            if item is None:
                own.append(None)
                continue
            if (axis := next(old, None)) is None or not isinstance(item, slice | numbers.Integral):
                raise OpaqueError
            found = range(*starts[axis][source[axis] : source[axis] + 2])[item]
            span, number = (
                (found, block[len(own)]) if isinstance(found, range) else (range(found, found + 1), 0)
            )
            own += [axis] * isinstance(found, range)
            if spans[axis].setdefault(number, span) != span:
                raise OpaqueError
        if (axes := axes or own) != own or next(old, None) is not None:
            raise OpaqueError
    parts = [[span for _, span in sorted(along.items())] for along in spans]
    if math.prod(map(len, parts)) != len(taken):
        raise OpaqueError
    new_chunks = [(1,) if axis is None else tuple(map(len, parts[axis])) for axis in axes or ()]
    return inner.then([*map(_joined, parts)], tuple(axes or ())), new_chunks


def _share(task: Any, ndim: int) -> tuple[Any, Any]:
    """Give the key of the block that a task reads, and its index."""
    key, index = (
        (task.target, (slice(None),) * ndim)
        if _is_alias(task)
        else (getattr(task.args[0], "key", None), task.args[1])
    )
    if not isinstance(key, tuple) or not isinstance(index, tuple):
        raise OpaqueError
    return key, index


def _joined(spans: list[range]) -> range:
    """Recognise ranges that together are one."""
    ends = [index for span in spans for index in span[:2]]
    if not ends or not (step := ends[1] - ends[0] if len(ends) > 1 else 1):
        raise OpaqueError
    joined, at = range(ends[0], ends[0] + step * sum(map(len, spans)), step), 0
    for span in spans:
        if joined[at : (at := at + len(span))] != span:
            raise OpaqueError
    return joined
