"""Looks through the private classes in which xarray wraps a stored array. What it does not know is opaque."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.io.lazy.selection import OpaqueError, Selection, as_range

_TRANSPARENT = "ImplicitToExplicitIndexingAdapter MemoryCachedArray CopyOnWriteArray NativeEndiannessArray"


def is_on_disk(array: Any) -> bool:
    """Say whether touching the data of a DataArray would load all of it."""
    return not array.chunks and not array.variable._in_memory


def selection_of(array: Any) -> Selection:
    """Look into a DataArray that is on disk."""
    return unwrapped(array.variable._data)


def unwrapped(wrapper: Any) -> Selection:
    if not type(wrapper).__module__.startswith("xarray"):
        return Selection.of(wrapper)
    if (kind := type(wrapper).__name__) == "ZarrArrayWrapper":
        return Selection.of(wrapper.get_array())
    if hasattr(wrapper, "datastore"):
        return Selection.of(wrapper)
    if not hasattr(wrapper, "array"):
        raise OpaqueError
    inner = unwrapped(wrapper.array)
    if kind in _TRANSPARENT.split():
        return inner
    if kind == "LazilyIndexedArray":
        return _indexed(inner, wrapper.key.tuple)
    if kind == "LazilyVectorizedIndexedArray":
        return _vectorised(inner, wrapper.key.tuple)
    if kind == "BooleanTypeArray":
        return replace(inner, functions=(*inner.functions, (np.asarray, "bool", np.dtype(bool))))
    if kind == "_ElementwiseFunctionArray" and isinstance(function := wrapper.func, functools.partial):
        if not getattr(function.func, "__module__", "").startswith(("xarray.", "numpy")) or function.args:
            raise OpaqueError
        keywords = {
            key: sorted(x, key=repr) if isinstance(x, set) else x for key, x in function.keywords.items()
        }
        text = f"{function.func.__name__} {keywords} {wrapper.dtype}"
        return replace(inner, functions=(*inner.functions, (function, text, np.dtype(wrapper.dtype))))
    raise OpaqueError


def netcdf_variable(wrapper: Any) -> tuple[str, str, Any]:
    """Give the file of a back end's array, its path in there, and an object that reads it by slicing."""
    from xarray.core import indexing

    store = getattr(wrapper, "datastore", None)
    if not isinstance(file := getattr(store, "_filename", None), str) or not hasattr(
        wrapper, "variable_name"
    ):
        raise OpaqueError
    path = f"{getattr(store, '_group', None) or ''}/{wrapper.variable_name}"
    return file, path, indexing.ImplicitToExplicitIndexingAdapter(wrapper, indexing.BasicIndexer)


def _indexed(inner: Selection, key: tuple[Any, ...]) -> Selection:
    picked = [
        range(length)[item] if isinstance(item, slice) else as_range(np.atleast_1d(item) % length)
        for item, length in zip(key, inner.shape, strict=True)
    ]
    return inner.then(
        picked, tuple(axis for axis, item in enumerate(key) if isinstance(item, slice) or np.ndim(item))
    )


def _vectorised(inner: Selection, key: tuple[Any, ...]) -> Selection:
    """Recognise a transposition, for which each axis has an array of indices that varies along one axis."""
    if not all(isinstance(item, np.ndarray) and item.size for item in key):
        raise OpaqueError
    shape = np.broadcast_shapes(*(item.shape for item in key))
    picked, axes = [], list[int | None]([None] * len(shape))
    for axis, (item, length) in enumerate(zip(key, inner.shape, strict=True)):
        for at in range(item.ndim):
            if ((first := item.take([0], at)) == item).all():
                item = first
        varying = [at for at, n in enumerate(item.shape) if n > 1]
        if len(varying) > 1 or any(axes[at] is not None for at in varying):
            raise OpaqueError
        picked.append(as_range(item.ravel() % length))
        for at in varying:
            axes[at] = axis
    if (found := inner.then(picked, tuple(axes))).shape != shape:
        raise OpaqueError
    return found
