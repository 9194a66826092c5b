"""`memory=` bounds what a sparse operation adds to the resident memory of a warmed-up process."""

import numpy as np

from tests.csr import matrix, stored_csr
from tests.mishaps import values_at
from tests.oracle import random, stored
from tests.runtime.test_budgets import assert_within_budgets
from tests.runtime.test_memory import MiB, pytestmark  # noqa: F401

WARM_UP = """
import scipy.sparse
small = scipy.sparse.csr_array(np.ones((9, 9), "complex128"))
dcgemm.gemm(dcgemm.transpose(small, "warm", threads=2), small.toarray(), "warm product", threads=2)
"""


def test_a_matrix_four_times_the_budget(tmp_path):
    a = matrix((200_000, 200_000), 2_600_000, "complex128")
    nbytes = a.data.nbytes + a.indices.nbytes + a.indptr.nbytes
    stored_csr(tmp_path / "a", a, chunk=1 << 14, compressors=None)
    stored(tmp_path / "x", x := random((200_000, 4), "complex128"), chunks=(4096, 4), compressors=None)
    calls = {
        "transpose('a', 't'": nbytes // 4,
        "transpose('a'": nbytes + 14 * MiB,
        "gemm('t', 'x', 'z', op_a='T'": 20 * MiB,
    }
    assert_within_budgets(tmp_path, WARM_UP, calls)
    np.testing.assert_allclose(values_at(tmp_path / "z"), a @ x, atol=1e-8)
