"""Takes the numbers of an array in memory, without losing a mask or a unit that goes with them."""

from typing import Any

from dcgemm.errors import InputValueError

_METRES = {"", "m", "meter", "meters", "metre", "metres"}
_WAVELENGTHS = {"1", "lambda", "wavelength", "wavelengths"}


def in_one_unit(positions: Any, wavelength: Any) -> tuple[Any, Any]:
    """Convert positions to the unit of the wavelength. A number with no unit may go with metres."""
    ours, theirs = (getattr(x, "unit", None) or getattr(x, "units", "") for x in (positions, wavelength))
    units = {str(ours), str(theirs)}
    if len(units) == 1 or units <= _METRES | _WAVELENGTHS:
        return positions, wavelength
    try:
        return positions.to(wavelength.unit if hasattr(wavelength, "unit") else wavelength.units), wavelength
    except (AttributeError, TypeError, ValueError):
        raise InputValueError(
            f"positions have the unit {str(ours)!r}, and wavelength has {str(theirs)!r}. "
            "Give both in one unit of length"
        ) from None
