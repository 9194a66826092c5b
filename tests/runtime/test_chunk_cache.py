"""What an operator keeps on the workers is counted by other jobs, and found again by its own."""

import gc
from collections import Counter

import numpy as np
import pytest

import dcgemm
from dcgemm.algorithms.product.stage import ProductStage
from dcgemm.runtime.memory import Footprint
from dcgemm.runtime.stage import Needs, Stage
from tests.clusters import wait_until
from tests.oracle import stored


@pytest.fixture
def operator(tmp_path):
    stored(tmp_path / "a", np.eye(8), chunks=(4, 4))
    return lambda: dcgemm.operator(tmp_path / "a", memory="64MiB")


def default_budget():
    return dcgemm.gemm(np.eye(2), np.eye(2), dry_run=True).plan.to_dict()["memory"]


def test_other_jobs_leave_room_for_what_an_operator_keeps(operator):
    gc.collect()
    before, made = default_budget(), operator()
    made @ np.ones(8)
    wait_until(lambda: default_budget() <= before - (48 << 20))
    del made
    gc.collect()
    wait_until(lambda: default_budget() >= before)


def test_an_operators_products_share_one_record_of_who_did_what(operator, monkeypatch):
    known, take = [], ProductStage.take

    def noting(stage, worker):
        known.append(list(stage.affinity.values()) == [worker])
        return take(stage, worker)

    monkeypatch.setattr(ProductStage, "take", noting)
    made = operator()
    made @ (made @ np.ones(8))
    assert known == [False, True]


class Numbers(Stage):
    builder = receive = share_of = None

    def __init__(self, affinity):
        super().__init__("count", None, Needs(Footprint(0, 0, 0), {}, 1), range(1, 7), planned=True)
        self.affinity = affinity


def test_work_goes_back_to_its_worker_unless_another_would_stand_idle():
    affinity = {}

    def dealt(workers):
        stage = Numbers(affinity)
        return Counter((worker, stage.take(worker)) for worker in workers)

    first = dealt("xyxxyy")
    assert dealt("yyyxxx") == first
    assert dealt("yyyyxx") - first == {("y", 4): 1}
    assert dealt("xxxyyy") == first
