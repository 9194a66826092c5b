"""Where results go, what is said about them, and what is refused."""

import json

import numpy as np
import pytest
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B = random((13, 11), seed=1), random((11, 7), seed=2)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def damaged(tmp_path):
    """A, but it fails once the run has begun."""
    array = stored(tmp_path / "damaged", A, chunks=(4, 3))
    (tmp_path / "damaged/c/3/3").write_bytes(b"?")
    return array


def reopened(path):
    return zarr.open_array(path, mode="r")


def codec_names(path):
    return [codec["name"] for codec in json.loads((path / "zarr.json").read_text())["codecs"]]


# New arrays


def test_a_new_output_is_plain_checksummed_zarr_v3(tmp_path):
    result = dcgemm.gemm(A, B, out := tmp_path / "new/folders/out.zarr")
    assert isinstance(result.array, zarr.Array)
    assert_product(reopened(out)[...], A, B)
    assert codec_names(out) == ["bytes", "crc32c"]
    assert sorted(path.name for path in out.iterdir()) == ["c", "zarr.json"]


@pytest.mark.parametrize("shards", [None, (8, 6)])
def test_chunks_of_zeros_are_written_too(out, shards):
    dcgemm.gemm(0 * A, B, out, chunks=(4, 3), shards=shards)
    assert not dcgemm.gemm(out, B, op_b="T", missing="error").array.any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"chunks": (4, 3)}, {"chunks": (4, 3), "shards": None}),
        ({"chunks": 5}, {"chunks": (5, 5)}),
        ({"chunks": (100, 1)}, {"chunks": (100, 1)}),
        ({"shards": (10, 6)}, {"shards": (10, 6)}),
        ({"chunks": (2, 3), "shards": (4, 6), "compressors": "zstd"}, {"chunks": (2, 3), "shards": (4, 6)}),
    ],
    ids=str,
)
def test_chunks_and_shards_are_as_asked(out, options, expected):
    dcgemm.gemm(A, B, out, **options)
    array = reopened(out)
    assert {name: getattr(array, name) for name in expected} == expected
    assert_product(array[...], A, B)


@pytest.mark.parametrize(
    ("compressors", "name"),
    [
        ("zstd", "zstd"),
        ("blosc", "blosc"),
        ("gzip", "gzip"),
        (ZstdCodec(level=9), "zstd"),
        ([ZstdCodec(), Crc32cCodec()], "zstd"),
    ],
)
def test_a_compressed_output_keeps_one_checksum(out, compressors, name):
    assert_product(dcgemm.gemm(A, B, out, chunks=4, compressors=compressors), A, B)
    assert codec_names(out) == ["bytes", name, "crc32c"]


def test_dims_and_attrs_are_stored(out):
    dcgemm.gemm(A, B, out, dims=["beam", "time"], attrs={"units": "Jy", "band": [30, 80]})
    array = reopened(out)
    assert array.metadata.dimension_names == ("beam", "time")
    assert (array.attrs["units"], array.attrs["band"]) == ("Jy", [30, 80])


def test_the_output_says_how_it_was_made(tmp_path, out):
    stored(tmp_path / "a", A)
    dcgemm.gemm(tmp_path / "a", A, out, alpha=0.7 - 0.9j, op_b="h")
    record = reopened(out).attrs["dcgemm"]
    assert (record["operation"], record["version"]) == ("gemm", dcgemm.__version__)
    assert (complex(record["alpha"]), complex(record["beta"])) == (0.7 - 0.9j, 0)
    assert (record["op_a"], record["op_b"]) == ("N", "C")
    assert (record["format"], record["dtype"], record["method"]) == (1, "complex64", "auto")
    a, b = record["operands"]["a"], record["operands"]["b"]
    assert (a["path"], a["shape"], a["dtype"]) == (str(tmp_path / "a"), [13, 11], "complex64")
    assert (b["path"], b["shape"], b["dtype"]) == (None, [13, 11], "complex64")


# Existing arrays


@pytest.mark.parametrize(
    "storage",
    [
        {"compressors": None},
        {"shards": (8, 6), "fill_value": np.nan},
        {"dtype": "complex128", "compressors": None},
        {"zarr_format": 2, "dtype": ">c8", "order": "F"},
        {"zarr_format": 2, "order": "F", "compressors": None},
        {"name": "in/a/group"},
    ],
    ids=str,
)
def test_an_existing_array_is_filled_and_keeps_its_attributes(out, storage):
    array = stored(out, random((13, 7)), chunks=(4, 3), attributes={"units": "Jy"}, **storage)
    assert dcgemm.gemm(A, B, array).array is array
    again = reopened(out / array.path)
    assert_product(again[...].astype("complex64"), A, B)
    assert again.attrs["units"] == "Jy"
    assert not [name for name in snapshot(out) if ".dcgemm" in name]


@pytest.mark.parametrize(
    ("values", "mode", "options", "error"),
    [
        (random((7, 13)), "r+", {}, ValueError),
        (random((13, 7)), "r", {}, ValueError),
        (random((13, 7)), "r+", {"chunks": 2}, ValueError),
        (random((13, 7)), "r+", {"dtype": "complex128"}, TypeError),
        (random((13, 7), "float64"), "r+", {}, TypeError),
    ],
    ids=["shape", "read-only", "chunks", "dtype", "real"],
)
def test_an_unsuitable_existing_array_is_left_alone(out, values, mode, options, error):
    stored(out, values)
    before = snapshot(out)
    with raises(error, "out"):
        dcgemm.gemm(A, B, zarr.open_array(out, mode=mode), **options)
    assert snapshot(out) == before


# Groups and overwriting


def test_groups_are_made_around_an_output(out):
    dcgemm.gemm(A, B, out / "night/vis")
    assert_product(zarr.open_group(out, mode="r")["night"]["vis"][...], A, B)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_output_joins_a_consolidated_group_beside_its_operand(out):
    zarr.create_group(out, attributes={"station": "RS509"})
    a = stored(out, A, name="a")
    zarr.consolidate_metadata(out)
    dcgemm.gemm(a, B, out / "ab")
    group = zarr.open_consolidated(out, mode="r")
    assert group.attrs["station"] == "RS509"
    assert_product(group["ab"][...], group["a"][...], B)


@pytest.mark.parametrize("storage", [{}, {"zarr_format": 2}, {"shards": (2, 2, 2)}], ids=str)
def test_overwrite_replaces_an_array_and_spares_other_files(tmp_path, out, storage):
    stored(out, random((3, 3, 3)), chunks=(1, 1, 1), **storage)
    (out / "plots").mkdir()
    mine = {"notes.txt": b"mine", "plots/0": b"too", "c.txt": b"and this"}
    for name, data in mine.items():
        (out / name).write_bytes(data)
    before = snapshot(out)
    with raises(FileExistsError, "overwrite=True"):
        dcgemm.gemm(A, B, out)
    assert snapshot(out) == before

    dcgemm.gemm(A, B, out, overwrite=True)

    dcgemm.gemm(A, B, tmp_path / "fresh")
    replaced, fresh = snapshot(out), snapshot(tmp_path / "fresh")
    assert reopened(out).shape == (13, 7)
    del replaced["zarr.json"], fresh["zarr.json"]  # each names its own run
    assert replaced == fresh | mine | {"plots": None}


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("file", FileExistsError),
        ("file/below", FileExistsError),
        ("group", FileExistsError),
        ("group/array/below", FileExistsError),
        ("v2", FileExistsError),
        ("v2/invisible", ValueError),
    ],
)
def test_overwrite_never_harms_a_file_or_a_group(tmp_path, path, error):
    (tmp_path / "file").write_text("mine")
    stored(tmp_path / "group", A, name="array")
    zarr.create_group(tmp_path / "v2", zarr_format=2)
    before = snapshot(tmp_path)
    with raises(error, "out: "):
        dcgemm.gemm(A, B, tmp_path / path, overwrite=True)
    assert snapshot(tmp_path) == before


# Failed runs


@pytest.mark.parametrize("replacing", [False, True])
def test_a_failed_run_leaves_nothing_that_opens_and_can_be_run_again(out, damaged, replacing):
    if replacing:
        stored(out, random((13, 7)))
    with raises(ValueError, "damaged"):
        dcgemm.gemm(damaged, B, out, overwrite=True)
    with pytest.raises(FileNotFoundError):
        reopened(out)
    with raises(ValueError, "never finished"):
        dcgemm.gemm(out, B.T)
    with raises(FileExistsError, "unfinished"):
        dcgemm.gemm(A, B, out)
    assert_product(dcgemm.gemm(A, B, out, overwrite=True), A, B)


def test_an_existing_array_is_no_operand_after_a_failed_run(out, damaged):
    array = stored(out, random((13, 7)))
    with raises(ValueError, "damaged"):
        dcgemm.gemm(damaged, B, array)
    with raises(ValueError, "never finished"):
        dcgemm.gemm(out, B.T)
    dcgemm.gemm(A, B, array, overwrite=True)
    assert_product(dcgemm.gemm(out, np.eye(7, dtype="float32")), A, B)


class FullDisk(WrapperStore):
    async def set(self, key, value):
        if key.startswith("c/"):
            raise OSError(28, "No space left on device")
        await super().set(key, value)


@pytest.mark.parametrize("compressors", [None, "auto"])
def test_a_full_disk_is_reported(out, compressors):
    store = FullDisk(LocalStore(out))
    array = zarr.create_array(store, shape=(13, 7), dtype="complex64", compressors=compressors)
    with raises(OSError, "out: .*No space left"):
        dcgemm.gemm(A, B, array)


# Plans, reports and progress


@pytest.mark.parametrize("target", ["new", "group.zarr/new", "old", "array", None])
def test_a_dry_run_plans_and_writes_nothing(tmp_path, target):
    old = stored(tmp_path / "old", random((13, 7)))
    before = snapshot(tmp_path)
    out = old if target == "array" else target and tmp_path / target
    result = dcgemm.gemm(A, B, out, overwrite=True, dry_run=True)
    assert snapshot(tmp_path) == before
    plan = json.loads(json.dumps(result.plan.to_dict(), allow_nan=False))
    assert plan.keys() >= {"tasks", "peak_memory", "bytes_read", "occupancy"}
    assert "peak memory" in str(result.plan)
    with raises(ValueError, "dry run"):
        np.asarray(result)


def test_the_report_counts_what_happened(tmp_path, out):
    a, b = (stored(tmp_path / name, random((32, 32)), chunks=(8, 8)) for name in "ab")
    result = dcgemm.gemm(a, b, out, chunks=16)
    report, plan = json.loads(json.dumps(result.report.to_dict(), allow_nan=False)), result.plan.to_dict()
    assert report["flops"] == 8 * 32**3
    assert report["bytes_read"] == plan["bytes_read"] == a.nbytes + b.nbytes
    assert report["bytes_written"] == result.array.nbytes
    assert (report["blocks"], report["blocks_resumed"], report["absent_chunks"]) == (plan["blocks"], 0, 0)
    assert 0 < report["occupancy"] <= 1
    assert report.keys() >= {"seconds", "pad_seconds", "product_seconds", "combine_seconds"}


@pytest.mark.parametrize("shards", [None, (128, 64)])
def test_the_report_counts_each_absent_chunk_once_however_often_it_is_read(tmp_path, out, shards):
    def sparse(name, shape):
        array = zarr.create_array(
            tmp_path / name, shape=shape, chunks=(64, 64), shards=shards, dtype="complex64", compressors=None
        )
        array[:64, :64] = 1
        return array

    a, b, c = sparse("a", (512, 64)), sparse("b", (512, 64)), sparse("c", (512, 512))
    result = dcgemm.gemm(a, b, out, c=c, beta=1, op_b="T", chunks=96, memory="9MiB", threads=2)
    assert result.plan.to_dict()["patches"] > 2
    assert result.report.absent_chunks == 7 + 7 + 63
    assert "77 absent chunks" in str(result.report)


@pytest.mark.parametrize(
    ("storage", "guarded"),
    [
        ({"compressors": None}, False),
        ({"compressors": ZstdCodec()}, False),
        ({"compressors": None, "chunks": (4, 4), "shards": (8, 8)}, False),  # only its index has one
        ({"zarr_format": 2, "compressors": None}, False),
        ({"compressors": Crc32cCodec()}, True),
        ({"compressors": ZstdCodec(checksum=True)}, True),
        ({"compressors": Crc32cCodec(), "chunks": (4, 4), "shards": (8, 8)}, True),
        ({"zarr_format": 2, "compressors": {"id": "zlib"}}, True),
    ],
)
def test_the_report_names_operands_without_checksums(tmp_path, storage, guarded):
    report = dcgemm.gemm(A, stored(tmp_path, B, **storage)).report
    assert report.to_dict()["without_checksums"] == ([] if guarded else ["b"])
    assert ("no checksums in b" in str(report)) != guarded


def test_a_npy_file_has_no_checksums_but_counts_only_if_it_is_read(tmp_path):
    np.save(c := tmp_path / "c.npy", A @ B)
    assert dcgemm.gemm(A, B, c=c, beta=1).report.without_checksums == ("c",)
    assert dcgemm.gemm(A, B, c=c, beta=0).report.without_checksums == ()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_product_has_a_report_and_a_plan(out, shape):
    result = dcgemm.gemm(random(shape), random(shape), out, op_b="T", progress=True)
    assert result.report.flops == result.plan.to_dict()["flops"] == 0
    assert "occupancy" in repr(result)
    assert "tasks" in str(result.plan)


@pytest.mark.parametrize("progress", [True, False, None])
def test_off_a_terminal_progress_shows_only_when_asked(capsys, progress):
    dcgemm.gemm(A, B, progress=progress)
    printed = capsys.readouterr()
    assert not printed.out
    assert [word in printed.err for word in ("100%", "FLOP/s", "left")] == [bool(progress)] * 3


# Mistakes


@pytest.mark.parametrize(
    ("keywords", "error", "match"),
    [
        ({"memroy": "1GiB"}, TypeError, "did you mean 'memory'"),
        ({"memory": "lots"}, ValueError, "memory"),
        ({"memory": "2 pints"}, ValueError, "memory"),
        ({"memory": -1}, ValueError, "memory"),
        ({"memory": "1KiB"}, ValueError, "least that works"),
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": 1.5}, TypeError, "threads"),
        ({"client": 3.5}, TypeError, "client"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"method": "2m"}, ValueError, "expected 'auto' or '4m' or '3m' or 'residues'"),
        ({"verify": "yes"}, TypeError, "verify"),
        ({"run_id": 1.5}, TypeError, "run_id"),
        ({"run_id": " "}, ValueError, "run_id"),
        ({"missing": "skip"}, ValueError, "'fill' or 'error'"),
        ({"overwrite": "no"}, TypeError, "overwrite"),
        ({"storage_options": 1}, TypeError, "storage_options"),
        ({"op_a": "X"}, ValueError, "op_a"),
        ({"op_b": "T"}, ValueError, "inner lengths"),
        ({"alpha": "2"}, TypeError, "alpha"),
        ({"alpha": [1, 2]}, TypeError, "alpha"),
        ({"beta": 1}, ValueError, "no c"),
        ({"c": random((13, 7))}, ValueError, "without beta"),
        ({"c": random((7,)), "beta": 1}, ValueError, "c has shape"),
        ({"dtype": "float64"}, TypeError, "imaginary"),
        ({"dtype": "int32"}, TypeError, "not supported"),
        ({"dtype": "nonsense"}, TypeError, "dtype"),
        ({"chunks": (0, 2)}, ValueError, "chunks"),
        ({"chunks": (2, 2, 2)}, ValueError, "chunks"),
        ({"chunks": 3, "shards": 4}, ValueError, "shards"),
        ({"compressors": "rar"}, ValueError, "compressors"),
        ({"compressors": 5}, ValueError, "compressors"),
        ({"dims": ["x"]}, ValueError, "dims"),
        ({"dims": ["x", "x"]}, ValueError, "dims"),
        ({"attrs": {"gain": 1j}}, TypeError, "attrs"),
        ({"attrs": {"dcgemm": 1}}, ValueError, "reserved"),
        ({"out": ""}, ValueError, "empty"),
        ({"out": np.empty((13, 7))}, TypeError, "out must be"),
        ({"out": None, "chunks": 2}, ValueError, "needs a path"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_a_mistake_is_named_before_anything_is_touched(tmp_path, out, keywords, error, match):
    stored(out, A)
    before = snapshot(tmp_path)
    with raises(error, match):
        dcgemm.gemm(A, B, **{"out": out, "overwrite": True, **keywords})
    assert snapshot(tmp_path) == before


def test_a_handle_of_an_array_that_was_replaced_is_refused(tmp_path):
    values, eye = np.arange(16.0).reshape(4, 4), np.eye(4)
    old = dcgemm.gemm(values, eye, tmp_path / "out", chunks=(2, 4))
    dcgemm.gemm(values, eye, tmp_path / "out", chunks=(4, 2), overwrite=True)
    with raises(ValueError, "a: .* Open it again"):
        dcgemm.gemm(old, eye)
    with raises(ValueError, "out: .* Open it again"):
        dcgemm.gemm(eye, eye, old.array)


def test_what_would_silently_mean_something_else_is_refused(tmp_path):
    with raises(ValueError, "not a .npy"):
        dcgemm.gemm([1], [1], tmp_path / "out.npy")
    with raises(ValueError, "alpha is too large for float32"):
        dcgemm.gemm([1], [1], alpha=1e39, dtype="float32")
