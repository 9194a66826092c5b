"""The plan of one pass over a stored triangle."""

import numpy as np
import pytest

import dcgemm
from dcgemm.algorithms.product.plan.remainder import Remainder
from dcgemm.core.region import whole


@pytest.mark.parametrize(("uplo", "share"), [("L", 1 / 4), ("U", 3 / 4)])
def test_resumed_rows_count_by_their_area(out, uplo, share):
    a = np.broadcast_to(np.float32(1), (2048, 2048))
    plan = dcgemm.symm(a, a[0], out, uplo=uplo, dry_run=True).plan
    assert float(Remainder(plan, {whole(plan.problem.shape): (range(1024),)}).share_done) == share
