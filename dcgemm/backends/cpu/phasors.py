"""exp(2πi·t) for t in turns. Whole and quarter turns come off exactly, in double precision."""

import functools
import math
from typing import Any

import numpy as np
from numba import types

from dcgemm.backends.cpu.jit import Kernel, compile_variant
from dcgemm.core.arrays import Array


def phasors(turns: Array, result: Array, modulus: float = 1) -> Array:
    """Fill `result`. Both are in C order, and `turns` holds doubles."""
    real = np.finfo(result.dtype)
    _kernel(real.bits)(turns.reshape(-1), modulus, result.reshape(-1).view(real.dtype))
    return result


@functools.cache
def _kernel(bits: int) -> Kernel:
    """NumPy has no vector sine for doubles, and would make five passes over singles."""
    real: Any = np.float32 if bits == 32 else np.float64
    last = 10 if bits == 32 else 18  # the Taylor term that is below the rounding error at π/4
    cosines = tuple(real((-1) ** (n // 2) / math.factorial(n)) for n in range(last, -1, -2))
    sines = tuple(real((-1) ** (n // 2) / math.factorial(n)) for n in range(last + 1, 0, -2))

    def phasor(turns: Array, modulus: float, parts: Array) -> None:
        scale, one, two = real(modulus), real(1), real(2)
        for at in range(len(turns)):
            in_quarters = 4 * (turns[at] - np.rint(turns[at]))
            quarters, angle = (
                real(np.rint(in_quarters)),
                real((in_quarters - np.rint(in_quarters)) * (math.pi / 2)),
            )
            cosine, sine = cosines[0], sines[0]
            for term in range(1, last // 2 + 1):
                cosine = cosine * (angle * angle) + cosines[term]
                sine = sine * (angle * angle) + sines[term]
            # The rotation by −2 … 2 quarters, with no branch.
            along, across = scale * (one - abs(quarters)), scale * quarters * (two - abs(quarters))
            parts[2 * at] = cosine * along - sine * angle * across
            parts[2 * at + 1] = cosine * across + sine * angle * along

    given = types.Array(types.float64, 1, "C", readonly=True), types.float64
    return compile_variant(phasor, (bits,), *given, (types.float32 if bits == 32 else types.float64)[::1])
