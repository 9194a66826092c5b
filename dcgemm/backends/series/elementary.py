"""The functions that `series` knows by name, in terms of four Taylor series about zero.

A real t is reduced to t = k·period + r. The series give the even and the odd function of r, and the addition
theorems give those of t. Each part of a complex function is a product of two such real ones.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dcgemm.core.arrays import Array, DType

_PERIOD_BITS = 33  # in each part of a period, so that k times the part is exact for k below 2^20


@dataclass(frozen=True)
class Family:
    """A pair of functions that share a range reduction: cos and sin, or cosh and sinh."""

    circular: bool
    period: Fraction

    def limit(self, real: DType) -> float:
        """Give the largest |t| that is reduced."""
        return 1e6 if self.circular else 80 if real == np.float32 else 700

    def table(self, real: DType) -> Array:
        """Give the even and the odd Taylor series, cut where their terms fall below eps/16."""
        radius, sign = float(self.period) / 2, -1 if self.circular else 1
        terms = next(n for n in itertools.count(1) if radius**n / math.factorial(n) < np.finfo(real).eps / 16)
        series = [sign ** (n // 2) / math.factorial(n) for n in range(terms)]
        return np.array([[c * (n % 2 == odd) for n, c in enumerate(series)] for odd in (0, 1)], real)

    def reduced(self, t: Array) -> Array:
        """Compute r in double precision. The period comes off in parts, so r keeps its digits near 0."""
        periods, r = self._periods(t), t.astype(np.float64)
        for part in self._parts[: t.itemsize // 2]:
            r -= periods * part
        return r

    def restored(self, t: Array, even: Array, odd: Array) -> dict[str, Array]:
        """Compute the family's functions of t from the even and the odd function of r."""
        k = self._periods(t).astype(np.int32)
        if self.circular:
            cos, sin = (np.array(turns, t.dtype).take(k & 3) for turns in ([1, 0, -1, 0], [0, 1, 0, -1]))
            return {"cos": cos * even - sin * odd, "sin": sin * even + cos * odd}
        up = np.ldexp(t.dtype.type(0.5), k)
        cosh, sinh = up + 0.25 / up, up - 0.25 / up
        return {
            "cosh": cosh * even + sinh * odd,
            "sinh": sinh * even + cosh * odd,
            "exp": 2 * up * (even + odd),
        }

    def _periods(self, t: Array) -> Array:
        periods: Array = np.rint(np.multiply(t, float(1 / self.period), dtype=np.float64))
        return periods

    @functools.cached_property
    def _parts(self) -> list[float]:
        scales = (2 ** (_PERIOD_BITS * n - 1) for n in range(1, 5))
        rounded = [Fraction(0), *(Fraction(round(self.period * scale), scale) for scale in scales)]
        return [float(finer - coarser) for coarser, finer in itertools.pairwise(rounded)]


CIRCULAR = Family(True, Fraction("1.570796326794896619231321691639751442098584699687553"))  # π/2
HYPERBOLIC = Family(False, Fraction("0.693147180559945309417232121458176568075500134360255"))  # ln 2

Values = Mapping[str, Array]


@dataclass(frozen=True)
class NamedFunction:
    library: Callable[[Array], Array]  # for arguments that are out of range
    family: Family  # of the argument's real part; its imaginary part takes the other
    of_parts: Callable[[Values, Values], tuple[Array, Array]]  # from the real functions of the two


def _cis(z: Array) -> Array:
    rotated = np.empty(z.shape, np.result_type(z, np.complex64))
    rotated.real, rotated.imag = -z.imag, z.real  # 1j times infinity would have a NaN
    values: Array = np.exp(rotated)
    return values


NAMED = {
    "exp": NamedFunction(np.exp, HYPERBOLIC, lambda a, b: (a["exp"] * b["cos"], a["exp"] * b["sin"])),
    "sinh": NamedFunction(np.sinh, HYPERBOLIC, lambda a, b: (a["sinh"] * b["cos"], a["cosh"] * b["sin"])),
    "cosh": NamedFunction(np.cosh, HYPERBOLIC, lambda a, b: (a["cosh"] * b["cos"], a["sinh"] * b["sin"])),
    "sin": NamedFunction(np.sin, CIRCULAR, lambda a, b: (a["sin"] * b["cosh"], a["cos"] * b["sinh"])),
    "cos": NamedFunction(np.cos, CIRCULAR, lambda a, b: (a["cos"] * b["cosh"], -a["sin"] * b["sinh"])),
    "cis": NamedFunction(_cis, CIRCULAR, lambda a, b: (a["cos"] / b["exp"], a["sin"] / b["exp"])),
}
