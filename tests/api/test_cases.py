"""Inputs that have broken other systems."""

import re

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import Crc32cCodec

import dcgemm
from tests.oracle import raises, snapshot, stored

P_PRODUCT = [[60j, -15 + 65j], [15 + 65j, 75j], [30 + 70j, 15 + 85j]]


def p(m, n):
    return np.add.outer(np.arange(1, m + 1), 1j * np.arange(1, n + 1)).astype("complex64")


def full(shape, value=1):
    return np.full(shape, value, "complex64")


def assert_result(result, expected):
    assert_array_equal(np.asarray(result), np.asarray(expected, "complex64"), strict=True)


@pytest.mark.parametrize(
    "storage", [{}, {"zarr_format": 2, "dtype": ">c8", "order": "F"}], ids=["v3", "v2 big-endian Fortran"]
)
def test_chunks_need_not_match(tmp_path, storage):
    stored(tmp_path / "a", p(3, 5), chunks=(2, 2), **storage)
    stored(tmp_path / "b", p(5, 2), chunks=(3, 1))
    assert_result(dcgemm.gemm(tmp_path / "a", tmp_path / "b", tmp_path / "out"), P_PRODUCT)


@pytest.mark.parametrize(("a", "b"), [((2, 1), (3, 2)), ((1,), (3,))])
def test_an_inner_length_of_one_does_not_broadcast(tmp_path, a, b):
    with raises(ValueError, f"{re.escape(str(a))}.*{re.escape(str(b))}"):
        dcgemm.gemm(full(a), full(b), tmp_path / "out")
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("on_disk", [False, True])
def test_two_vectors_give_an_unconjugated_scalar(tmp_path, on_disk):
    a, b = np.array([[1j, 2], [1j, 3]], "complex64")
    assert_result(dcgemm.gemm(a, b, tmp_path / "out" if on_disk else None), 5)


def test_an_empty_sum_is_zero(tmp_path):
    a, b = full((3, 0)), full((0, 2))
    assert_result(dcgemm.gemm(a, b, tmp_path / "zeros"), full((3, 2), 0))
    assert_result(dcgemm.gemm(a, b, tmp_path / "scaled", c=full((3, 2), 1j), beta=2), full((3, 2), 2j))


@pytest.mark.parametrize("version", [2, 3])
def test_absent_chunks_hold_the_fill_value(tmp_path, version):
    a = zarr.create_array(
        tmp_path, shape=(4, 4), chunks=(2, 2), dtype="complex64", fill_value=1 + 2j, zarr_format=version
    )
    a[:2, :2] = 0
    result = dcgemm.gemm(tmp_path, full(4))
    assert_result(result, [2 + 4j, 2 + 4j, 4 + 8j, 4 + 8j])
    assert result.report.absent_chunks == 3


def test_many_chunks_in_one_shard_all_arrive(tmp_path):
    result = dcgemm.gemm(full((16, 16)), full((16, 16), 1j), tmp_path / "out", chunks=(4, 4), shards=(16, 16))
    assert_result(result, full((16, 16), 16j))


@pytest.mark.parametrize(
    "out",
    [
        "d/a",
        "./d/a/",
        "d/../d/a",
        "link",
        "{root}/d/a",
        "file://{root}/d/a",
        "local://{root}/d/a",
        "d/a/c",
        "d",
    ],
)
def test_the_output_may_not_be_an_input_however_it_is_spelled(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    stored(tmp_path / "d/a", p(4, 4), chunks=(2, 2))
    (tmp_path / "link").symlink_to("d/a")
    before = snapshot(tmp_path)
    with raises(ValueError, "inside a"):
        dcgemm.gemm("d/a", "d/a", out.format(root=tmp_path), overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_output_may_not_be_an_input_opened_again(tmp_path, on_disk):
    a = stored(tmp_path if on_disk else {}, p(4, 4))
    with raises(ValueError, "inside a"):
        dcgemm.gemm(a, a, zarr.open_array(a.store, mode="r+"))
    assert_result(a[...], p(4, 4))


def test_somebodys_folder_is_not_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with raises(FileExistsError):
        dcgemm.gemm(p(2, 2), p(2, 2), tmp_path, overwrite=True)
    assert snapshot(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("compressors", "damage"),
    [(None, lambda data: data[:-8]), (Crc32cCodec(), lambda data: bytes([data[0] ^ 1]) + data[1:])],
    ids=["cut short", "wrong checksum"],
)
def test_a_damaged_chunk_is_named_and_no_output_is_finished(tmp_path, compressors, damage):
    b = stored(tmp_path / "b", p(4, 4), chunks=(2, 2), compressors=compressors)
    chunk = tmp_path / "b/c/1/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with raises(ValueError, "b: chunk c/1/0"):
        dcgemm.gemm(p(4, 4), b, tmp_path / "out")
    with pytest.raises(FileNotFoundError):
        zarr.open_array(tmp_path / "out", mode="r")


def test_narrow_integers_do_not_wrap():
    assert dcgemm.gemm(np.full((1, 4), 100, "int8"), np.full((4, 1), 100, "int8")).array.tolist() == [[40000]]


def test_nan_does_not_count_under_a_zero_scalar():
    assert_result(dcgemm.gemm(p(3, 5), p(5, 2), c=full((3, 2), np.nan), beta=0), P_PRODUCT)
    assert_result(dcgemm.gemm(full((3, 5), np.nan), p(5, 2), alpha=0, c=p(3, 2), beta=1), p(3, 2))


@pytest.mark.parametrize("absent", [False, True])
def test_zero_times_infinity_is_nan(tmp_path, absent):
    zero = zarr.create_array(tmp_path, shape=(1, 1), dtype="complex64") if absent else full((1, 1), 0)
    assert np.isnan(dcgemm.gemm(zero, full((1, 2), np.inf)).array).tolist() == [[True, True]]


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_the_elements_that_depend_on_them(value, dtype):
    a, b, c = (np.ones(shape, dtype) for shape in [(13, 7), (7, 19), (13, 19)])
    a[12, 6] = b[0, 3] = c[5, 18] = value
    expected = np.full((13, 19), 8, dtype)
    expected[12] = expected[:, 3] = expected[5, 18] = np.nan
    result = dcgemm.gemm(a, b, c=c, beta=1).array
    assert_array_equal(np.where(np.isfinite(result), result, np.nan), expected)


def test_a_million_chunks_get_a_coarser_plan(tmp_path):
    a = zarr.create_array(tmp_path / "a", shape=(100_000, 100_000), chunks=(100, 100), dtype="complex64")
    plan = dcgemm.gemm(a, a, tmp_path / "out", memory="1GiB", dry_run=True).plan.to_dict()
    assert min(plan["block"]) > 100
    assert plan["block_depth"] > 100
    assert plan["tasks"] < 1000**3 / 100  # a hundredth of the products of chunks
    assert plan["peak_memory"] <= 2**30


def test_a_chunk_larger_than_the_budget_is_refused_with_the_least_budget_that_works(tmp_path):
    def gemm(side, memory, **options):
        a = zarr.create_array(
            tmp_path / "a", shape=(side, side), chunks=(side, side), dtype="complex64", overwrite=True
        )
        return dcgemm.gemm(a, full(side), tmp_path / "out", memory=memory, **options)

    def least(side, memory):
        with raises(ValueError, "a is stored in units of") as caught:
            gemm(side, memory)
        return int(re.search(r'memory="(\d+)MiB"', str(caught.value))[1])

    assert least(16384, "256MiB") > 2048
    assert not (tmp_path / "out").exists()
    enough = least(2048, "16MiB")  # smaller, so that any machine has that much
    assert least(2048, f"{enough - 1}MiB") == enough
    assert gemm(2048, f"{enough}MiB", dry_run=True).plan.to_dict()["peak_memory"] <= enough << 20
