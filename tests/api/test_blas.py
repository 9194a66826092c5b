"""The reference BLAS test, as a covering design: the full cross product would take most of an hour."""

import itertools

import numpy as np
import pytest

import dcgemm
from tests.oracle import TYPES, assert_product, random

SIZES = (0, 1, 2, 3, 5, 9)
OPS = list(itertools.product("NTC", repeat=2))
SCALARS = list(itertools.product((0, 1, 0.7 - 0.9j), (0, 1, 1.3 - 1.1j)))
IGNORED = -1e10 + 1e10j


def framed(values):
    """The same values, with a leading dimension: a view into storage that must be ignored."""
    frame = np.full(np.add(values.shape, 2), IGNORED if values.dtype.kind == "c" else IGNORED.real)
    view = frame.astype(values.dtype)[1:-1, 1:-1]
    view[...] = values
    return view


def check(dtype, sizes, ops, scalars, rng):
    (m, n, k), (op_a, op_b) = sizes, ops
    alpha, beta = scalars if "complex" in dtype else (x.real for x in scalars)
    a = random((m, k) if op_a == "N" else (k, m), dtype, rng)
    b = random((k, n) if op_b == "N" else (n, k), dtype, rng)
    c = random((m, n), dtype, rng)
    for unread in ([] if alpha else [a, b]) + ([] if beta else [c]):
        unread[...] = IGNORED if "complex" in dtype else IGNORED.real
    keywords = {"alpha": alpha, "beta": beta, "op_a": op_a, "op_b": op_b}
    print(sizes, keywords)  # shown if it fails

    given = [framed(x) for x in (a, b, c)]
    result = dcgemm.gemm(*given[:2], c=given[2], dtype=dtype, **keywords).array

    assert result.dtype == dtype
    assert_product(result, a, b, c=c, **keywords)
    assert all(map(np.array_equal, given, (a, b, c))), "an operand was changed"


@pytest.mark.parametrize("m", SIZES)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_size_triple(dtype, m):
    """Each meets one real and one complex type."""
    rng = np.random.default_rng([TYPES.index(dtype), m])
    products = [pair for pair in SCALARS if pair[0]]  # alpha=0 would leave the triple's product untried
    for (i, n), (j, k) in itertools.product(enumerate(SIZES), repeat=2):
        if (i + j + SIZES.index(m) + TYPES.index(dtype)) % 2:
            continue
        check(dtype, (m, n, k), OPS[rng.integers(len(OPS))], products[rng.integers(len(products))], rng)


@pytest.mark.parametrize("ops", OPS, ids="".join)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_op_pair_and_every_scalar_pair(dtype, ops):
    """Each op pair meets each alpha, and each alpha meets each beta under three op pairs."""
    rng = np.random.default_rng([TYPES.index(dtype), OPS.index(ops)])
    for row in range(3):
        scalars = SCALARS[3 * row + (OPS.index(ops) + row) % 3]
        check(dtype, rng.permutation(SIZES[2:])[:3], ops, scalars, rng)
