"""A new back end needs one registration, and is then chosen by its cost."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.provider import Provider
from dcgemm.backends.reference import ReferenceBackend
from dcgemm.backends.registry import PROVIDERS
from tests.oracle import assert_product, random


@dataclass(frozen=True)
class Claiming(ReferenceBackend):
    rate: float

    @property
    def model(self):
        return replace(super().model, name="newcomer", flop_rate=self.rate, pack_rate=self.rate)


@pytest.mark.parametrize(("rate", "found", "chosen"), [(1e15, 1, True), (1e6, 1, False), (1e15, None, False)])
def test_a_registered_back_end_runs_where_it_can_and_is_the_quickest(monkeypatch, rate, found, chosen):
    provider = Provider("new", "cpu", lambda _: found, lambda request, _: Claiming(request.dtype, rate))
    monkeypatch.setitem(PROVIDERS, "new", provider)
    a = random((500, 3000))  # so that the arithmetic outweighs a job's fixed costs
    for result in (dcgemm.gemm(a, a, op_b="C", threads=2), dcgemm.herk(a, threads=2)):
        assert (result.plan.to_dict()["kernel"] == "newcomer") == chosen
        assert_product(np.asarray(result), a, a, op_b="C")
