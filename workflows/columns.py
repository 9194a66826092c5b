"""Which column of a table is which, and in what unit, by its header and by the remarks around it."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .named import Array

# What a table may speak of, though no workflow takes it.
_OTHER_COLUMNS = {"lat", "latitude", "lon", "long", "longitude", "ra", "dec", "west", "south", "down", "za"}
_OTHER_FRAMES = {"neu", "ned", "itrf", "ecef", "wgs84"}
_OTHER_UNITS = {"ft", "feet", "foot", "inch", "inches", "yards", "miles", "wavelengths", "lambda", "ns"}
_OTHER_UNITS |= {"arcmin", "arcsec", "mrad", "thz"}


class Column(NamedTuple):
    place: int
    unit: str = ""  # as the table states it
    remark: str = ""  # the rest of its header


@dataclass(frozen=True)
class Columns:
    """One way to give a table's contents."""

    names: tuple[str, ...]  # for each column, the words that may head it
    units: Mapping[str, float]  # what each is worth; "" stands for none
    unless: "Columns | None" = None  # a kind with these columns and more, which then is the one meant

    def __str__(self) -> str:
        return ", ".join(words.split()[0] for words in self.names)

    @property
    def _known(self) -> str:
        return ", ".join(filter(None, self.units)) or "none"

    def find(self, header: Sequence[str]) -> list[Column] | None:
        """Find each column, if the header has each exactly once."""
        if self.unless and self.unless.find(header):
            return None
        plain, found = [" ".join(words_of(cell)) for cell in header], []
        for name in self.names:
            pattern = rf"(.* )?(?:{'|'.join(name.split())})(?: (?:in )?({'|'.join(self.units)}))?"
            matches = [(i, m) for i, cell in enumerate(plain) if (m := re.fullmatch(pattern, cell))]
            if len(matches) != 1:
                return None
            found += [Column(i, m[2] or "", m[1] or "") for i, m in matches]
        return found

    def with_unit(self, column: Column, stated: str) -> Column:
        """Give a column the unit that is stated for it outside its header."""
        unit = " ".join(words_of(stated))
        if unit not in self.units:
            raise ValueError(f"the unit {stated!r:.40} does not suit {self}. Expected {self._known}")
        if unit and column.unit and self.units[unit] != self.units[column.unit]:
            raise ValueError(f"a column has both the units {column.unit!r} and {unit!r}")
        return column._replace(unit=unit or column.unit)

    def is_unit(self, word: str) -> bool:
        return word in self.units or word in _OTHER_UNITS

    def refuse_other_units(self, columns: Sequence[Column], remarks: Iterable[str]) -> None:
        """Raise if a remark may give another unit to columns that have none. "2 km away" does not."""
        if all(column.unit for column in columns):
            return
        for remark in itertools.chain(remarks, (column.remark for column in columns)):
            for before, word in itertools.pairwise(["", *words_of(remark)]):
                is_amount = before.isdigit() and "unit" not in remark.lower()
                if self.is_unit(word) and self.units.get(word) != self.units[""] and not is_amount:
                    raise ValueError(
                        f"{remark.strip()!r:.60} speaks of {word}, but not all of its columns state a unit. "
                        f"Head each with its own, which may be {self._known}"
                    )

    def spoken_of(self, words: Sequence[str]) -> list[int]:
        """Give the numbers of the columns that these words name, in the order of their first mention."""
        numbers = {word: number for number, name in enumerate(self.names) for word in name.split()}
        return list(dict.fromkeys(numbers[word] for word in words if word in numbers))


@dataclass(frozen=True)
class Table:
    """Rows of numbers, which need not be in memory."""

    kind: Columns
    rows: Any  # an array or a view
    columns: Sequence[Column]
    certain: bool = True  # its kind is not a guess from the number of its columns

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    @np.errstate(over="ignore")
    def __getitem__(self, span: slice) -> Array:
        """Read some rows, with the columns in the kind's order and in SI units."""
        values = np.asarray(self.rows[span]).take([column.place for column in self.columns], axis=1)
        return np.asarray(values.astype(float) * [self.kind.units[column.unit] for column in self.columns])


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+|°", text.lower())


def expected(kinds: Sequence[Columns]) -> str:
    return f"Head the columns {'; or '.join(map(str, kinds))}"


def refuse_other_columns(taken: Columns, kinds: Sequence[Columns], remarks: Sequence[str]) -> None:
    """Raise if the remarks on a table with no header may name other columns than those it is taken for."""
    words = [word for remark in remarks for word in words_of(remark)]
    foreign, ours = _OTHER_COLUMNS.intersection(words), taken.spoken_of(words)
    others = (kind.spoken_of(words) for kind in kinds if len(kind.names) == len(taken.names) > len(ours))
    if (
        ours != sorted(ours)
        or (foreign and len(foreign) + len(ours) > 1)
        or _OTHER_FRAMES.intersection(words)
        or any(len(spoken) > 1 for spoken in others)
    ):
        raise ValueError(
            f"it has no header, and {' '.join(remarks)!r:.80} may name other columns than {taken}. "
            f"{expected(kinds)}"
        )
