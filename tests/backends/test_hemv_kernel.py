"""The one-pass kernel of HEMV and SYMV."""

import itertools

import numpy as np
import pytest

from dcgemm.backends.cpu.hemv_kernel import add_both_ways, add_diagonal
from tests.oracle import TYPES, assert_product, random

pytestmark = [pytest.mark.parametrize("dtype", TYPES), pytest.mark.parametrize("conjugate", [False, True])]


def shifted(x, by):
    """A read-only copy that starts `by` bytes into its buffer."""
    return np.frombuffer(bytes(by) + x.tobytes(), x.dtype, offset=by).reshape(x.shape)


STORAGE = {
    "c order": np.ascontiguousarray,
    "fortran order": np.asfortranarray,
    "rows reversed": lambda x: x[::-1].copy()[::-1],
    "every other": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "misaligned": lambda x: shifted(x, 1),
}


def both_ways(piece, x, conjugate, y=None):
    """[[0, P], [Pᵀ, 0]]·x, with the two parts of x and of y as views of one array."""
    y, rows = np.zeros_like(x) if y is None else y.copy(), len(piece)
    add_both_ways(piece, x[:, rows:], x[:, :rows], y[:, :rows], y[:, rows:], conjugate)
    return y


def mirrored(piece, conjugate):
    return piece.conj().T if conjugate else piece.T


@pytest.mark.parametrize("storage", STORAGE)
def test_a_piece_serves_itself_and_its_mirror_image(dtype, conjugate, storage):
    small = itertools.product((0, 1, 4, 7), (0, 1, 16, 37), (1, 8))
    for rows, columns, vectors in [*small, (261, 1043, 1), (1030, 70, 3)]:
        piece = STORAGE[storage](random((rows, columns), dtype))
        x, y = random((2, vectors, rows + columns), dtype, seed=1)
        result = both_ways(piece, x, conjugate, y)
        assert_product(result[:, :rows], x[:, rows:], piece.T, c=y[:, :rows], beta=1)
        assert_product(result[:, rows:], x[:, :rows], mirrored(piece, conjugate).T, c=y[:, rows:], beta=1)


@pytest.mark.parametrize("lower", [False, True])
def test_a_diagonal_piece_uses_one_triangle(dtype, conjugate, lower):
    for n, storage in [*itertools.product((1, 2, 5, 16, 39, 270), STORAGE), (1031, "c order")]:
        piece, (x, y) = random((n, n), dtype), random((2, 2, n), dtype, seed=1)
        triangle, diagonal = np.tril(piece, -1) if lower else np.triu(piece, 1), piece.diagonal()
        full = triangle + mirrored(triangle, conjugate) + np.diag(diagonal.real if conjugate else diagonal)
        piece[np.triu_indices(n, 1) if lower else np.tril_indices(n, -1)] = np.nan
        if conjugate and piece.dtype.kind == "c":
            np.fill_diagonal(piece.imag, np.nan)
        result = y.copy()
        add_diagonal(STORAGE[storage](piece), x, result, lower, conjugate)
        assert_product(result, x, full.T, c=y, beta=1)


def test_the_bits_do_not_depend_on_the_alignment(dtype, conjugate):
    piece, x = random((23, 150), dtype), random((2, 173), dtype, seed=1)
    expected = both_ways(piece, x, conjugate)
    for by in range(65):
        np.testing.assert_array_equal(both_ways(shifted(piece, by), shifted(x, by), conjugate), expected)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(("row", "column"), [(1, 5), (1, 36), (10, 5), (10, 36)])
def test_nan_and_infinity_reach_only_the_elements_that_depend_on_them(dtype, conjugate, poison, row, column):
    piece, x = random((11, 37), dtype), random((3, 48), dtype, seed=1)
    x[0, row] = 0  # zero times infinity counts too
    clean, dependent = both_ways(piece, x, conjugate), np.zeros(x.shape, bool)
    piece[row, column] = x[1, 2] = x[2, 47] = poison
    dependent[:, [row, 11 + column]] = dependent[1, 11:] = dependent[2, :11] = True
    result = both_ways(piece, x, conjugate)
    np.testing.assert_array_equal(~np.isfinite(result), dependent)
    np.testing.assert_array_equal(result[~dependent], clean[~dependent])


@pytest.mark.parametrize("shape", [(40_000, 16), (5, 40_000)])
def test_long_sums_of_equal_terms_stay_accurate(dtype, conjugate, shape):
    value = random((), dtype)
    result = both_ways(np.full(shape, value), np.ones((1, sum(shape)), dtype), conjugate)[0, [0, -1]]
    exact = np.array([value, mirrored(value, conjugate)], np.clongdouble) * shape[::-1]
    assert (abs(result - exact) <= 100 * np.finfo(dtype).eps * abs(exact)).all()


def test_vectors_that_do_not_fit_are_refused(dtype, conjugate):
    piece, x = random((4, 4), dtype), random((2, 8), dtype)
    for y in (x[:, ::2], x[:, :3], x[:1, :4]):
        with pytest.raises(ValueError, match="contiguous, and fit"):
            add_diagonal(piece, x[:, 4:], y, True, conjugate)
