"""The masks and units that `numpy.asarray` would drop from an array in memory, and products of units."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.errors import InputTypeError, InputValueError

Units = tuple[str, ...]
"""The factors of a unit, each as its array spelt it. A plain number has none."""

_PLAIN = "", "1", "dimensionless"


def units_in(attributes: Mapping[str, Any]) -> Units:
    """Read the `units` attribute of the CF conventions."""
    unit = attributes.get("units")
    return (unit.strip(),) if isinstance(unit, str) and unit.strip() not in _PLAIN else ()


def units_of(name: str, given: Any) -> Units:
    """Find the unit of a quantity, or of nested lists of them, and refuse one that masks an element."""
    found = set()
    for item in _items(given):
        if isinstance(item, np.ndarray) and np.any(getattr(item, "mask", False)):
            raise masked_error(name)
        found.add(units_in({"units": str(getattr(item, "unit", None) or getattr(item, "units", ""))}))
    if len(found) > 1:
        listed = " and ".join(repr(product_of(units) or "none") for units in sorted(found))
        raise InputValueError(f"{name} mixes the units {listed}. Convert its parts to one")
    return found.pop() if found else ()


def plain(name: str, given: Any) -> Array:
    """Make an array, where there is no place for a mask or a unit."""
    if units := units_of(name, given):
        raise InputTypeError(f"{name} has the unit {units[0]!r}, which would be lost. Give plain numbers")
    return np.asarray(given)


def masked_error(name: str) -> InputTypeError:
    return InputTypeError(f"{name} is a masked array, whose mask would be ignored. Pass it filled with 0")


def product_of(units: Units) -> str:
    """Spell a product of units as UDUNITS reads it."""
    factors = Counter(unit if unit.isalpha() or len(units) == 1 else f"({unit})" for unit in units)
    return " ".join(f"{factor}^{power}" if power > 1 else factor for factor, power in factors.items())


def quotient(first: Units, second: Units) -> Units:
    return () if first == second else (*first, f"1/({product_of(second)})") if second else first


def as_attributes(units: Units) -> dict[str, Any]:
    return {"units": product_of(units)} if units else {}


def _items(given: Any) -> Iterator[Any]:
    """Yield the arrays in nested lists, without visiting each number of a long one."""
    if not isinstance(given, list | tuple):
        yield given
    elif all(issubclass(kind, int | float | complex | np.generic) for kind in set(map(type, given))):
        yield from given[:1]
    else:
        for item in given:
            yield from _items(item)
