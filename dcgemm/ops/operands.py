"""Turns whatever the caller passed into a source."""

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np

from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.ops.dtypes import require_numbers
from dcgemm.ops.labels import AxisLabel, Labels, labels_of, view_labels
from dcgemm.ops.result import Result
from dcgemm.runtime.staging import Staging
from dcgemm.spec.options import Options
from dcgemm.spec.problem import Axes
from dcgemm.spec.region import Shape
from dcgemm.store.array_source import ArraySource
from dcgemm.store.csr_source import is_sparse
from dcgemm.store.location import Location, local_path
from dcgemm.store.opening import ZarrArray, ZarrGroup, is_unfinished, open_path, open_zarr
from dcgemm.store.source import AxesView, Source
from dcgemm.store.zarr_source import ZarrSource

_LAZY_CHUNK = 16 << 20


@dataclass(frozen=True)
class Input:
    """An operand as the caller gave it, and the view of it that the operation needs."""

    name: str
    stored: Source
    place: str | None  # where it is stored, if anywhere
    stored_labels: Labels
    axes: Axes
    conjugate: bool = False
    staging: Staging | None = None  # what must be done before it can be read
    view: Source | None = None  # what the operation reads, if more is done to it than `axes` say

    @property
    def source(self) -> Source:
        return self.view or AxesView(self.stored, self.axes)

    @property
    def shape(self) -> Shape:
        return self.stored.layout.shape

    @property
    def labels(self) -> Labels:
        return view_labels(self.stored_labels, self.axes)

    @property
    def places(self) -> tuple[str, ...]:
        """All that the output must keep clear of."""
        return tuple(map(str, self.staging.origins)) if self.staging else (self.place,) if self.place else ()

    def fingerprint(self) -> str | None:
        """A Dask array's graph may read anything, so nothing says whether it would give the same again."""
        return None if self.staging else self.stored.fingerprint()

    def describe(self) -> dict[str, Any]:
        return {"path": self.place, "shape": list(self.shape), "dtype": self.stored.dtype.name}


def open_input(name: str, given: Any, options: Options, out: Location | None) -> Input:
    if isinstance(given, Input):
        return given
    if isinstance(given, Result):
        given = given.array
    if _is_instance(given, "xarray", "DataArray"):
        if is_unfinished(given.attrs):
            raise InputValueError(f"{name} was read from an output that was never finished")
        # Touching the data of one that is still on disk would load all of it.
        if not given.chunks and not given.variable._in_memory:
            with dask.config.set(
                {"array.chunk-size": min(_LAZY_CHUNK, (options.memory or sys.maxsize) // 32)}
            ):
                given = given.chunk("auto")
        return replace(open_input(name, given.data, options, out), stored_labels=labels_of(given))
    if isinstance(getattr(given, "_meta", given), np.ma.MaskedArray):
        raise InputTypeError(f"{name} is a masked array, whose mask would be ignored. Pass it filled with 0")
    if _is_instance(given, "dask.array", "Array"):
        require_numbers(name, given.dtype)
        staging, unnamed = Staging.plan(name, given, out, options), (AxisLabel(),) * given.ndim
        return Input(name, staging.source, None, unnamed, tuple(range(given.ndim)), staging=staging)
    try:
        source, place = _open(name, given, options, out if name == "c" else None)
    except InputTypeError:
        if is_sparse(name, given, options):
            raise InputTypeError(f"{name} is sparse. Only transpose takes that, and gemm as a or b") from None
        raise
    require_numbers(name, source.dtype)
    ndim = len(source.layout.shape)
    names = source.dimension_names if isinstance(source, ZarrSource) else [None] * ndim
    return Input(name, source, place, tuple(map(AxisLabel, names)), tuple(range(ndim)))


def _open(name: str, given: Any, options: Options, out: Location | None) -> tuple[Source, str | None]:
    if isinstance(given, str | os.PathLike):
        return open_path(name, os.fspath(given), options, out)
    if isinstance(given, ZarrArray):
        source = open_zarr(name, given, options, out)
        return source, str(source.location)
    if isinstance(given, np.ndarray | np.generic | list | tuple | int | float | complex):
        try:
            values = given if isinstance(given, np.memmap) else np.asarray(given)
        except ValueError as error:
            raise InputValueError(f"{name} is not a rectangular array: {error}") from None
        file = getattr(given, "filename", None)
        return ArraySource(values), file and local_path(os.fspath(file))
    hint = (
        "Name one of its arrays"
        if isinstance(given, ZarrGroup)
        else "Pass a path, or a Zarr, NumPy, Dask or xarray array"
    )
    raise InputTypeError(f"{name} is a {type(given).__module__}.{type(given).__name__}. {hint}")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if the caller has not, this is not one of its objects."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
