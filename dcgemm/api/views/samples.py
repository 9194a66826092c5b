"""Operands from the forms in which instruments store them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from dcgemm.api.arguments.dtypes import levels_of, require_signed, scalar
from dcgemm.api.arguments.operands import Opener, as_records
from dcgemm.api.arguments.product import check_choice
from dcgemm.api.types import OperandLike
from dcgemm.api.views.steps import beside, joined, refuse_misaligned, split, text
from dcgemm.api.views.view import View, anchored, view_of
from dcgemm.core.options import checked
from dcgemm.core.samples import nibble_type
from dcgemm.core.units import product_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.views.decoded import Decoded, shifted
from dcgemm.io.views.elementwise import as_numbers
from dcgemm.io.views.samples import Nibbles, Pairs, Parts, Unpacked
from dcgemm.io.views.slicing import Sliced, Squeezed

_FORMATS = {
    "real": "real samples",
    "pairs": "a last axis of re, im",
    "ci4": "4 + 4 bits in a byte",
    "record": "two fields",
    "parts": "two arrays",
}
_CONCERNS = {"order": ["ci4"], "fields": ["record"]} | {
    key: ["real", "pairs"] for key in ("bits", "levels", "bit_order")
}


def samples(
    x: "OperandLike | tuple[OperandLike, OperandLike]",
    format: Literal["real", "pairs", "ci4", "record", "parts"],
    *,
    order: Literal["ri", "ir"] | None = None,
    offset: float | None = None,
    bits: Literal[1, 2, 4, 8] | None = None,
    levels: Sequence[float] | None = None,
    bit_order: Literal["little", "big"] | None = None,
    fields: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Make a lazy view of samples as an instrument stored them. They are never expanded on disk.

        view = real + i·imaginary

    Parameters
    ----------
    x
        The stored samples. For "parts" it is (real, imaginary), two operands of one shape.
    format
        "real" has no imaginary part. "pairs" is a last axis of (re, im). "ci4" is 4 + 4 bits in a byte.
        "record" is two fields, and "parts" is two arrays.
    order
        For "ci4": "ri" if the high bits are the real part, which is the default, or else "ir".
    offset
        The code of zero, such as 128 or 127.5, which unsigned samples need. For "ci4" it is 8, or by default
        0 for two's complement.
    bits
        For "real" and "pairs" in bytes: the bits of a code. The last axis grows by the codes in a byte, and
        for "pairs" each two that follow one another are then (re, im). It needs `levels` or `offset`.
    levels
        The value of each code, from code 0 on. Their number gives `bits`.
    bit_order
        Whether a byte's first code is in its low bits ("little", the default) or its high ones ("big").
    fields
        For "record": the names of the real and the imaginary field, if they do not speak for themselves.
    storage_options
        The options of fsspec for a URL.

    Returns
    -------
    View
        The samples as numbers.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> np.asarray(dcgemm.samples(np.array([[1, 2], [3, -4]], "int8"), "pairs"))
    array([1.+2.j, 3.-4.j], dtype=complex64)
    """
    form = check_choice("format", format, _FORMATS)
    keywords = {"order": order, "fields": fields, "bits": bits, "levels": levels, "bit_order": bit_order}
    for name, owners in _CONCERNS.items():
        if keywords[name] is not None and form not in owners:
            raise InputValueError(
                f"{name} concerns the format {' or '.join(map(repr, owners))}, not {form!r}"
            )
    if offset is not None and form == "record":
        raise InputValueError("offset concerns any format but 'record'")
    coding = _Coding() if form == "ci4" else _Coding.checked(offset, bits, levels, bit_order)
    x = [*map(anchored, x)] if form == "parts" and isinstance(x, tuple | list) else anchored(x)
    make: dict[str, Callable[[Opener], Operand]] = {
        "real": lambda opener: coding.applied(opener(x)),
        "pairs": partial(_pairs, x, coding),
        "ci4": partial(_ci4, x, "ri" if order is None else order, 0 if offset is None else offset),
        "record": partial(_record, x, fields),
        "parts": partial(_parts, x, coding),
    }
    return view_of(make[form], storage_options)


@dataclass(frozen=True)
class _Coding:
    """How stored integers stand for real numbers."""

    zero: float | None = None
    levels: tuple[float, ...] | None = None
    high_first: bool = False

    @classmethod
    def checked(cls, offset: Any, bits: Any, levels: Any, bit_order: Any) -> "_Coding":
        zero = None if offset is None else scalar("offset", offset)
        if zero is not None and (zero.imag or not abs(zero) < 2**64):
            raise InputValueError(f"offset={offset!r}: expected the code of zero, a real number")
        if bits is None and levels is None and bit_order is None:
            return cls(None if zero is None else zero.real)
        if (levels is None) == (zero is None) or (levels is None and bits not in (1, 2, 4, 8)):
            raise InputValueError("packed samples need either levels, or an offset with bits of 1, 2, 4 or 8")
        found = checked("levels", np.arange(1 << bits) - zero.real if zero is not None else levels, levels_of)
        if bits is not None and (bits not in (1, 2, 4, 8) or len(found) != 1 << bits):
            raise InputValueError(f"bits={bits!r} does not fit {len(found)} levels")
        first = check_choice(
            "bit_order", bit_order or "little", {"little": "the low bits", "big": "the high"}
        )
        return cls(None, found, first == "big")

    def applied(self, x: Operand) -> Operand:
        if self.levels:
            _require_bytes(x, "a code of levels")
            if not x.shape:
                raise InputValueError(f"{x.name} has no axis along which to unpack its codes")
            unpacked, step = Unpacked(x.stored, self.levels, self.high_first), f".codes({len(self.levels)})"
            last = x.labels[-1] if unpacked.per_byte == 1 else AxisLabel(x.labels[-1].name)
            return x.through(unpacked, step, (*x.labels[:-1], last))
        if self.zero is None:
            require_signed(x.name, x.stored.dtype)
            return x
        if x.stored.dtype.kind not in "iu":
            raise InputTypeError(f"{x.name} holds {x.stored.dtype}, but offset concerns integers")
        return x.through(shifted(x.stored, self.zero), f".offset({self.zero:g})")


def _require_bytes(x: Operand, what: str) -> None:
    if isinstance(x.stored, Decoded):
        raise InputTypeError(
            f"{x.name} has a _FillValue, missing_value, scale_factor or add_offset, which {what} cannot "
            "apply to part of a byte. Remove the attribute, and flag the samples that it marks"
        )
    if x.stored.dtype.kind not in "iu" or x.stored.dtype.itemsize != 1:
        raise InputTypeError(f"{x.name} holds {x.stored.dtype}, but {what} needs uint8 or int8")


def _pairs(given: Any, coding: _Coding, opener: Opener) -> Operand:
    x = opener(given)
    x = coding.applied(x) if coding.levels or x.shape[-1:] == (2,) else x
    if coding.levels and not x.shape[-1] % 2:
        x = split(x, opener, -1, 2, "error")
    source, last = x.stored, len(x.shape) - 1
    if x.shape[-1:] != (2,):
        raise InputValueError(
            f'{x.name} has shape {x.shape}, but "pairs" needs a last axis of 2, for (re, im)'
        )
    if source.layout.exact or source.layout.unit[-1] > 1:
        return x.through(as_numbers(Pairs(source)), ".pairs()", x.labels[:-1])
    real, imaginary = (Squeezed(Sliced(source, last, range(at, at + 1)), last) for at in (0, 1))
    return x.through(as_numbers(Parts(real, imaginary)), ".pairs()", x.labels[:-1])


def _ci4(given: Any, order: str, offset: float, opener: Opener) -> Operand:
    order = check_choice("order", order, {"ri": "the high bits are the real part", "ir": "the imaginary"})
    if isinstance(offset, bool) or offset not in (0, 8):
        raise InputValueError(f"offset={offset!r}: expected 0 (two's complement) or 8 (the code of zero)")
    x = opener(given)
    _require_bytes(x, '"ci4"')
    nibbles = Nibbles(x.stored, nibble_type(order, int(offset)))
    return x.through(as_numbers(nibbles), f".ci4({order},{int(offset)})")


def _record(given: Any, fields: Sequence[str] | None, opener: Opener) -> Operand:
    if fields is None:
        return as_records(opener(given), None)
    if not isinstance(fields, tuple | list) or len(fields) != 2:
        raise InputValueError(f"fields={fields!r}: expected the names of the real and the imaginary field")
    return as_records(opener(given), (fields[0], fields[1]))


def _parts(given: Any, coding: _Coding, opener: Opener) -> Operand:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputTypeError('"parts" needs two operands, as (real, imaginary)')
    real, imaginary = opener(given[0]), opener(given[1], "imaginary part")
    if real.shape != imaginary.shape:
        raise InputValueError(f"the real part has shape {real.shape}, but the imaginary {imaginary.shape}")
    real, imaginary = map(coding.applied, (real, imaginary))
    refuse_misaligned(real, imaginary)
    if real.units and imaginary.units and real.units != imaginary.units:
        units = (product_of(part.units) for part in (real, imaginary))
        raise InputValueError("the real part has the unit {!r}, but the imaginary {!r}".format(*units))
    both = Parts(real.stored, beside(real, imaginary.stored))
    return joined(real, imaginary).through(as_numbers(both), f".parts({text(imaginary)})")
