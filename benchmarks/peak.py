"""The FMA peak of several cores at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dcgemm.backends.cpu.peak import burst

_STEPS = 20_000_000  # about 40 ms


def fma_peak(cores: int, dtype: str = "complex64", shrink: int = 1) -> float:
    """Give the flops per second of the best of twenty bursts."""
    burst(1, kind := np.dtype(dtype))
    best = 0.0
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(20):
            start = time.perf_counter()
            flops = sum(pool.map(burst, [_STEPS // shrink] * cores, [kind] * cores))
            best = max(best, flops / (time.perf_counter() - start))
    return best
