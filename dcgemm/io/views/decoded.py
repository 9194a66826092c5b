"""Packed values and markers for no data, which the CF conventions describe in an array's attributes."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece, Reused, strips
from dcgemm.core.layout import Layout
from dcgemm.core.options import checked
from dcgemm.core.region import Region
from dcgemm.core.samples import expand
from dcgemm.errors import InputTypeError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import Elementwise
from dcgemm.io.views.elementwise import STRIP, in_strips

APPLIED = "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"


@dataclass(frozen=True)
class _Converted(Elementwise):
    """The base of a view that turns its source into another type, a strip at a time."""

    kind: DType

    @property
    def dtype(self) -> DType:
        return self.kind

    @property
    def layout(self) -> Layout:
        return in_strips(self.source.layout, self.kind)


@dataclass(frozen=True)
class Decoded(_Converted):
    """The stored numbers times `scale` plus `offset`, and NaN for each marker, as xarray decodes them."""

    raw: DType  # the stored type, with the sign that `_Unsigned` gives it
    markers: tuple[complex, ...]
    scale: complex
    offset: complex

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        room = Reused()
        for piece in self.source.read(region, context):
            for part, stored in strips(*piece, STRIP):
                raw = stored.view(self.raw.newbyteorder(stored.dtype.byteorder))
                values = expand(raw, self.kind, room)
                for marker in self.markers:
                    np.copyto(values, np.nan, where=raw == marker)
                if self.scale != 1:
                    values *= self.scale
                if self.offset:
                    values += self.offset
                yield part, values

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        return fingerprints[0] and digest(
            [fingerprints[0], f"{self.raw} {self.markers} {self.scale} {self.offset}"]
        )


def cast(source: Source, dtype: DType) -> Source:
    return source if source.dtype == dtype else Decoded(source, dtype, source.dtype, (), 1, 0)


def shifted(source: Source, zero: float) -> Source:
    """Subtract the code of zero from integers. They stay as narrow if it is the middle of unsigned ones."""
    stored, kind = source.dtype, np.result_type(np.float32, source.dtype)
    if stored.kind == "u" and zero == 1 << 8 * stored.itemsize - 1:
        zero, kind = int(zero), np.dtype(f"i{stored.itemsize}")  # in which the subtraction wraps
    return Decoded(source, kind, stored, (), 1, -zero)


@dataclass(frozen=True)
class Mapped(_Converted):
    """A function of each element, as xarray decodes with. Its `text` says all that it depends on."""

    function: Callable[[Array], Any]
    text: str

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for piece in self.source.read(region, context):
            yield from ((part, np.asarray(self.function(x), self.kind)) for part, x in strips(*piece, STRIP))

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        return fingerprints[0] and digest([fingerprints[0], self.text])


def decoded(name: str, source: Source, attributes: Mapping[str, Any]) -> Decoded | None:
    """Give the view of a source's values, unless its attributes say that it stores them as they are."""
    stored = source.dtype

    def given(key: str, check: Any, default: Any) -> Any:
        return default if (value := attributes.get(key)) is None else checked(f"{name}: {key}", value, check)

    if stored.kind not in "iufc" and not stored.names:
        return None
    scale, offset = given("scale_factor", _factor, 1), given("add_offset", _factor, 0)
    sign = {"true": "u", "false": "i"}.get(given("_Unsigned", str, "").lower())
    raw = np.dtype(f"{stored.byteorder}{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored
    fill = given("_FillValue", _numbers, [])
    if stored.kind == "c" and len(fill) == 2:
        fill = [complex(*fill)]
    marked = [marker for marker in (*fill, *given("missing_value", _numbers, [])) if marker == marker]
    packed = scale != 1 or offset != 0
    if stored.names and (packed or marked):
        raise InputTypeError(
            f"{name} holds records, to which its _FillValue, missing_value, scale_factor or add_offset "
            "cannot be applied. Store each field as an array of its own"
        )
    markers = tuple(dict.fromkeys(x for marker in marked for x in _as_stored(marker, stored, raw)))
    if not (markers or packed or raw != stored):
        return None
    factors = (np.asarray(factor).dtype for factor in (scale, offset) if not isinstance(factor, int))
    kind = np.result_type(np.float32, raw, *factors) if markers or packed else raw.newbyteorder("=")
    return Decoded(source, kind, raw, markers, scale, offset)


def _as_stored(marker: Any, stored: DType, raw: DType) -> list[Any]:
    """Round a marker as its writer did. One that the type cannot hold marks nothing."""
    if marker.imag and stored.kind != "c":
        return []
    if stored.kind in "fc":
        with np.errstate(over="ignore"):
            return [np.array(marker if marker.imag else marker.real).astype(stored).item()]
    for dtype in (raw, stored):
        if np.iinfo(dtype).min <= marker.real <= np.iinfo(dtype).max and marker.real % 1 == 0:
            return [np.array(int(marker.real), dtype).view(raw).item()]
    return []


def _numbers(value: Any) -> list[Any]:
    """Read one number or several. In Zarr v3, xarray writes a floating marker as its bytes in base 64."""
    if isinstance(value, list | tuple | np.ndarray) and np.ndim(value):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, str) and value.endswith("="):
        return list(np.frombuffer(base64.b64decode(value, validate=True), "<f8").tolist())
    number = float(value) if isinstance(value, str) else np.asarray(value).item()
    if not isinstance(number, int | float | complex):
        raise TypeError("expected a number. Correct the attribute, or remove it")
    return [number]


def _factor(value: Any) -> Any:
    """Keep a NumPy scalar as it is, since its type is that of the values."""
    numbers = _numbers(value)
    if len(numbers) != 1 or not np.isfinite(float(abs(numbers[0]))):
        raise ValueError("expected one finite number. Correct the attribute, or remove it")
    return value if isinstance(value, np.inexact) else numbers[0]
