"""Seeded matrices, ways to store them, and the answer in higher precision."""

import contextlib

import numpy as np
import pytest
import zarr

import dcgemm

TYPES = ["float32", "float64", "complex64", "complex128"]


def random(shape, dtype="complex64", seed=0):
    """Normal deviates. The same arguments give the same values; `seed` may also be a generator."""
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real, dtype)


def stored(store, values, **options):
    """Write `values` to a Zarr array, and return it. The options are those of `zarr.create_array`."""
    values = np.asarray(values)
    array = zarr.create_array(store, shape=values.shape, **{"dtype": values.dtype, **options})
    array[...] = values
    return array


class Sliceable:
    """An array of some other library."""

    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, key):
        return self._values[key]


def snapshot(folder):
    """Everything below a folder: the bytes of each file, and None for each folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


@contextlib.contextmanager
def raises(builtin, match=None):
    """Expect an error that is both a `DcgemmError` and this built-in."""
    with pytest.raises(builtin, match=match) as caught:
        yield caught
    assert isinstance(caught.value, dcgemm.DcgemmError), repr(caught.value)


def abs1(z):
    return np.abs(np.real(z)) + np.abs(np.imag(z))


def apply_op(x, op):
    x = np.swapaxes(x, -1, -2) if op.upper() != "N" and x.ndim > 1 else x
    return x.conj() if op.upper() in "CH" else x


def mirrored(x, lower, conjugate=True, real_diagonal=None):
    """The whole matrix, from one triangle."""
    named = (np.tril if lower else np.triu)(np.ones(x.shape[-2:], bool))
    whole = np.where(named, x, x.conj().mT if conjugate else x.mT)
    real = conjugate if real_diagonal is None else real_diagonal
    return np.where(np.eye(x.shape[-1], dtype=bool) & real, whole.real, whole)


def assert_product(result, a, b, *, c=None, alpha=1, beta=0, op_a="N", op_b="N"):
    """Each element is within the reference BLAS test's bound of alpha·op(A)·op(B) + beta·C."""
    result = np.asarray(result)
    precision = np.finfo(result.dtype)
    wide = np.complex128 if precision.bits == 32 else np.clongdouble
    a, b = apply_op(np.asarray(a, wide), op_a), apply_op(np.asarray(b, wide), op_b)
    if not alpha:
        a, b = np.zeros_like(a), np.zeros_like(b)
    exact, scale = alpha * (a @ b), abs1(alpha) * (abs1(a) @ abs1(b))
    if beta:
        c = np.asarray(c, wide)
        exact, scale = exact + beta * c, scale + abs1(beta) * abs1(c)
    assert result.shape == np.shape(exact), f"shape {result.shape}, expected {np.shape(exact)}"
    wrong = ~(abs1(result - exact) <= 16 * precision.eps * scale)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}"
