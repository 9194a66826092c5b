"""Turns whatever the caller passed into a source."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np

from dcgemm.api.arguments.dtypes import require_numbers, require_signed
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.core.units import masked_error, units_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.absent import Constant
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.csr import is_sparse
from dcgemm.io.formats.hdf5 import open_dataset
from dcgemm.io.formats.sliceable import SliceableSource
from dcgemm.io.labels import AxisLabel, labels_from, labels_of
from dcgemm.io.lazy import dask_internals, xarray_internals
from dcgemm.io.lazy.in_place import open_in_place
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.opening import of_zarr, open_path
from dcgemm.io.operand import Operand
from dcgemm.io.storage.location import Location, local_path
from dcgemm.io.views.elementwise import as_numbers
from dcgemm.io.views.samples import Records
from dcgemm.io.zarr.opening import ZarrArray, ZarrGroup, is_unfinished, open_zarr
from dcgemm.runtime.dask.internals import block_type, wrapped_objects

_LAZY_CHUNK = 16 << 20
_FIELDS = ("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"), ("i", "q")


@dataclass(frozen=True)
class Opener:
    """Opens the arrays behind one operand of a call."""

    name: str
    options: Options
    out: Location | None = None
    lazy: dict[str, DaskSource] = field(default_factory=dict)  # a job's, so that each is computed once
    coordinates: bool = False  # whether a Zarr array brings those that lie beside it

    def __call__(self, given: Any, role: str = "") -> Operand:
        """`role` names an array that is not the operand's own."""
        return _of_any_type(replace(self, name=f"{self.name}'s {role}") if role else self, given)


class Recipe(ABC):
    """An operand that each call opens for itself, with its own options."""

    @abstractmethod
    def _opened(self, opener: Opener) -> Operand: ...


@dataclass(frozen=True)
class WithCoordinates(Recipe):
    """An operand with the coordinates in its Zarr group. `gemm` omits them, as its stored records do."""

    given: Any

    def _opened(self, opener: Opener) -> Operand:
        return replace(opener, coordinates=True)(self.given)


def with_numbers(operand: Operand) -> Operand:
    dtype = operand.stored.dtype
    if dtype.names and len(dtype.names) == 2:
        return as_records(operand, None)
    require_numbers(operand.name, dtype)
    return operand


def as_records(operand: Operand, fields: tuple[str, str] | None) -> Operand:
    """`fields` are the real one and the imaginary one, if their names do not say so."""
    dtype = operand.stored.dtype
    names = dtype.names or ()
    if len(names) != 2 or (fields and set(fields) != set(names)):
        wanted = f"the fields {fields}" if fields else "two fields"
        raise InputTypeError(f"{operand.name} holds {dtype}, not records with {wanted}")
    known = (pair for pair in (names, names[::-1]) if tuple(map(str.lower, pair)) in _FIELDS)
    if not (chosen := fields or next(known, None)):
        raise InputTypeError(
            f"{operand.name} has the fields {names}, and their names do not say which is the real part. "
            f'Pass dcgemm.samples({operand.name}, "record", fields=(real, imaginary))'
        )
    for name in names:
        require_signed(f"{operand.name}[{name!r}]", dtype[name])
    return operand.through(as_numbers(Records(operand.stored, *chosen)), f".record({','.join(chosen)})")


def _of_any_type(opener: Opener, given: Any) -> Operand:
    if isinstance(given, Operand):
        return given
    if isinstance(given, Recipe):
        return given._opened(opener)
    if isinstance(given, Result):
        return _of_result(opener, given)
    if _is_instance(given, "xarray", "DataArray"):
        return _of_xarray(opener, given)
    is_lazy = _is_instance(given, "dask.array", "Array")
    if issubclass(block_type(given) if is_lazy else type(given), np.ma.MaskedArray):
        raise masked_error(opener.name)
    if is_lazy:
        return _of_dask(opener, given)
    name, options = opener.name, opener.options
    try:
        return _open(opener, given)
    except InputTypeError:
        if is_sparse(name, given, options):
            raise InputTypeError(f"{name} is sparse. Only transpose takes that, and gemm as a or b") from None
        raise


def _of_dask(opener: Opener, array: Any) -> Operand:
    name = opener.name
    require_numbers(name, array.dtype[0] if array.dtype.names else array.dtype)
    if found := open_in_place(name, array, dask_internals.selection_of, opener.options):
        return found
    if array.name not in opener.lazy:
        opener.lazy[array.name] = DaskSource.of(
            name, array, wrapped_objects(array), opener.out, opener.options
        )
    return Operand.of(name, opener.lazy[array.name])


def _of_result(opener: Opener, result: Result) -> Operand:
    opener = replace(opener, coordinates=False)  # it has its own
    x = Operand.of(opener.name, result._planned) if result._planned else opener(result.array)
    if not result._dims:
        return x
    labels = labels_from(result._dims, result._coordinates)
    if isinstance(result.array, np.ndarray):  # the next result is to get default names of its own
        labels = tuple(AxisLabel() if label.is_default else label for label in labels)
    return replace(x, stored_labels=labels, units=x.units or result._units)


def _of_xarray(opener: Opener, array: Any) -> Operand:
    if is_unfinished(array.attrs):
        raise InputValueError(f"{opener.name} was read from an output that was never finished")
    if not xarray_internals.is_on_disk(array):
        x = opener(array.data)
    elif found := open_in_place(opener.name, array, xarray_internals.selection_of, opener.options):
        x = found
    else:
        most = min(_LAZY_CHUNK, (opener.options.memory or sys.maxsize) // 32)
        with dask.config.set({"array.chunk-size": most}):
            x = opener(array.chunk("auto").data)
    return replace(x, stored_labels=labels_of(array), attrs=array.attrs).decoded()


def _open(opener: Opener, given: Any) -> Operand:
    name, options, out = opener.name, opener.options, opener.out if opener.name == "c" else None
    if isinstance(given, str | os.PathLike):
        return open_path(name, os.fspath(given), options, out, opener.coordinates)
    if isinstance(given, ZarrArray):
        return of_zarr(open_zarr(name, given, options, out), opener.coordinates).decoded()
    if _is_instance(given, "h5py", "Dataset"):
        return open_dataset(name, given, options).decoded()
    if isinstance(given, np.ndarray | np.generic | list | tuple | int | float | complex):
        try:
            values = given if isinstance(given, np.memmap) else np.asarray(given)
        except ValueError as error:
            raise InputValueError(f"{name} is not a rectangular array: {error}") from None
        file = getattr(given, "filename", None)
        # Any worker can make a constant for itself.
        is_constant = values.size > 1 and not any(values.strides) and values.dtype == bool
        source = Constant(values.flat[0], values.shape) if is_constant else ArraySource(values)
        operand = Operand.of(name, source, file and local_path(os.fspath(file)))
        return replace(operand, units=units_of(name, given))
    kind = f"{name} is a {type(given).__module__}.{type(given).__name__}"
    if isinstance(given, ZarrGroup | Mapping):
        raise InputTypeError(f"{kind}. Name one of its arrays")
    if not all(hasattr(given, x) for x in ("shape", "dtype", "__getitem__")) or is_sparse(
        name, given, options
    ):
        raise InputTypeError(f"{kind}. Pass a path, or a Zarr, NumPy, Dask, xarray or h5py array")
    if any(hasattr(given, x) for x in ("index", "dims", "dimensions")):
        raise InputTypeError(
            f"{kind}, whose labels would be lost. Pass it as an xarray.DataArray, or pass its path"
        )
    attrs = dict(attrs) if isinstance(attrs := getattr(given, "attrs", None), Mapping) else {}
    return replace(Operand.of(name, SliceableSource.of(name, given)), attrs=attrs).decoded()


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if the caller has not, this is not one of its objects."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
