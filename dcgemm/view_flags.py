"""The flags that make a view of an operand: `--a-samples`, `--a-slice`, `--a-split` and `--a-axes`."""

from collections.abc import Callable
from typing import Any, cast

import dcgemm
from dcgemm.errors import InputError, InputValueError

FLAGS = {
    "samples": ("FORMAT", "pairs, record[,fields=RE:IM], ci4[,order=ir][,offset=8], or parts,imag=PATH"),
    "slice": ("INDEX", "as in NumPy, such as :,8:40"),
    "split": ("AXIS,LENGTH", "one axis into groups; add ,drop to leave out an incomplete one"),
    "axes": ("I,J,...", "the order of the axes, by number or name"),
}


def with_views(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments, with each operand's flags applied to it in the order above."""
    arguments, storage = dict(arguments), {"storage_options": arguments.get("storage_options")}
    for name in [key.removesuffix("_samples") for key in arguments if key.endswith("_samples")]:
        for flag, step in zip(FLAGS, (_samples, _slice, _split, _axes), strict=True):
            if (text := arguments.pop(f"{name}_{flag}", None)) is None:
                continue
            if arguments[name] is None:
                raise InputValueError(f"--{name}-{flag} is given without --{name}")
            try:
                arguments[name] = step(arguments[name], text, storage)
            except InputError as error:
                raise type(error)(f"--{name}-{flag} {text}: {error}") from None
            except ValueError:
                raise InputValueError(f"--{name}-{flag} {text}: expected {' ('.join(FLAGS[flag])})") from None
    return arguments


def _samples(x: Any, text: str, storage: dict[str, Any]) -> Any:
    format, _, rest = str(text).partition(",")
    if format == "parts":
        if not rest.startswith("imag="):
            raise ValueError
        return dcgemm.samples((x, rest.removeprefix("imag=")), "parts", **storage)
    parsers: dict[str, Callable[[str], Any]] = {"order": str, "offset": int, "fields": lambda t: t.split(":")}
    given = dict(item.split("=") for item in _items(rest))
    if not given.keys() <= parsers.keys():
        raise ValueError
    keywords = {key: parsers[key](value) for key, value in given.items()}
    return dcgemm.samples(x, cast(Any, format), **keywords, **storage)


def _slice(x: Any, text: Any, storage: dict[str, Any]) -> Any:
    def parsed(item: str) -> Any:
        if item in ("...", "None"):
            return ... if item == "..." else None
        if item.count(":") > 2:
            raise ValueError
        return slice(*(int(n) if n.strip() else None for n in item.split(":"))) if ":" in item else int(item)

    return dcgemm.open(x, **storage)[tuple(map(parsed, _items(text))) if isinstance(text, str) else text]


def _split(x: Any, text: str, storage: dict[str, Any]) -> Any:
    axis, length, *remainder = _items(text)
    rule: Any = ",".join(remainder) or "error"
    return dcgemm.open(x, **storage).split(_axis(axis), int(length), rule)


def _axes(x: Any, text: str, storage: dict[str, Any]) -> Any:
    return dcgemm.open(x, **storage).transpose(*map(_axis, _items(text)))


def _axis(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[] ").split(",") if item.strip()]
