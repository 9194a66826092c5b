"""What verification catches, and whether it raises false alarms."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import dcgemm
from benchmarks.harness import Bench, heading, noise, row
from dcgemm.algorithms.verify.boxes import MOST_BOXES

ERROR = 2e-3  # of an element's Σ|a||b|


def _operands(n: int) -> Iterator[tuple[str, Any, Any]]:
    a, b = noise((n, n), "complex64", 1), noise((n, n), "complex64", 2)
    rows, columns, steps = (10 ** np.random.default_rng(3).uniform(-6, 6, (3, n))).astype(np.float32)
    yield "noise", a, b
    yield "rows × 1e±6", a * rows[:, None], b
    yield "columns × 1e±6", a, b * columns
    yield "K × 1e±6 in A, and the inverse in B", a * steps, b / steps[:, None]
    yield "rows, columns and K × 1e±6", a * rows[:, None] * steps, b * columns
    yield "each step of K half the last", a * np.maximum(0.5 ** np.arange(n), 1e-15).astype(np.float32), b
    a[...], b[...] = 0.7 - 0.9j, 1.3 - 1.1j
    yield "constant", a, b
    b[n // 2 :] *= -1
    yield "constant, and cancelling", a, b


def detection(bench: Bench) -> None:
    heading("operands", "false alarms", "caught", "floor")
    n, rng = 8192 // bench.shrink, np.random.default_rng(4)
    for name, a, b in _operands(n):
        result = dcgemm.gemm(a, b, progress=False, device="cpu").array
        right, caught = [dcgemm.verify(a, b, result) for _ in range(bench.repeats)], 0
        for _ in range(bench.repeats):
            # Each alone in its row, and few enough that the verdict names each by itself.
            i, j = rng.choice(n, MOST_BOXES, replace=False), rng.choice(n, MOST_BOXES)
            sizes, kept = (abs(a[i]) * abs(b[:, j].T)).sum(axis=1, dtype=float), result[i, j]
            result[i, j] += ERROR * sizes * np.exp(2j * np.pi * rng.random(MOST_BOXES))
            named = np.zeros(result.shape, bool)
            for block in dcgemm.verify(a, b, result).bad_blocks:
                named[block] = True
            caught += named[i, j].sum()
            result[i, j] = kept
        alarms, floor = sum(not verdict.ok for verdict in right), max(verdict.floor for verdict in right)
        row(name, f"{alarms} of {bench.repeats}", f"{caught} of {bench.repeats * MOST_BOXES}", f"{floor:.1e}")
