"""Tables of numbers as people type them or spreadsheets save them."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dcgemm.errors import InputNotFoundError, InputValueError

from .named import Array

_LARGEST = 64 << 20
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Columns:
    """One way to give a table's contents."""

    names: tuple[str, ...]  # for each column, the words that may head it
    units: Mapping[str, float]  # what each is worth; "" stands for none

    def __str__(self) -> str:
        return ", ".join(words.split()[0] for words in self.names)

    def find(self, header: Sequence[str]) -> list[tuple[int, float]] | None:
        """The place and the unit of each column, if the header has each exactly once."""
        found = []
        for name in self.names:
            pattern = rf"(?:^|.* )(?:{'|'.join(name.split())})(?: (?:in )?({'|'.join(self.units)}))?"
            plain = (" ".join(re.findall(r"[^\W_]+|°", cell.lower())) for cell in header)
            matches = [(i, m) for i, cell in enumerate(plain) if (m := re.fullmatch(pattern, cell))]
            if len(matches) != 1:
                return None
            found.append((matches[0][0], self.units[matches[0][1][1] or ""]))
        return found


@dataclass(frozen=True)
class _Line:
    number: int
    cells: list[str]
    comment: bool

    @property
    def is_data(self) -> bool:
        """Titles and headers hold at most the odd number."""
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in self.cells)
        return not self.comment and numbers >= min(2, len(self.cells) / 2)


def read_table(name: str, path: Path, kinds: Sequence[Columns]) -> tuple[Columns, Array, bool]:
    """Which of the `kinds` it is, its values in plain units, and whether a header said so."""
    if not path.is_file():
        raise InputNotFoundError(f"{name}: there is no file at {path}")
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("a table may take 64 MiB at most. Save a .npy file")
        return _parse(path.read_text("utf-8-sig", errors="replace"), kinds)
    except (ValueError, OSError, csv.Error) as error:
        raise InputValueError(f"{name}: {path}: {error}") from None


def _parse(text: str, kinds: Sequence[Columns]) -> tuple[Columns, Array, bool]:
    if "\0" in text:
        raise ValueError("it is a spreadsheet, UTF-16 or binary. Save it as CSV in UTF-8")
    lines = _lines(text.replace("−", "-").splitlines())
    start = next((i for i, line in enumerate(lines) if line.is_data), None)
    if start is None:
        raise ValueError("it has no rows of numbers. Units belong in the header, as in 'east (km)'")
    heads = ((i, kind, kind.find(lines[i].cells)) for i in reversed(range(start)) for kind in kinds)
    at, kind, columns = next((head for head in heads if head[2]), (start - 1, None, None))
    rows = [line for line in lines[at + 1 :] if not line.comment]
    expected = f"Head the columns {'; or '.join(map(str, kinds))}"
    if kind and columns:
        return kind, _values(rows, columns, len(lines[at].cells)), True

    width = len(rows[0].cells)
    if start and len(lines[at].cells) >= width:
        raise ValueError(f"line {lines[at].number}, {lines[at].cells}, is not a known header. {expected}")
    labelled = not _NUMBER.fullmatch(rows[0].cells[0])
    counted = len(rows) > 1 and any(
        all(row.cells[0] == str(i) for i, row in enumerate(rows, origin)) for origin in (0, 1)
    )
    skipped = int(labelled or counted)
    fitting = [kind for kind in kinds if len(kind.names) == width - skipped]
    if not fitting or (counted and any(len(kind.names) == width for kind in kinds)):
        doubt = ", of which the first may number the rows" if counted else ""
        raise ValueError(f"it has no header, and {width} columns{doubt}. {expected}")
    return fitting[0], _values(rows, [(i, fitting[0].units[""]) for i in range(skipped, width)], width), False


def _lines(texts: Sequence[str]) -> list[_Line]:
    """The separator is the first of these that most rows have, since a comma may also be a decimal mark."""
    bodies = [body for text in texts if re.search(r"\d", body := text.partition("#")[0].strip())]
    separator = next((mark for mark in ";\t|," if 2 * sum(mark in b for b in bodies) > len(bodies)), " ")
    lines = []
    for number, text in enumerate(texts, 1):
        comment = bool(_COMMENT.match(text))
        text = text.lstrip("# \t") if comment else re.split(r"\s#\s", text)[0]
        if separator == " ":
            text = re.sub(r" ([(\[])", r"\1", " ".join(text.split()))  # a unit belongs to its column
        row = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append(_Line(number, cells, comment))
    return lines


def _values(rows: Sequence[_Line], columns: Sequence[tuple[int, float]], width: int) -> Array:
    for row in rows:
        if row.cells[0].lower().rstrip(":") in ("total", "sum", "mean", "average"):
            raise ValueError(f"line {row.number}, {row.cells[0]!r}, sums up the others. Remove it")
        if not max(place for place, _ in columns) < len(row.cells) <= width:
            raise ValueError(f"line {row.number} has {len(row.cells)} cells, not {width}: {row.cells}")
    cells = [(row.number, row.cells[place]) for row in rows for place, _ in columns]
    for number, cell in cells:
        if not _NUMBER.fullmatch(cell) or not math.isfinite(float(cell.replace(",", "."))):
            raise ValueError(f"line {number}: {cell!r:.40} is not a plain number, such as -12.5")
    commas = [(number, cell) for number, cell in cells if "," in cell]
    if commas and (any("." in c for _, c in cells) or all(_THOUSANDS.fullmatch(c) for _, c in commas)):
        raise ValueError(
            f"line {commas[0][0]}: the comma in {commas[0][1]!r} may mark decimals or thousands. "
            "Use decimal points, and no other mark"
        )
    values = np.array([float(cell.replace(",", ".")) for _, cell in cells]).reshape(len(rows), -1)
    return np.asarray(values * [unit for _, unit in columns])
