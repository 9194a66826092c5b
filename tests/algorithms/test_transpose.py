"""Dense transposition, against NumPy's, bit for bit."""

import json
import math
import time

import dask.array
import numpy as np
import pytest
import xarray
import zarr

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import holds_nothing, started, wait_until
from tests.mishaps import assert_does_not_open, before_writes, cut_off, values_at
from tests.oracle import raises, random, snapshot, stored

MiB = 1 << 20
STAGE, OUTPUT = r"/stages/.*/records/", r"\.dcgemm/\w+/records/"


def assert_transposed(result, values, axes=None):
    result, expected = np.asarray(result), np.transpose(values, axes)
    assert (result.shape, result.dtype.name) == (expected.shape, expected.dtype.name)
    assert result.tobytes() == expected.astype(result.dtype).tobytes()


class Rows:
    """Row chunks to row chunks, in a budget that holds a small part of a band."""

    def __init__(self, folder):
        self.values, self.a = random((1000, 1500)), folder / "a"
        stored(self.a, self.values, chunks=(10, 1500), compressors="auto")

    def transpose(self, out, **options):
        return dcgemm.transpose(
            self.a, out, **{"chunks": (15, 1000), "memory": "8MiB", "threads": 1} | options
        )


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return Rows(tmp_path_factory.mktemp("rows"))


@pytest.mark.parametrize("seed", range(12))
def test_any_axes_types_and_chunks(tmp_path, out, seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(["?", "i1", ">i2", "f2", "u8", ">c8"][seed % 6])
    shape = rng.integers(1, 14, seed % 4 + 1)
    values = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), "u1").view(dtype)[
        ..., 0
    ]
    axes = rng.permutation(len(shape))
    chunks, out_chunks = (tuple(map(int, rng.integers(n // 3 + 1, n + 2))) for n in (shape, shape[axes]))
    stored(tmp_path / "a", values, chunks=chunks, zarr_format=2, order="CF"[seed % 2], fill_value=None)
    np.save(tmp_path / "a.npy", values)
    operand = [tmp_path / "a", tmp_path / "a.npy", values][seed % 5 % 3]
    assert_transposed(dcgemm.transpose(operand, axes=axes - len(shape)), values, axes)
    assert_transposed(dcgemm.transpose(operand, out, axes=axes, chunks=out_chunks), values, axes)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays(shape, out):
    values = random(shape)
    for result in dcgemm.transpose(values), dcgemm.transpose(values, out):
        assert_transposed(result, values)
        assert str(result.report)
        assert "peak memory" in str(result.plan)


def test_conjugation_changes_only_complex_numbers():
    values = random((3, 5))
    assert_transposed(dcgemm.transpose(values, conjugate=True), values.conj())
    assert_transposed(dcgemm.transpose(values.real > 0, conjugate=True), values.real > 0)


@pytest.mark.filterwarnings("ignore:The data type")  # that records are not in the v3 standard yet
def test_records_stay_records_and_views_give_their_values(tmp_path, out):
    records = np.arange(7 * 9 * 2, dtype=">i2").view([("r", ">i2"), ("i", ">i2")]).reshape(7, 9)
    stored(tmp_path / "a", records, chunks=(3, 4), zarr_format=2)
    for result in dcgemm.transpose(tmp_path / "a"), dcgemm.transpose(tmp_path / "a", out, chunks=4):
        assert result.array.dtype == np.dtype([("r", "i2"), ("i", "i2")])
        np.testing.assert_array_equal(result.array[...], records.T)
    with raises(TypeError, "samples"):
        dcgemm.transpose(tmp_path / "a", conjugate=True)
    view = dcgemm.samples(tmp_path / "a", "record")[1:, 2:]
    expected = (records["r"] - 1j * records["i"])[1:, 2:].astype("c8")
    np.testing.assert_array_equal(dcgemm.transpose(view, tmp_path / "view", conjugate=True), expected.T)


def test_rows_become_rows_through_a_stage(rows, out):
    result = rows.transpose(out, conjugate=True)
    assert_transposed(result, rows.values.conj())
    plan, report = json.loads(json.dumps(result.plan.to_dict())), result.report
    assert plan["passes"] == 2
    assert report.bytes_read == plan["bytes_read"] < 2.5 * rows.values.nbytes
    assert report.bytes_written == plan["bytes_written"] < 2.3 * rows.values.nbytes
    assert report.tasks == report.blocks == plan["tasks"]
    assert report.combine_seconds > 0
    assert sorted(path.name for path in out.parent.glob("**/*") if path.parent in (out, out.parent)) == [
        "c",
        "out",
        "zarr.json",
    ]


def test_with_room_for_the_bands_each_chunk_is_read_once(rows, out):
    result = rows.transpose(out, memory="32MiB")
    assert_transposed(result, rows.values)
    assert result.report.bytes_read == result.report.bytes_written == rows.values.nbytes


@pytest.mark.parametrize("writes", [STAGE, OUTPUT], ids=["in the stage", "in the output"])
def test_a_staged_run_resumes_in_either_pass_and_distrusts_a_damaged_stage(rows, out, writes):
    with cut_off(writes, after=3):
        rows.transpose(out)
    assert_does_not_open(out)
    damaged = next(out.glob(".dcgemm/*/stages/*/staged/c/0/0"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    result = rows.transpose(out)
    assert_transposed(result, rows.values)
    assert 0 < result.report.blocks_resumed < result.report.blocks
    planned = result.plan.to_dict()["bytes_written"]
    assert result.report.bytes_written < (0.95 if writes == STAGE else 0.5) * planned
    with before_writes("", pytest.fail):
        assert rows.transpose(out).report.bytes_read == 0
    with raises(FileExistsError, "conjugate was False"):
        rows.transpose(out, conjugate=True)


def test_another_budget_carries_on_from_the_outputs_chunks(rows, out):
    with cut_off(OUTPUT, after=3):
        rows.transpose(out)
    result = rows.transpose(out, memory="7700KiB")
    assert_transposed(result, rows.values)
    assert result.report.blocks_resumed


def test_no_stage_of_an_operand_that_changed_is_resumed(rows, out):
    values = rows.values.copy()
    options = {"memory": "8MiB", "threads": 1, "chunks": (15, 1000)}
    a = stored({}, values, chunks=(10, 1500), compressors=None)
    a[0, 0] = 7
    with before_writes(STAGE, lambda _: a.__setitem__((-1, -1), 9)), raises(RuntimeError, "changed during"):
        dcgemm.transpose(a, out, **options)
    a[-1, -1], values[0, 0] = values[-1, -1], 7
    assert_transposed(dcgemm.transpose(a, out, **options), values)


def test_on_worker_processes(rows, tmp_path):
    with started(2) as client:
        result = rows.transpose(tmp_path / "staged", client=client, threads=None)
        assert (result.report.workers, result.plan.to_dict()["passes"]) == (2, 2)
        assert_transposed(result, rows.values)
        for operand, out in (rows.a, None), (rows.values, tmp_path / "sent"):
            result = dcgemm.transpose(operand, out, client=client)
            assert_transposed(result, rows.values)
            assert result.report.bytes_read == rows.values.nbytes
        result = dcgemm.series(rows.values[:9], ["cos", [0, 1]], client=client).array  # to share the cluster
        np.testing.assert_allclose(result, [np.cos(rows.values[:9]), rows.values[:9]], 1e-5)
        wait_until(lambda: holds_nothing(client))


def test_into_the_callers_array_and_into_shards(tmp_path):
    values = np.arange(24 * 20, dtype="i2").reshape(24, 20)
    target = zarr.create_array(tmp_path / "mine", shape=(20, 24), chunks=(7, 5), dtype="i2")
    dcgemm.transpose(dask.array.from_array(values, (5, 20)), target)
    assert_transposed(target[...], values)
    result = dcgemm.transpose(target, tmp_path / "out", chunks=4, shards=8, compressors="zstd")
    assert_transposed(result, values.T)
    assert result.array.shards == (8, 8)


def test_names_and_coordinates_move_with_their_axes(tmp_path):
    a = xarray.DataArray(random((2, 3, 4)), dims=("time", "antenna", "channel"), coords={"time": [10, 20]})
    dcgemm.transpose(a, tmp_path / "group.zarr/turned", axes=(2, 0, 1))
    turned = xarray.open_zarr(tmp_path / "group.zarr", consolidated=False)["turned"]
    xarray.testing.assert_equal(turned, a.transpose("channel", "time", "antenna"))


def test_absent_chunks_are_fill_values_or_an_error(tmp_path, out):
    a = zarr.create_array(tmp_path / "a", shape=(4, 6), chunks=(2, 3), dtype="c8", fill_value=1 + 2j)
    a[2:, :3] = 5
    result = dcgemm.transpose(a)
    assert_transposed(result, a[...])
    assert result.report.absent_chunks == 3
    with raises(FileNotFoundError, "absent"):
        dcgemm.transpose(a, out, missing="error")


@pytest.mark.parametrize(
    ("keywords", "builtin", "cause"),
    [
        ({"axes": (0,)}, ValueError, "each of a's 2 axes"),
        ({"axes": (1, -1)}, ValueError, "repeated axis"),
        ({"axes": (0, 2)}, ValueError, "out of bounds"),
        ({"axes": (0.5, 1)}, TypeError, "axes"),
        ({"conjugate": "no"}, TypeError, "conjugate"),
        ({"dtype": "complex128"}, TypeError, "keeps the type"),
        ({"verify": True}, ValueError, "verify"),
        ({"memory": "1MiB"}, ValueError, "least that works"),
    ],
)
def test_bad_calls_write_nothing(rows, out, keywords, builtin, cause):
    with raises(builtin, cause):
        rows.transpose(out, **keywords)
    assert not out.exists()


def test_the_output_is_neither_the_operand_nor_of_another_type(rows):
    before = snapshot(rows.a)
    with raises(ValueError, "would destroy"):
        dcgemm.transpose(rows.a, rows.a, overwrite=True)
    assert snapshot(rows.a) == before
    with raises(TypeError, "keeps the type"):
        dcgemm.transpose(np.ones((2, 2), "i8"), zarr.create_array({}, shape=(2, 2), dtype="f4"))


@pytest.mark.parametrize(
    ("n", "chunks", "out_chunks", "passes"),
    [
        (23_170, (1024, 1024), None, 1),
        (23_170, (700, 900), (1000, 1000), 1),
        (23_170, (16, 23_170), (16, 23_170), 2),
        (400_000, (1, 400_000), (1, 400_000), 3),
    ],
)
def test_large_plans_are_quick_and_move_little_more_than_their_passes_must(
    tmp_path, out, n, chunks, out_chunks, passes
):
    a = zarr.create_array(tmp_path / "a", shape=(n, n), chunks=chunks, dtype="c8")
    start = time.process_time()
    plan = dcgemm.transpose(
        a, out, chunks=out_chunks, memory="256MiB", threads=2, dry_run=True
    ).plan.to_dict()
    assert time.process_time() - start < 2
    assert plan["passes"] == passes
    assert plan["bytes_read"] < 1.7 * passes * a.nbytes
    assert plan["peak_memory"] <= 256 * MiB
    assert math.prod(plan["block"]) * 8 > 16 * MiB
    assert not out.exists()


def test_the_command(tmp_path, out, capsys):
    np.save(tmp_path / "a.npy", values := random((2, 3, 4)))
    command = ["transpose", str(tmp_path / "a.npy"), str(out), "--conjugate", "--json", "--axes"]
    assert main([*command, "0,0,1"]) == 2
    assert main([*command, "-1,0,1"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes_written"] == values.nbytes
    assert_transposed(values_at(out), values.conj(), (2, 0, 1))
