"""The options that every operation takes. Keywords, flags and help all come from this declaration."""

import difflib
import json
import math
import numbers
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

from dcgemm.errors import InputTypeError, InputValueError

Check = Callable[[Any], Any]
"""Normalises a value, given as in Python or as text, or raises ValueError or TypeError with the cause."""


def size_in_bytes(value: Any) -> int:
    from dask.utils import parse_bytes  # not at the top: `dcgemm --help` must be quick

    # dask reads "GiB" as 1 GiB.
    if isinstance(value, bool) or (isinstance(value, str) and not any(map(str.isdigit, value))):
        raise ValueError('expected bytes, or a size such as "2GiB"')
    size = parse_bytes(value if isinstance(value, str) else float(value))
    if size <= 0:
        raise ValueError("expected a positive size")
    return size


def count(value: Any) -> int:
    try:
        number = Decimal(value if isinstance(value, str) else operator.index(value))  # reads "1e6" exactly
        if 1 <= number < 2**63 and number == int(number):
            return int(number)
    except ArithmeticError:
        pass
    raise ValueError("expected a whole number, at least 1 and below 2^63")


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.strip("()[] ").replace(",", " ").split()
    return [value] if isinstance(value, numbers.Integral) else list(value)


def integers(value: Any) -> tuple[int, ...]:
    return tuple(map(int, _items(value)))


def _extents(value: Any) -> tuple[int, ...]:
    return tuple(map(count, _items(value)))


def names(value: Any) -> tuple[str, ...]:
    found = tuple(_items(value))
    if not all(isinstance(name, str) for name in found) or len(set(found)) < len(found):
        raise ValueError("expected a different name for each axis")
    return found


def _mapping(value: Any) -> dict[str, Any]:
    mapping = json.loads(value) if isinstance(value, str) else value
    if not isinstance(mapping, Mapping):
        raise TypeError("expected a dict, or a JSON object")
    return dict(mapping)


def _attributes(value: Any) -> dict[str, Any]:
    attributes = _mapping(value)
    json.dumps(attributes)  # raises now what would otherwise come after the whole run
    if "dcgemm" in attributes:
        raise ValueError('the attribute "dcgemm" is reserved for how the array was made')
    return attributes


def _seconds(value: Any) -> float:
    if not 0 <= float(value) <= math.inf:
        raise ValueError("expected a number of seconds")
    return float(value)


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError("expected True or False")
    return bool(value)


def label(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise TypeError("expected text or a whole number")
    if not 0 < len(str(value).strip()) <= 200:
        raise ValueError("expected 1 to 200 characters")
    return str(value)


def _html_file(value: Any) -> str:
    """By its name, so that it cannot replace an operand."""
    path = os.path.expanduser(os.fsdecode(value))
    if not path.lower().endswith((".html", ".htm")) or "://" in path or "\0" in path:
        raise ValueError('expected a local file such as "run.html"')
    return os.path.abspath(path)


def _one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError(f"expected {' or '.join(map(repr, choices))}")
        return choice

    return check


def _as_given(value: Any) -> Any:
    return value


def _option(default: Any, check: Check, metavar: str | None, help: str, flag: str | None = None) -> Any:
    """An option without a `metavar` is a switch. `flag` replaces its name on the command line."""
    return field(default=default, metadata={"check": check, "metavar": metavar, "help": help, "flag": flag})


@dataclass(frozen=True, repr=False)  # a repr would show credentials
class Options:
    memory: int | None = _option(None, size_in_bytes, "SIZE", "most memory to add to a worker, such as 2GiB")
    client: Any = _option(None, _as_given, "ADDRESS", "a Dask scheduler to run on", flag="scheduler")
    scheduler_file: str | None = _option(None, os.fspath, "FILE", "or the file in which it wrote its address")
    threads: int | None = _option(None, count, "N", "run in this process, with so many compute slots")
    device: str = _option("auto", _one_of("auto", "cpu", "cuda"), "NAME", "auto, cpu or cuda")
    device_memory: int | None = _option(None, size_in_bytes, "SIZE", "most memory to add to a worker's GPU")
    precision: str = _option("full", _one_of("full", "fast"), "NAME", "full, or fast: looser error bounds")
    method: str = _option("auto", _one_of("auto", "4m", "3m", "residues"), "NAME", "auto, 4m, 3m or residues")
    dtype: Any = _option(None, _as_given, "TYPE", "the type of the arithmetic and of the result")
    chunks: tuple[int, ...] | None = _option(None, _extents, "N,N", "chunks of a new output")
    shards: tuple[int, ...] | None = _option(None, _extents, "N,N", "shards of a new output")
    compressors: Any = _option(None, _as_given, "NAME", "compress a new output: zstd, blosc or gzip")
    dims: tuple[str, ...] | None = _option(None, names, "NAME,NAME", "names of the output's axes")
    attrs: dict[str, Any] | None = _option(None, _attributes, "JSON", "attributes of a new output")
    overwrite: bool = _option(False, _switch, None, "replace a Zarr array or another call's output")
    missing: str = _option("fill", _one_of("fill", "error"), "RULE", "an absent chunk is fill or an error")
    verify: bool = _option(False, _switch, None, "check the result before calling it finished")
    run_id: str | None = _option(None, label, "NAME", "names an update in place, which is then applied once")
    dry_run: bool = _option(False, _switch, None, "plan only; write nothing")
    progress: bool | None = _option(None, _switch, None, "show a progress bar (default: on a terminal)")
    report: str | None = _option(None, _html_file, "FILE", "write a report that opens offline, as run.html")
    storage_options: dict[str, Any] | None = _option(None, _mapping, "JSON", "fsspec's options for URLs")
    scratch: str | None = _option(None, os.fspath, "FOLDER", "where Dask operands are staged")
    timeout: float = _option(300.0, _seconds, "SECONDS", "longest wait for a worker")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check the caller's keywords. None stands for the default."""
        checks = {f.name: f.metadata["check"] for f in fields(cls)}
        for name in given.keys() - checks.keys():
            close = difflib.get_close_matches(name, checks, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(checks)}"
            raise InputTypeError(f"unknown option {name!r}; {hint}")
        return cls(**{name: checked(name, v, checks[name]) for name, v in given.items() if v is not None})


def checked(name: str, value: Any, check: Check) -> Any:
    """Apply a check, and name the argument if it fails."""
    shown = name if name == "storage_options" else f"{name}={value!r:.80}"
    try:
        return check(value)
    except (ValueError, OverflowError) as error:
        raise InputValueError(f"{shown}: {error}") from None
    except TypeError as error:
        raise InputTypeError(f"{shown}: {error}") from None
