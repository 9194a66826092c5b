"""What `series` does on the host, on either side of the product: reduce the argument, and finish the sums.

Both work on arrays whose first axis counts rows of the shape of x.

    arguments:  x, then x reduced for each family
    sums:       x, then each family's even and odd series, then each polynomial

A complex x has its two parts reduced, and summed, as if they were real numbers.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from dcgemm.backends.series.elementary import CIRCULAR, HYPERBOLIC, NAMED, Family
from dcgemm.core.arrays import Array, DType

Function = str | tuple[complex, ...]
"""A name, or coefficients in rising order, the last of which is not zero unless it is alone."""


@dataclass(frozen=True)
class Expansions:
    functions: tuple[Function, ...]
    working: DType  # of x, the powers and the sums

    def subset(self, numbers: range) -> Self:
        some = self.functions[numbers.start : numbers.stop]
        return self if len(some) == len(self.functions) else type(self)(some, self.working)

    @property
    def real(self) -> DType:
        return np.finfo(self.working).dtype

    @functools.cached_property
    def names(self) -> list[str]:
        return [function for function in self.functions if isinstance(function, str)]

    @functools.cached_property
    def families(self) -> list[Family]:
        used = [NAMED[name].family for name in self.names]
        return [f for f in (CIRCULAR, HYPERBOLIC) if f in used or (used and self.working.kind == "c")]

    @functools.cached_property
    def table(self) -> Array:
        """The coefficients as (polynomials × terms), in a real type if they are all real."""
        given = self._coefficients
        return given.astype(self.working) if given.imag.any() else given.real.astype(self.real)

    @functools.cached_property
    def _coefficients(self) -> Array:
        rows = [function for function in self.functions if not isinstance(function, str)]
        terms = max(2, *map(len, rows)) if rows else 0
        return np.array([row + (0,) * (terms - len(row)) for row in rows], complex).reshape(len(rows), terms)

    @functools.cached_property
    def terms(self) -> int:
        """The number of terms in the longest series."""
        return max(len(table.T) for table in (self.table, *(f.table(self.real) for f in self.families)))

    @property
    def sum_rows(self) -> int:
        return 1 + 2 * len(self.families) + len(self.table)

    @functools.cached_property
    def safe_range(self) -> tuple[float, float]:
        """The range of |x| in which no term overflows, and nothing that underflows would count."""
        limits, sizes = np.finfo(self.real), abs(self._coefficients)
        terms, tiny, eps = sizes.shape[1], 4 * float(limits.tiny), float(limits.eps)
        room = float(limits.max) / (4 * terms) / np.maximum(sizes.max(axis=0)[1:], 1)
        low, high = 0.0, float((room ** (1 / np.arange(1, terms))).min())
        with np.errstate(all="ignore"):
            for row in sizes[sizes.any(axis=1)]:
                # What is lost must stay below a rounding of the first term.
                first, faint = np.flatnonzero(row)[0], np.flatnonzero((row > 0) & (row < tiny))
                allowed = row[first] / row * (eps / terms)
                low = max(low, (tiny / allowed.min()) ** (1 / first))
                high = min(high, (allowed[faint] ** (1 / (faint - first))).min(initial=high))
        return min(low, tiny ** (1 / (terms - 1))), high

    def arguments(self, x: Array) -> Array:
        rows = np.empty((1 + len(self.families), *x.shape), self.working)
        rows[0] = x
        for family, row in zip(self.families, rows[1:], strict=True):
            row.view(self.real)[...] = family.reduced(rows[0].view(self.real))
        return rows

    def finished(self, sums: Array, dtype: DType) -> Array:
        """Compute each function's values from the sums, as one row for each function."""
        x, polynomials = sums[0], sums[len(sums) - len(self.table) :]
        outside = self.out_of_range(x) if len(self.table) else None
        values, rows = np.empty((len(self.functions), *x.shape), dtype), iter(polynomials)
        named = self._named(sums)
        for function, target in zip(self.functions, values, strict=True):
            if isinstance(function, str):
                target[...] = next(named)
                continue
            target[...] = next(rows)
            if outside is not None:
                target[outside] = _horner(function, x[outside])
        return values

    def out_of_range(self, x: Array) -> Array | None:
        """Mark the x outside `safe_range`, which need Horner's rule. None means that there are none."""
        size, (low, high) = abs(x), self.safe_range
        if size.max() <= high and (not low or size.min() >= low):
            return None
        outside: Array = ~(size <= high) | ((size < low) & (size > 0))
        return outside if outside.any() else None

    def _named(self, sums: Array) -> Iterator[Array]:
        x, is_complex = sums[0], self.working.kind == "c"
        a: dict[str, Array] = {}
        b: dict[str, Array] = {}
        for number, family in enumerate(self.families):
            even, odd = sums[1 + 2 * number : 3 + 2 * number]
            a |= family.restored(x.real, even.real, odd.real)
            b |= family.restored(x.imag, even.imag, odd.imag) if is_complex else {}
        for name in self.names:
            named = NAMED[name]
            inside = abs(x.real) <= named.family.limit(self.real)
            if is_complex:
                inside &= abs(x.imag) <= (HYPERBOLIC if named.family.circular else CIRCULAR).limit(self.real)
                values = _joined(*named.of_parts(a, b))
            else:
                values = _joined(a["cos"], a["sin"]) if name == "cis" else a[name]
            if not inside.all():
                values = values.copy()
                values[~inside] = named.library(x[~inside])
            yield values


def _joined(real: Array, imaginary: Array) -> Array:
    values = np.empty(real.shape, np.result_type(real, np.complex64))
    values.real, values.imag = real, imaginary
    return values


def _horner(coefficients: tuple[complex, ...], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule, in double precision."""
    row = np.array(coefficients)
    *rest, last = row if row.imag.any() else row.real
    values = np.full(x.shape, last, np.result_type(x, last))
    for coefficient in reversed(rest):
        values *= x
        values += coefficient
    return values
