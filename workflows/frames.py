"""Tables in memory: arrays, quantities, records, and the tables of pandas, astropy and xarray."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.units import product_of, units_in, units_of

from .columns import Column, Columns, Table, expected


def table_of(given: Any, kinds: Sequence[Columns]) -> Table:
    """Raise ValueError or TypeError unless it is one of the `kinds`."""
    units = unit_of(given)
    if isinstance(given, dcgemm.View) and given.ndim < 2:
        given = np.asarray(given)
    if named := _named_columns(given, kinds):
        return _of_columns(named, units, kinds)
    rows = given if isinstance(given, dcgemm.View) else np.asarray(given)
    if rows.ndim < 2:
        rows = np.reshape(rows, (-1, 1) if len(kinds[0].names) == 1 else (1, -1))
    if not np.can_cast(rows.dtype, float, "same_kind"):
        raise TypeError(f"it holds {rows.dtype}, not real numbers")
    kind = next((kind for kind in kinds if rows.shape[1:] == (len(kind.names),)), None)
    if not kind or not rows.shape[0]:
        shapes = {len(kind.names): f"({kind})" for kind in reversed(kinds)}
        raise ValueError(f"it has the shape {rows.shape}. Expected rows of {' or '.join(shapes.values())}")
    columns = [kind.with_unit(Column(place), units) for place in range(len(kind.names))]
    kind.refuse_other_units(columns, [str(getattr(given, "name", ""))])
    return Table(kind, rows, columns)


def unit_of(given: Any) -> str:
    return product_of(units_of("it", given) or units_in(getattr(given, "attrs", {})))


def _named_columns(given: Any, kinds: Sequence[Columns]) -> dict[str, Any] | None:
    if hasattr(given, "to_pandas") and getattr(given, "ndim", None) == 2:  # xarray's, with names on any axis
        frame = given.to_pandas()
        given = frame.T if any(kind.find(list(map(str, frame.index[:64]))) for kind in kinds) else frame
    elif hasattr(given, "to_pandas") and getattr(given, "ndim", None) == 1:
        given = given.to_pandas()
    if hasattr(given, "to_frame") and len(kinds[0].names) > 1:  # one row, whose index names the columns
        given = given.to_frame().T
    if isinstance(given, np.ndarray):
        names = given.dtype.names
    else:
        names = given if isinstance(given, Mapping) else getattr(given, "columns", None)
    if names is None or not any(isinstance(name, str) for name in names):
        return None
    if len(set(names)) < len(names):
        raise ValueError("two of its columns have one name")
    return {str(name): given[name] for name in names}


def _of_columns(named: dict[str, Any], units: str, kinds: Sequence[Columns]) -> Table:
    names = list(named)
    kind, found = next(((kind, found) for kind in kinds if (found := kind.find(names))), (None, None))
    if not kind or not found:
        raise ValueError(f"its columns {names!s:.80} are not known. {expected(kinds)}")
    columns, values = [], []
    for place, column in enumerate(found):
        own = named[names[column.place]]
        columns.append(kind.with_unit(column._replace(place=place), unit_of(own) or units))
        values.append(np.asarray(own).astype(float, casting="same_kind"))
    kind.refuse_other_units(columns, [])
    if not len(rows := np.column_stack(values)) or rows.shape[1] > len(columns):
        raise ValueError("its columns must each have one number in a row")
    return Table(kind, rows, columns)
