"""The flags that make a view of an operand: `--a-samples`, `--a-slice` and their like."""

from collections.abc import Callable
from typing import Any, cast

import dcgemm
from dcgemm.errors import InputError, InputValueError

FLAGS = {
    "raw": ("TYPE,N,...", "raw files' type and shape[,offset=BYTES][,frame=HEADER:PAYLOAD][,dims=NAME:NAME]"),
    "join": ("AXIS", "the files of a pattern: along this axis, or along a new one of this name"),
    "samples": (
        "FORMAT",
        "real or pairs[,offset=N][,bits=N][,levels=A:B][,bit_order=big], record[,fields=RE:IM], "
        "ci4[,order=ir][,offset=8], or parts,imag=PATH",
    ),
    "slice": ("INDEX", "as in NumPy, such as :,8:40"),
    "split": ("AXIS,LENGTH", "one axis into groups; add ,drop to leave out an incomplete one"),
    "merge": ("I,J,...", "several axes into one[,name=NAME]"),
    "axes": ("I,J,...", "the order of the axes, by number or name"),
}


def with_views(arguments: dict[str, Any]) -> dict[str, Any]:
    """Give a command's arguments, with each operand's flags applied to it in the order above."""
    arguments, storage = dict(arguments), {"storage_options": arguments.get("storage_options")}
    for name in [key.removesuffix("_samples") for key in arguments if key.endswith("_samples")]:
        for flag, step in zip(FLAGS, (_raw, _join, _samples, _slice, _split, _merge, _axes), strict=True):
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


def _raw(x: Any, text: str, _: dict[str, Any]) -> Any:
    (dtype, *shape), given = _parsed(text, offset=int, frame=_listed(int), dims=_listed(str))
    return dcgemm.raw(x, dtype, [*map(int, shape)], **given)


def _join(x: Any, text: str, storage: dict[str, Any]) -> Any:
    from dcgemm.io.formats.files import expand

    if not isinstance(x, str):
        raise InputValueError("raw files follow one another already")
    axis, first = axis_from(text), dcgemm.open((paths := expand(x))[0], **storage)
    is_new = isinstance(axis, str) and axis not in first.dims
    return dcgemm.stack(paths, axis, **storage) if is_new else dcgemm.concatenate(paths, axis, **storage)


def _samples(x: Any, text: str, storage: dict[str, Any]) -> Any:
    text, _, imaginary = str(text).partition(",imag=")  # a path may have commas
    parsers = {"order": str, "offset": float, "fields": _listed(str), "bits": int, "bit_order": str}
    [format], given = _parsed(text, levels=_listed(float), **parsers)
    if (format == "parts") != bool(imaginary):
        raise ValueError
    return dcgemm.samples((x, imaginary) if imaginary else x, cast(Any, format), **given, **storage)


def _merge(x: Any, text: str, storage: dict[str, Any]) -> Any:
    axes, given = _parsed(text, name=str)
    return dcgemm.open(x, **storage).merge([*map(axis_from, axes)], **given)


def _parsed(text: str, **parsers: Any) -> tuple[list[str], dict[str, Any]]:
    """Split a flag into its plain items, and the values of those that are KEY=VALUE."""
    given = dict(item.split("=") for item in _items(text) if "=" in item)
    if not given.keys() <= parsers.keys():
        raise ValueError
    plain = [item for item in _items(text) if "=" not in item]
    return plain, {key: parsers[key](value) for key, value in given.items()}


def _listed(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [*map(parse, text.split(":"))]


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
    return dcgemm.open(x, **storage).split(axis_from(axis), int(length), rule)


def _axes(x: Any, text: str, storage: dict[str, Any]) -> Any:
    return dcgemm.open(x, **storage).transpose(*map(axis_from, _items(text)))


def axis_from(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[] ").split(",") if item.strip()]
