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
from dcgemm.core.units import masked_error, units_in, units_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.csr import is_sparse
from dcgemm.io.formats.lazy import DaskSource
from dcgemm.io.labels import AxisLabel, labels_from, labels_of
from dcgemm.io.opening import ZarrArray, ZarrGroup, is_unfinished, open_path, open_zarr
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.storage.location import Location, local_path
from dcgemm.io.views.decoded import decoded
from dcgemm.io.views.elementwise import as_numbers
from dcgemm.io.views.samples import Records
from dcgemm.io.zarr.source import ZarrSource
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

    def __call__(self, given: Any, role: str = "") -> Operand:
        """`role` names an array that is not the operand's own."""
        return _of_any_type(replace(self, name=f"{self.name}'s {role}") if role else self, given)


class Recipe(ABC):
    """An operand that each call opens for itself, with its own options."""

    @abstractmethod
    def _opened(self, opener: Opener) -> Operand: ...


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
    name, options, out = opener.name, opener.options, opener.out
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
        raise masked_error(name)
    if is_lazy:
        require_numbers(name, given.dtype[0] if given.dtype.names else given.dtype)
        if given.name not in opener.lazy:
            opener.lazy[given.name] = DaskSource.of(name, given, wrapped_objects(given), out, options)
        return Operand.of(name, opener.lazy[given.name])
    try:
        source, place = _open(name, given, options, out if name == "c" else None)
    except InputTypeError:
        if is_sparse(name, given, options):
            raise InputTypeError(f"{name} is sparse. Only transpose takes that, and gemm as a or b") from None
        raise
    operand = Operand.of(name, source, place)
    if isinstance(source, ZarrSource):
        labelled = replace(operand, stored_labels=tuple(map(AxisLabel, source.dimension_names)))
        return _described(labelled, source.attributes)
    return replace(operand, units=units_of(name, given))


def _of_result(opener: Opener, result: Result) -> Operand:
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
    # Touching the data of one that is still on disk would load all of it.
    if not array.chunks and not array.variable._in_memory:
        most = min(_LAZY_CHUNK, (opener.options.memory or sys.maxsize) // 32)
        with dask.config.set({"array.chunk-size": most}):
            array = array.chunk("auto")
    return _described(replace(opener(array.data), stored_labels=labels_of(array)), array.attrs)


def _described(x: Operand, attributes: Mapping[str, Any]) -> Operand:
    """Apply what an array's attributes say of its numbers."""
    values = decoded(x.name, x.stored, attributes) or x.stored
    return replace(x, stored=values, units=x.units or units_in(attributes))


def _open(name: str, given: Any, options: Options, out: Location | None) -> tuple[Source, str | None]:
    if isinstance(given, str | os.PathLike):
        return open_path(name, os.fspath(given), options, out)
    if isinstance(given, ZarrArray):
        source = open_zarr(name, given, options, out)
        return source, source.location.place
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
