"""Complex operands from the forms in which instruments store them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from dcgemm.api.arguments.dtypes import require_signed
from dcgemm.api.arguments.operands import Opener, as_records
from dcgemm.api.arguments.product import check_choice
from dcgemm.api.types import OperandLike
from dcgemm.api.views.steps import beside, joined, refuse_misaligned, text
from dcgemm.api.views.view import View, anchored, view_of
from dcgemm.core.samples import nibble_type
from dcgemm.core.units import product_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.operand import Operand
from dcgemm.io.views.decoded import Decoded
from dcgemm.io.views.elementwise import as_numbers
from dcgemm.io.views.samples import Nibbles, Pairs, Parts
from dcgemm.io.views.slicing import Sliced, Squeezed

_FORMATS = {
    "pairs": "a last axis of re, im",
    "ci4": "4 + 4 bits in a byte",
    "record": "two fields",
    "parts": "two arrays",
}


def samples(
    x: "OperandLike | tuple[OperandLike, OperandLike]",
    format: Literal["pairs", "ci4", "record", "parts"],
    *,
    order: Literal["ri", "ir"] | None = None,
    offset: Literal[0, 8] | None = None,
    fields: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Make a lazy complex view of samples as an instrument stored them. They are never expanded on disk.

        view = real + i·imaginary

    Parameters
    ----------
    x
        The stored samples. For "parts" it is (real, imaginary), two operands of one shape.
    format
        "pairs" is a last axis of (re, im), as signed integers or floats. "ci4" is 4 + 4 bits in a byte.
        "record" is two fields, and "parts" is two arrays.
    order
        For "ci4": "ri" if the high bits are the real part, which is the default, or else "ir".
    offset
        For "ci4": 0 for two's complement, which is the default, or 8 if that is the code of zero.
    fields
        For "record": the names of the real and the imaginary field, if they do not speak for themselves.
    storage_options
        The options of fsspec for a URL.

    Returns
    -------
    View
        The complex operand.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> np.asarray(dcgemm.samples(np.array([[1, 2], [3, -4]], "int8"), "pairs"))
    array([1.+2.j, 3.-4.j], dtype=complex64)
    """
    form = check_choice("format", format, _FORMATS)
    for name, value, owner in (
        ("order", order, "ci4"),
        ("offset", offset, "ci4"),
        ("fields", fields, "record"),
    ):
        if value is not None and form != owner:
            raise InputValueError(f"{name} concerns the format {owner!r}, not {form!r}")
    x = [*map(anchored, x)] if form == "parts" and isinstance(x, tuple | list) else anchored(x)
    make = {
        "pairs": partial(_pairs, x),
        "ci4": partial(_ci4, x, "ri" if order is None else order, 0 if offset is None else offset),
        "record": partial(_record, x, fields),
        "parts": partial(_parts, x),
    }
    return view_of(make[form], storage_options)


def _pairs(given: Any, opener: Opener) -> Operand:
    x = opener(given)
    source, last = x.stored, len(x.shape) - 1
    if x.shape[-1:] != (2,):
        raise InputValueError(
            f'{x.name} has shape {x.shape}, but "pairs" needs a last axis of 2, for (re, im)'
        )
    require_signed(x.name, source.dtype)
    if source.layout.exact or source.layout.unit[-1] > 1:
        return x.through(as_numbers(Pairs(source)), ".pairs()", x.labels[:-1])
    real, imaginary = (Squeezed(Sliced(source, last, range(at, at + 1)), last) for at in (0, 1))
    return x.through(as_numbers(Parts(real, imaginary)), ".pairs()", x.labels[:-1])


def _ci4(given: Any, order: str, offset: int, opener: Opener) -> Operand:
    order = check_choice("order", order, {"ri": "the high bits are the real part", "ir": "the imaginary"})
    if isinstance(offset, bool) or offset not in (0, 8):
        raise InputValueError(f"offset={offset!r}: expected 0 (two's complement) or 8 (the code of zero)")
    x = opener(given)
    if isinstance(x.stored, Decoded):
        raise InputTypeError(
            f'{x.name} has a _FillValue, missing_value, scale_factor or add_offset, which "ci4" cannot '
            "apply to half a byte. Remove the attribute, and flag the samples that it marks"
        )
    if x.stored.dtype.kind not in "iu" or x.stored.dtype.itemsize != 1:
        raise InputTypeError(f'{x.name} holds {x.stored.dtype}, but "ci4" needs uint8 or int8')
    nibbles = Nibbles(x.stored, nibble_type(order, int(offset)))
    return x.through(as_numbers(nibbles), f".ci4({order},{int(offset)})")


def _record(given: Any, fields: Sequence[str] | None, opener: Opener) -> Operand:
    if fields is None:
        return as_records(opener(given), None)
    if not isinstance(fields, tuple | list) or len(fields) != 2:
        raise InputValueError(f"fields={fields!r}: expected the names of the real and the imaginary field")
    return as_records(opener(given), (fields[0], fields[1]))


def _parts(given: Any, opener: Opener) -> Operand:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputTypeError('"parts" needs two operands, as (real, imaginary)')
    real, imaginary = opener(given[0]), opener(given[1], "imaginary part")
    if real.shape != imaginary.shape:
        raise InputValueError(f"the real part has shape {real.shape}, but the imaginary {imaginary.shape}")
    for part in (real, imaginary):
        require_signed(part.name, part.stored.dtype)
    refuse_misaligned(real, imaginary)
    if real.units and imaginary.units and real.units != imaginary.units:
        units = (product_of(part.units) for part in (real, imaginary))
        raise InputValueError("the real part has the unit {!r}, but the imaginary {!r}".format(*units))
    both = Parts(real.stored, beside(real, imaginary.stored))
    return joined(real, imaginary).through(as_numbers(both), f".parts({text(imaginary)})")
