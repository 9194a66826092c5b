"""The fields of a recording's header, with errors that name the file and the field."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from dcgemm.errors import InputValueError
from dcgemm.io import sampling
from dcgemm.io.formats.files import InputFile

T = TypeVar("T")

MOST_HEADER_BYTES = 1 << 20
MJD_ZERO = 40587  # the day on which Unix time begins


@dataclass(frozen=True)
class Header:
    file: InputFile
    format: str
    fields: Mapping[str, Any]
    offset: int = 0  # in the file

    def __contains__(self, key: str) -> bool:
        return key in self.fields

    def error(self, fault: str) -> InputValueError:
        where = f" at byte {self.offset:,}" if self.offset else ""
        return InputValueError(f"{self.file}: the {self.format} header{where} {fault}")

    def wrong(self, key: str, why: str) -> InputValueError:
        return self.error(f"has {key} {self.fields.get(key)!r:.60}, {why}")

    def text(self, key: str, default: str = "") -> str:
        return str(self.fields.get(key, default))

    def number(self, key: str, default: float | None = None, positive: bool = False) -> float:
        if key not in self.fields:
            if default is None:
                raise self.error(f"has no {key}")
            return default
        try:
            value = float(self.fields[key])
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not abs(value) < 1e30 or (positive and value < 1e-30):
            raise self.wrong(key, f"but a{' positive' * positive} number belongs there")
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.number(key, default)
        if value % 1 or not least <= value < 2**63:
            raise self.wrong(key, f"but a whole number from {least} belongs there")
        return int(text) if (text := self.text(key)).isdecimal() else int(value)

    def choice(self, key: str, known: Collection[T], value: T) -> T:
        if value not in known:
            raise self.wrong(key, f"a variant that dcgemm cannot read. It reads {', '.join(map(str, known))}")
        return value

    def time(self, key: str, base: str, seconds: float) -> str:
        """Add seconds to a time that the field `key` gave."""
        try:
            return sampling.later(base, seconds)
        except (ValueError, OverflowError):
            raise self.wrong(key, "which gives no time between 1900 and 2200") from None

    def require_same(self, other: "Header", keys: Iterable[str]) -> None:
        for key in keys:
            ours, theirs = self.fields.get(key), other.fields.get(key)
            if ours != theirs and _as_number(ours) != _as_number(theirs):
                raise other.wrong(key, f"but the first of {self.file.path} has {ours!r:.60}")


def band(centre: float | None, width: float | None, channels: int) -> dict[str, Any]:
    """Give the attributes of channels that are `width` hertz apart. If that is negative, each is inverted."""
    found: dict[str, Any] = {}
    if centre is not None and (width or channels == 1):
        found["frequency"] = centre - (width or 0) * (channels - 1) / 2
    if width:
        found |= {"channel_width": width, "sideband": "upper" if width > 0 else "lower"}
    return found


def _as_number(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return value
