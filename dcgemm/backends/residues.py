"""The arithmetic of floating-point products from int8 ones, which the cores and the GPU share.

This is Ozaki scheme II (Ozaki, Uchino and Imamura, arXiv:2504.08009). A pad scales each row by a power of
two, rounds it to integers, and stores their residues. A product multiplies those, plane by plane, and
rebuilds the integer result by the Chinese remainder theorem. docs/accuracy.md derives the guard.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import Array, DType

# Each has a square root j of −1. So x + iy ↦ (x + jy, x − jy) respects products, and a complex product takes
# two real ones for each modulus. Conjugating exchanges the two planes.
_MODULI = 241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101
_COUNTS = {32: 7, 64: 15}  # by the bits of a real part
_HEAD_BITS = 40  # of a constant: sums of its multiples are then exact in double precision

DIGIT_BITS = 14  # a sum of digits times residues is then exact in single precision
LONGEST = 1 << 15  # K of one product: the error grows with its square root
LEAST_SQUARE, GREATEST_SQUARE = 2.0**-900, 2.0**900  # of a row's norm, so that no scale leaves the range
_GRAIN = 32  # steps of the guard's magnitudes in the greatest root mean square that a row can have


@dataclass(frozen=True)
class Residues:
    """The residue system for a type. A block has `parts` planes for each modulus, and then its magnitudes."""

    dtype: DType

    @property
    def moduli(self) -> tuple[int, ...]:
        return _MODULI[: _COUNTS[np.finfo(self.dtype).bits]]

    @property
    def parts(self) -> int:
        return 2 if self.dtype.kind == "c" else 1

    @property
    def planes(self) -> int:
        """Those that hold residues."""
        return self.parts * len(self.moduli)

    @property
    def norm(self) -> float:
        """The greatest 2-norm of a row before it is rounded. Every result then lies within ±P/2."""
        return 0.999 * math.sqrt(math.prod(self.moduli) / 2) - math.sqrt(LONGEST)

    @property
    def digits(self) -> int:
        """Of a rounded part."""
        return math.ceil(math.log2(self.norm) / DIGIT_BITS)

    @functools.cached_property
    def digit_residues(self) -> Array:
        """What a digit adds to x or to jy, as (modulus, part, digit)."""
        found = [
            [
                [_centred(factor << DIGIT_BITS * digit, p) for digit in range(self.digits)]
                for factor in (1, _root(p))
            ]
            for p in self.moduli
        ]
        return np.array(found, np.float32)

    @functools.cached_property
    def weights(self) -> Array:
        """What a residue adds to a part of the result, as (modulus, part, head or tail); and then P itself.

        For complex numbers, the residue is the sum of the two planes for the real part, and their difference
        for the imaginary.
        """
        whole = math.prod(self.moduli)
        grid = 1 << max(whole.bit_length() - _HEAD_BITS, 0)
        found = [
            [_centred(whole // p * pow(whole // p * self.parts * j, -1, p), whole) for j in (1, _root(p))]
            for p in self.moduli
        ]
        return np.array([[(w - w % grid, w % grid) for w in pair] for pair in (*found, [whole] * 2)], float)

    def magnitude_scale(self, depth: int) -> float:
        """Give the factor that turns |re| + |im| of a scaled element into its magnitude, before flooring."""
        return _GRAIN * math.sqrt(depth) / self.norm

    def least_magnitude(self, depth: int, whole_depth: int) -> int:
        """Find the least product of two rows' magnitudes with which their element keeps its error bound.

        Rounding moves each element by at most √½, and a row's moduli add up to at most √K times its norm.
        """
        error = 2 * math.sqrt(depth / 2) * (self.norm + math.sqrt(depth))
        allowed = min(whole_depth, 256) / 2 * float(np.finfo(self.dtype).eps)
        return math.ceil(error / allowed * self.magnitude_scale(depth) ** 2)


def _root(modulus: int) -> int:
    return next(j for j in range(modulus) if j * j % modulus == modulus - 1)


def _centred(value: int, modulus: int) -> int:
    return (value + modulus // 2) % modulus - modulus // 2
