"""Tables of numbers as people type them, or as spreadsheets, pandas and astropy save them."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import yaml

from .columns import Column, Columns, Table, expected, refuse_other_columns, words_of
from .named import Array

_NUMBER = re.compile(r"[-+]?(\d++([.,]\d*+)?|[.,]\d++)(e[-+]?\d++)?", re.IGNORECASE | re.ASCII)
_NO_NUMBER = re.compile(r"[-+]?inf(inity)?|nan|#?n/?a|null|none|--", re.IGNORECASE)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SEPARATORS = ";\t|,"  # in this order, since a comma may also be a decimal mark


@dataclass(frozen=True, eq=False)
class _Line:
    number: int
    cells: list[str]
    comment: bool
    separator: str
    remark: str  # what follows its #

    @property
    def is_data(self) -> bool:
        """Titles and headers hold at most the odd number."""
        numbers = sum(bool(_NUMBER.fullmatch(cell) or _NO_NUMBER.fullmatch(cell)) for cell in self.cells)
        return not self.comment and numbers >= min(2, len(self.cells) / 2)


def parse_table(text: str, kinds: Sequence[Columns]) -> Table:
    """Raise ValueError unless the text is one of the `kinds`, and can be read in only one way."""
    if "\0" in text:
        raise ValueError("it is a spreadsheet, UTF-16 or binary. Save it as CSV in UTF-8")
    texts = text.replace("−", "-").splitlines()
    declared = _ecsv_units(texts)
    lines = list(_lines([" " if declared and line.startswith("#") else line for line in texts]))
    start = next((i for i, line in enumerate(lines) if line.is_data), None)
    if start is None:
        raise ValueError("it has no rows of numbers. Units belong in the header, as in 'east (km)'")
    heads = ((i, kind, kind.find(lines[i].cells)) for i in reversed(range(start)) for kind in kinds)
    at, kind, columns = next((head for head in heads if head[2]), (-1, None, None))
    stating = {line for line in lines[at + 1 : start] if any(_are_units(line, kind) for kind in kinds)}
    body = at + 1 if kind else start
    above, below = (
        [x for x in part if x not in stating] for part in (lines[: at if kind else start], lines[body:])
    )
    rows = [line for line in below if not line.comment]
    remarks = [" ".join(line.cells) for line in above]
    remarks += [line.remark for line in lines if line.remark and not line.comment]
    remarks += [line.remark for line in below if line.comment]

    if kind and columns:
        width = len(lines[at].cells)
        # As in "# ENU east north up", the first words of a comment may head no column.
        extra = width - max(len(row.cells) for row in rows) if lines[at].comment else 0
        places = [column.place for column in columns]
        if 0 < extra <= min(places) and max(places) == width - 1:
            remarks.append(" ".join(lines[at].cells[:extra]))
            columns, width = (
                [column._replace(place=column.place - extra) for column in columns],
                width - extra,
            )
    else:
        width = len(rows[0].cells)
        # A comment with other separators than the rows' is taken for a remark, and checked as one.
        if above and len(above[-1].cells) >= width and above[-1].separator == rows[0].separator:
            unknown = f"line {above[-1].number}, {above[-1].cells!s:.200}"
            raise ValueError(f"{unknown}, is not a known header. {expected(kinds)}")
        kind, columns = _by_position(rows, kinds)
        refuse_other_columns(kind, kinds, remarks)

    for units in filter(None, [declared, *(line.cells for line in stating)]):
        columns = _with_units(kind, columns, units, width)
    values, used = _values(rows, columns, width), {column.place for column in columns}
    texts_beside = {cell for row in rows for place, cell in enumerate(row.cells) if place not in used}
    kind.refuse_other_units(
        columns, [*remarks, *(cell for cell in texts_beside if kind.is_unit(cell.lower()))]
    )
    in_order = [column._replace(place=place) for place, column in enumerate(columns)]
    return Table(kind, values, in_order, certain=at >= 0 or any(column.unit for column in columns))


def _ecsv_units(texts: Sequence[str]) -> list[str]:
    """Read the unit of each column from the header of an ECSV file, if it is one."""
    if not texts or not texts[0].startswith("# %ECSV"):
        return []
    header = "\n".join(line[2:] for line in itertools.takewhile(lambda x: x.startswith("#"), texts[1:]))
    try:
        return [column.get("unit", "").strip() for column in yaml.load(header, yaml.BaseLoader)["datatype"]]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("its ECSV header does not list its columns") from None


def _lines(texts: Sequence[str]) -> Iterator[_Line]:
    bodies = [body for text in texts if re.search(r"\d", body := text.partition("#")[0].strip())]
    usual = next((mark for mark in _SEPARATORS if 2 * sum(mark in b for b in bodies) > len(bodies)), " ")
    for number, text in enumerate(texts, 1):
        if comment := bool(_COMMENT.match(text)):
            text = remark = text.lstrip("# \t")
        else:
            text, remark = [*re.split(r"\s#\s", text, maxsplit=1), ""][:2]
        # A comment need not have the separator of the rows.
        own = (mark for mark in (usual.strip(), *_SEPARATORS) if mark and mark in text)
        if cells := _cells(text, separator := next(own, " ") if comment else usual):
            yield _Line(number, cells, comment, separator, remark)


def _cells(text: str, separator: str) -> list[str]:
    if separator == " ":
        text = re.sub(r"(?<=[^\W_]) ([(\[])", r"\1", " ".join(text.split()))  # a unit belongs to its column
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error as error:
        raise ValueError(str(error)) from None
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _are_units(line: _Line, kind: Columns) -> bool:
    words = [" ".join(words_of(cell)) for cell in line.cells]
    return sum(map(bool, words)) >= len(kind.names) and all(map(kind.is_unit, words))


def _with_units(kind: Columns, columns: Sequence[Column], units: Sequence[str], width: int) -> list[Column]:
    if len(set(units)) == 1:
        return [kind.with_unit(column, units[0]) for column in columns]
    if len(units) != width:
        raise ValueError(f"it has {width} columns, but the units {units!s:.60}. Put them in the header")
    return [kind.with_unit(column, units[column.place]) for column in columns]


def _by_position(rows: Sequence[_Line], kinds: Sequence[Columns]) -> tuple[Columns, list[Column]]:
    """Take the columns of a table with no header in their usual order. The first may name the rows."""
    first, width = rows[0].cells, len(rows[0].cells)
    numbered = first[not first[0] :]
    if len(rows) > 1 and numbered == list(map(str, range(len(numbered)))):
        raise ValueError(
            f"line {rows[0].number} may be a row, or the numbers with which pandas heads columns. "
            f"{expected(kinds)}"
        )
    labelled = not _NUMBER.fullmatch(first[0])
    counted = len(rows) > 1 and any(
        all(row.cells[0] == str(i) for i, row in enumerate(rows, origin)) for origin in (0, 1)
    )
    skipped = int(labelled or counted)
    fitting = [kind for kind in kinds if len(kind.names) == width - skipped]
    if not fitting or (counted and any(len(kind.names) == width for kind in kinds)):
        doubt = ", of which the first may number the rows" if counted else ""
        raise ValueError(f"it has no header, and {width} columns{doubt}. {expected(kinds)}")
    return fitting[0], list(map(Column, range(skipped, width)))


def _values(rows: Sequence[_Line], columns: Sequence[Column], width: int) -> Array:
    for row in rows:
        if row.cells[0].lower().rstrip(":") in ("total", "sum", "mean", "average"):
            raise ValueError(f"line {row.number}, {row.cells[0]!r}, sums up the others. Remove it")
        # Between spaces, nothing shows which cell is the empty one.
        least = width if row.separator == " " else max(column.place for column in columns) + 1
        if not least <= len(row.cells) <= width:
            raise ValueError(f"line {row.number} has {len(row.cells)} cells, not {width}: {row.cells!s:.200}")
    cells = [(row.number, row.cells[column.place]) for row in rows for column in columns]
    for number, cell in cells:
        if not _NUMBER.fullmatch(cell) or not math.isfinite(float(cell.replace(",", "."))):
            raise ValueError(f"line {number}: {cell!r:.40} is not a plain number, such as -12.5")
    commas = [(number, cell) for number, cell in cells if "," in cell]
    if commas and (any("." in c for _, c in cells) or all(_THOUSANDS.fullmatch(c) for _, c in commas)):
        raise ValueError(
            f"line {commas[0][0]}: the comma in {commas[0][1]!r} may mark decimals or thousands. "
            "Use decimal points, and no other mark"
        )
    return np.array([float(cell.replace(",", ".")) for _, cell in cells]).reshape(len(rows), -1)
