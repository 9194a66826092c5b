"""exp(2πi·t) for t in turns. Whole and quarter turns come off exactly, in double precision."""

import functools
import math

import numpy as np
from numba import types

from dcgemm.kernels.cpu.jit import Kernel, compile_variant
from dcgemm.spec.arrays import Array, DType


def phasors(turns: Array, dtype: DType, modulus: float = 1) -> Array:
    flat, result = np.ascontiguousarray(turns, np.float64).reshape(-1), np.empty(turns.shape, dtype)
    _kernel(np.finfo(dtype).bits)(flat, modulus, result.reshape(-1).view(np.finfo(dtype).dtype))
    return result


@functools.cache
def _kernel(bits: int) -> Kernel:
    """NumPy has no vector sine for doubles, and would make five passes over singles."""
    last = 10 if bits == 32 else 18  # the Taylor term that is below the rounding error at π/4
    cosines = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(last, -1, -2))
    sines = tuple((-1) ** (n // 2) / math.factorial(n) for n in range(last + 1, 0, -2))

    def phasor(turns: Array, modulus: float, parts: Array) -> None:
        for at in range(len(turns)):
            within_turn = turns[at] - np.rint(turns[at])
            quarters = np.rint(4 * within_turn)
            angle = (within_turn - quarters / 4) * (2 * math.pi)
            cosine = sine = 0.0
            for term in range(last // 2 + 1):
                cosine = cosine * (angle * angle) + cosines[term]
                sine = sine * (angle * angle) + sines[term]
            # The rotation by −2 … 2 quarters, with no branch.
            real, imaginary = modulus * (1 - abs(quarters)), modulus * quarters * (2 - abs(quarters))
            parts[2 * at] = cosine * real - sine * angle * imaginary
            parts[2 * at + 1] = cosine * imaginary + sine * angle * real

    given = types.Array(types.float64, 1, "C", readonly=True), types.float64
    return compile_variant(phasor, (bits,), *given, (types.float32 if bits == 32 else types.float64)[::1])
