"""What is too large is refused, and nothing is written."""

import re
from functools import partial

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.core.limits import MOST_AXES, MOST_LENGTH
from tests.oracle import assert_product, raises, random, snapshot, stored


def empty(path, shape, chunks=1024, **options):
    chunks = tuple(min(chunks, length) for length in shape)
    return zarr.create_array(path, shape=shape, chunks=chunks, dtype="complex64", compressors=None, **options)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        ((1,) * 33, (1,), {}, "a has 33 axes, and the limit is 32"),
        ((2**40 + 1,), (2**40 + 1,), {}, r"a has shape .* 2\^40 along an axis"),
        ((2**26,), (2**26, 2**25), {}, r"b has shape .* 2\^50 elements"),
        ((2**26, 1), (1, 2**25), {}, r"the result has shape .* 2\^50 elements"),
        ((2**15, 1), (1, 2**15), {"chunks": 2**15}, "out is stored in units .* 4 GiB"),
        ((2**15, 1), (1, 2**15), {"chunks": 2**10, "shards": 2**15}, "out is stored in units .* 4 GiB"),
        ((2049, 1), (1, 2048), {"chunks": 1}, "out would have 4,196,352 chunks"),
        ((2**24, 1), (1, 2**24), {}, "out would have .* chunks"),
        ((2**20, 1), (1, 2**20), {"out": None}, "result .*`out`"),
        ((2**12, 1), (1, 2**12), {"out": None, "memory": "64MiB"}, "result .*`out`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_the_call_is_refused(tmp_path, a, b, options, cause, dry_run):
    a, b = empty(tmp_path / "a", a), empty(tmp_path / "b", b)
    before = snapshot(tmp_path)
    with raises(ValueError, cause):
        dcgemm.gemm(a, b, **{"out": tmp_path / "out", "dry_run": dry_run, **options})
    assert snapshot(tmp_path) == before


def test_an_operands_chunk_is_limited_whatever_the_budget(tmp_path):
    a = empty(tmp_path / "a", (2**15, 2**15), chunks=2**15)
    with raises(ValueError, "a is stored in units .* 4 GiB"):
        dcgemm.gemm(a, a, tmp_path / "out", memory="1TiB")
    assert not (tmp_path / "out").exists()


def test_an_existing_array_with_too_many_chunks_is_left_alone(tmp_path):
    out = empty(tmp_path, (2049, 2048), chunks=1)
    before = snapshot(tmp_path)
    with raises(ValueError, "out would have"):
        dcgemm.gemm(np.ones((2049, 1), "f4"), np.ones((1, 2048), "f4"), out)
    assert snapshot(tmp_path) == before


def test_a_huge_array_in_memory_is_refused_before_it_is_read(tmp_path):
    row = np.broadcast_to(np.complex64(1), (MOST_LENGTH + 1,))
    with raises(ValueError, "along an axis"):
        dcgemm.gemm(row, row, tmp_path / "out")


def test_a_budget_too_small_for_the_check_is_refused_before_the_product(tmp_path):
    a = empty(tmp_path / "a", (512, 64), chunks=64)
    options = {"op_b": "T", "chunks": 128, "memory": "8MiB", "threads": 2}
    dcgemm.gemm(a, a, tmp_path / "out", dry_run=True, **options)  # the product alone fits
    with raises(ValueError, "check of the result does not fit"):
        dcgemm.gemm(a, a, tmp_path / "out", verify=True, **options)
    assert not (tmp_path / "out").exists()


def test_the_most_axes_work(tmp_path):
    a, b = random((2, *(1,) * (MOST_AXES - 3), 3, 4), seed=1), random((4, 2), seed=2)
    assert_product(dcgemm.gemm(a, b, tmp_path / "out", verify=True), a, b)


def test_the_longest_axis_gets_a_plan(tmp_path):
    a = empty(tmp_path / "a", (MOST_LENGTH,), chunks=2**20)
    assert dcgemm.gemm(a, a, tmp_path / "out", dry_run=True).plan.to_dict()["k"] == MOST_LENGTH


def least_budget(call):
    with raises(ValueError, "least that works") as refusal:
        call(memory="1MiB")
    return int(re.search(r'memory="(\d+)MiB"', str(refusal.value))[1]) << 20


@pytest.mark.parametrize("options", [{}, {"method": "3m"}, {"chunks": 128}])
def test_the_least_budget_is_also_enough_for_the_check(tmp_path, options):
    a = stored(tmp_path / "a", random((512, 64)), chunks=(64, 64))
    call = partial(dcgemm.herk, a, tmp_path / "out", verify=True, threads=2, **options)
    assert call(memory=least_budget(call)).report.verification


def test_the_least_budget_does_not_grow_with_an_integration(tmp_path):
    def least(columns):
        b = zarr.create_array(tmp_path / f"b{columns}", shape=(4, columns), chunks=(4, 2**15), dtype="c8")
        powers = {"reduce": "power", "integrate": columns, "dry_run": True, "threads": 2}
        return least_budget(partial(dcgemm.gemm, np.ones((4, 4), "c8"), b, **powers))

    assert least(10**12) <= least(10**8) + (1 << 20) < 32 << 20


def test_an_empty_array_is_not_blamed_for_a_small_budget(tmp_path):
    a = zarr.create_array(tmp_path / "a", shape=(3, 0), chunks=(3, 1), dtype="float32")
    with raises(ValueError, "smallest blocks"):
        dcgemm.herk(a, tmp_path / "out", memory="1MiB")
