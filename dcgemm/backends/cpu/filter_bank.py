"""The loops around the FFT of a polyphase filter bank. A lane is one element of the other axes."""

import functools

import numpy as np
from numba import types

from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.core.arrays import Array, DType

_LEAST_VECTOR = 16  # reals in a row: fewer do not repay a vector loop


@functools.cache
def weigh_kernel(stored: DType, real: DType, taps: int, parts: int) -> Kernel:
    """Compile `out[s, n, lane] = Σₜ window[t, n] · samples[starts[s, lane] + t·length + n, first + lane]`.

    Lanes are given as their real parts. A negative start gives zeros.
    """
    kind = real.type

    def weigh(samples: Array, first: int, starts: Array, window: Array, out: Array) -> None:
        length, width = out.shape[1:]
        for s in range(len(out)):
            if width >= _LEAST_VECTOR and 0 <= starts[s].min() == starts[s].max():
                for n in range(length):
                    target, row = out[s, n], np.uintp(starts[s, 0] + n)
                    for at in range(np.uintp(width)):  # unsigned, or each index would be tested for a minus
                        total, column = kind(0), np.uintp(first * parts) + at
                        for t in range(taps):
                            total += window[t, n] * kind(samples[row + np.uintp(t * length), column])
                        target[at] = total
                continue
            for n in range(length):
                for lane in range(width // parts):
                    start = starts[s, lane]
                    for part in range(parts):
                        total, column = kind(0), np.uintp((first + lane) * parts + part)
                        for t in range(taps if start >= 0 else 0):
                            total += window[t, n] * kind(samples[np.uintp(start + t * length + n), column])
                        out[s, n, np.uintp(lane * parts + part)] = total

    arrays = _dense(stored, 2), types.intp, _dense(np.dtype(np.int64), 2), _dense(real, 2), _dense(real, 3)
    variant = ord(stored.kind), stored.itemsize, real.itemsize, taps, parts
    return compile_variant(weigh, variant, *arrays, fuse=True)


@functools.cache
def rotate_kernel(dtype: DType) -> Kernel:
    """Compile `spectra[s, k, lane] *= phasors[s, lane] · steps[s, lane]ᵏ`, which uses the phasors up."""
    kind = dtype.type

    def rotate(spectra: Array, phasors: Array, steps: Array) -> None:
        for s in range(len(spectra)):
            phasor, step = phasors[s], steps[s]
            for k in range(spectra.shape[1]):
                row = spectra[s, k]
                for lane in range(len(row)):
                    row[lane] *= kind(phasor[lane])
                    phasor[lane] *= step[lane]

    double = _dense(np.dtype(complex), 2)
    return compile_variant(rotate, (dtype.itemsize,), _dense(dtype, 3), double, double, fuse=True)


def _dense(dtype: DType, ndim: int) -> types.Array:
    return strided(dtype, ndim, writable=True).copy(layout="C")
