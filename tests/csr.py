"""Seeded CSR matrices, ways to store them, and their transposes by another method than dcgemm's."""

import numpy as np
import scipy.sparse
import zarr

from tests.oracle import random

MEMBERS = "data", "indices", "indptr"


def matrix(shape, entries, dtype="complex64", skew=1, seed=0):
    """With unsorted indices, duplicates and explicit zeros. A skew above 1 crowds a few rows and columns."""
    generator = np.random.default_rng(seed)
    rows, columns = (
        generator.permutation(n)[(n * generator.random(entries) ** skew).astype(int)] for n in shape
    )
    data = (random((entries,), "complex128" if np.dtype(dtype).kind == "c" else "float64", seed) * 9).astype(
        dtype
    )
    data[::7] = 0
    indptr = np.cumsum([0, *np.bincount(rows, minlength=shape[0])])
    return scipy.sparse.csr_array((data, columns.astype("int32"), indptr.astype("int32")), shape)


def stored_csr(path, a, chunk=1000, zarr_format=3, attributes=(), compressors="auto", **members):
    """In AnnData's layout. `members` replace the matrix's arrays."""
    encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": a.shape}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=encoding | dict(attributes))
    for name in MEMBERS:
        values = np.asarray(members.get(name, getattr(a, name)))
        group.create_array(name, data=values, chunks=(chunk,), compressors=compressors)
    return path


def members_of(made):
    made = getattr(made, "array", made)
    if scipy.sparse.issparse(made):
        return made.shape, [getattr(made, name) for name in MEMBERS]
    group = made if isinstance(made, zarr.Group) else zarr.open_group(made, mode="r")
    return tuple(group.attrs["shape"]), [group[name][...] for name in MEMBERS]


def loaded(made):
    shape, members = members_of(made)
    return scipy.sparse.csr_array(tuple(members), shape)


def assert_transpose(made, a, conjugate=False):
    """Entry for entry, and bit for bit."""
    shape, (data, indices, indptr) = members_of(made)
    order = np.argsort(a.indices, kind="stable")
    assert shape == a.shape[::-1]
    assert data.dtype == a.dtype
    assert data.tobytes() == (a.data.conj() if conjugate else a.data)[order].tobytes()
    np.testing.assert_array_equal(indices, np.searchsorted(a.indptr, order, "right") - 1)
    np.testing.assert_array_equal(indptr, np.searchsorted(a.indices[order], np.arange(a.shape[1] + 1)))
