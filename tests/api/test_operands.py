"""Shapes, types and storage of operands."""

import pickle
import re
import uuid

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import dcgemm
from tests.oracle import TYPES, apply_op, assert_product, raises, random, snapshot, stored

A, B = random((13, 11), seed=1), random((11, 7), seed=2)
CHUNKS = (4, 3)

# Shapes


def somewhere(values, path, rng):
    """The values in memory, in a .npy file, or in Zarr with chunks at random."""
    match rng.integers(3):
        case 0:
            return values
        case 1:
            np.save(path, values)
            return f"{path}.npy"
    return stored(path, values, chunks=[int(rng.integers(n // 3, n + 1)) + 1 for n in values.shape])


@pytest.mark.parametrize("seed", range(60))
def test_shapes_follow_matmul(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, (op_a, op_b) = rng.choice(TYPES), rng.choice(list("NTCHntch"), 2).tolist()
    m, n, k = rng.choice([0, 1, 2, 7, 17, 33], 3, p=[0.08, 0.17, 0.15, 0.2, 0.2, 0.2])
    batch = rng.choice([0, 1, 2, 3, 5], rng.integers(4), p=[0.04, 0.16, 0.3, 0.3, 0.2])

    def operand(rows, columns, op):
        if rng.random() < 0.2:
            return random((k,), dtype, rng)
        leading = [length if rng.random() < 0.7 else 1 for length in batch[rng.integers(2) :]]
        return apply_op(random((*leading, rows, columns), dtype, rng), op)

    a, b = operand(m, k, op_a), operand(k, n, op_b)
    c = random(np.shape(apply_op(a, op_a) @ apply_op(b, op_b)), dtype, rng)
    keywords = {"alpha": -1.5, "beta": rng.choice([0, 0.5]), "op_a": op_a, "op_b": op_b}
    given = [somewhere(x, tmp_path / name, rng) for x, name in zip((a, b, c), "abc", strict=True)]

    result = dcgemm.gemm(*given[:2], tmp_path / "out" if seed % 2 else None, c=given[2], **keywords)

    assert result.array.dtype == dtype
    assert_product(result, a, b, c=c, **keywords)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "ops"),
    [
        ((301, 703), (703, 259), "NN"),
        ((703, 301), (259, 703), "CT"),
        ((3, 1, 70, 901), (2, 67, 901), "NC"),
        ((2001, 9, 17), (17, 5), "NN"),
        ((5, 40_003), (40_003, 3), "NN"),
        ((701, 903), (903,), "NC"),
        ((903,), (3, 903, 211), "NN"),
        ((200_003,), (200_003,), "CN"),
    ],
    ids=["square", "transposed", "broadcast", "batch", "deep", "matrix-vector", "vector-batch", "dot"],
)
def test_the_least_budget_gives_the_exact_answer(tmp_path, a_shape, b_shape, ops, on_disk):
    """Small integers make every sum exact, so one term lost or repeated at any seam shows."""
    a, b = random(a_shape, seed=1).round(), random(b_shape, seed=2).round()
    product = apply_op(a, ops[0]) @ apply_op(b, ops[1])
    c = random(product.shape, seed=3).round()
    operands = [a, b, None]
    if on_disk:
        for i, x in enumerate((a, b)):
            operands[i] = stored(tmp_path / str(i), x, chunks=[n // 7 + 2 for n in x.shape], compressors=None)
        operands[2] = tmp_path / "out"
    keywords = {"c": c, "alpha": 2j, "beta": 1 - 1j, "op_a": ops[0], "op_b": ops[1], "threads": 2}
    with raises(ValueError, "too small") as caught:
        dcgemm.gemm(*operands, memory=1, **keywords)
    least = int(re.search(r'memory="(\d+)MiB"', str(caught.value))[1])

    result = dcgemm.gemm(*operands, memory=f"{least}MiB", **keywords)

    plan = result.plan.to_dict()
    assert plan["patches"] > 1 or plan["block_depth"] < plan["k"]
    assert plan["peak_memory"] <= least << 20
    assert_array_equal(np.asarray(result), 2j * product + (1 - 1j) * c, strict=True)


def test_many_patches_and_steps_give_the_same_bits_twice():
    a, b = random((600, 1500), seed=1), random((1500, 600), seed=2)
    first, second = (dcgemm.gemm(a, b, memory="11MiB", threads=2) for _ in range(2))
    plan = first.plan.to_dict()
    assert plan["patches"] > 1
    assert plan["block_depth"] < plan["k"]
    assert_product(first, a, b)
    assert first.array.tobytes() == second.array.tobytes()


# Types


@pytest.mark.parametrize(
    ("a_type", "b_type", "keywords", "expected"),
    [
        ("bool", "bool", {}, "float32"),
        ("uint8", "int16", {}, "float32"),
        ("float16", "float16", {}, "float32"),
        ("int32", "float32", {}, "float64"),
        ("uint64", "complex64", {}, "complex128"),
        ("float32", "complex64", {"op_b": "C"}, "complex64"),
        ("complex64", "float64", {}, "complex128"),
        (">f8", ">c8", {}, "complex128"),
        ("float32", "float32", {"alpha": np.complex128(2)}, "float32"),
        ("float32", "float32", {"alpha": 1j}, "complex64"),
        ("float64", "int8", {"c": np.eye(4), "beta": 1j}, "complex128"),
        ("float32", "float32", {"c": np.eye(4), "beta": 1}, "float64"),
        ("float32", "float32", {"c": 1j * np.eye(4), "beta": 0}, "float32"),
        ("complex128", "complex128", {"alpha": 0, "c": np.eye(4, dtype="float32"), "beta": 2}, "float32"),
    ],
)
def test_the_type_comes_from_what_is_read(a_type, b_type, keywords, expected):
    a, b = ((random((4, 4), t) if "c" in t else 9 * abs(random((4, 4)))).astype(t) for t in (a_type, b_type))
    result = dcgemm.gemm(a, b, **keywords)
    assert result.array.dtype == expected
    assert_product(result, a, b, **keywords)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("complex64", "complex128"),
        ("complex128", "complex64"),
        ("float32", "complex64"),
        ("longdouble", "f8"),
    ],
)
def test_dtype_sets_the_arithmetic_and_the_stored_type(tmp_path, given, dtype):
    a = random((9, 9), given)
    result = dcgemm.gemm(a, a, tmp_path / "out", dtype=dtype)
    assert result.array.dtype == dtype
    assert_product(result, a, a)


@pytest.mark.parametrize(
    ("a", "error", "match"),
    [
        (None, TypeError, "a is a"),
        (np.array([["x"]]), TypeError, "not numbers"),
        (np.ma.masked_invalid(A), TypeError, "mask"),
        ([[1, 2], [3]], ValueError, "rectangular"),
        (2.0, ValueError, "alpha"),
        (np.ones((3, 13, 11)), ValueError, "broadcast"),
        ("nowhere.zarr", FileNotFoundError, "a: .*nowhere.zarr"),
        (__file__, ValueError, "neither a Zarr array nor"),
    ],
    ids=["none", "text", "masked", "ragged", "scalar", "batch", "absent", "other file"],
)
def test_an_unusable_operand_is_refused(tmp_path, monkeypatch, a, error, match):
    monkeypatch.chdir(tmp_path)
    with raises(error, match):
        dcgemm.gemm(a, np.stack([B, B]), tmp_path / "out")
    assert not snapshot(tmp_path)


def test_lists_and_results_are_operands():
    assert dcgemm.gemm(dcgemm.gemm([[1, 2], [3, 4]], (1, 1j)), [1, 1]).array == 4 + 6j


# Zarr

V2 = {"zarr_format": 2}
FORMATS = {
    "plain": {"compressors": None},
    "crc32c": {"compressors": Crc32cCodec()},
    "zstd": {"compressors": ZstdCodec()},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "zstd crc32c": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "transposed big-endian": {
        "filters": TransposeCodec(order=(1, 0)),
        "serializer": BytesCodec(endian="big"),
    },
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "sharded": {"shards": (8, 6)},
    "index first": {"shards": {"shape": (8, 6), "index_location": "start"}, "compressors": None},
    "v2 plain": V2 | {"compressors": None},
    "v2 zstd": V2 | {"compressors": numcodecs.Zstd()},
    "v2 blosc Fortran": V2 | {"compressors": numcodecs.Blosc(), "order": "F", "dtype": ">c8"},
    "v2 zlib": V2 | {"compressors": numcodecs.Zlib()},
    "v2 lz4": V2 | {"compressors": numcodecs.LZ4()},
    # The rest are left to Zarr's own pipeline.
    "v2 filtered": V2 | {"filters": numcodecs.Shuffle(4), "compressors": numcodecs.Zstd()},
    "two compressors": {"compressors": [GzipCodec(), ZstdCodec()]},
    "nested shards": {"shards": (8, 6), "serializer": ShardingCodec(chunk_shape=(2, 3)), "compressors": None},
}
UNSHARDED = [name for name, options in FORMATS.items() if "shards" not in options]


def first_chunk(folder, array):
    key = array.metadata.encode_chunk_key((0, 0))
    return key, folder / key


@pytest.mark.parametrize("wrapped", [False, True], ids=["files", "store"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_with_its_absent_chunks(tmp_path, name, wrapped):
    values = A.copy()
    values[:4, 3:6] = values[8:, :6] = 2 - 1j  # one chunk and one whole shard, which Zarr leaves out
    store = WrapperStore(LocalStore(tmp_path)) if wrapped else tmp_path
    a = stored(store, values, chunks=CHUNKS, fill_value=2 - 1j, **FORMATS[name])
    result = dcgemm.gemm(a, B)
    assert_product(result, values, B)
    assert result.report.absent_chunks > 0


@pytest.mark.parametrize("name", ["plain", "v2 zstd", "sharded", "two compressors", "nested shards"])
def test_missing_error_names_the_absent_chunk(tmp_path, name):
    a = stored(tmp_path, A, chunks=CHUNKS, **FORMATS[name])
    assert_product(dcgemm.gemm(a, B, missing="error"), A, B)
    a[:4, :3] = 0
    with raises(FileNotFoundError, f"a: chunk {first_chunk(tmp_path, a)[0]} "):
        dcgemm.gemm(a, B, missing="error")


def test_a_transpose_codec_may_rotate_three_axes(tmp_path):
    values = random((5, 13, 11))
    a = stored(tmp_path, values, chunks=(2, 4, 3), filters=TransposeCodec(order=(2, 0, 1)))
    assert_product(dcgemm.gemm(a, B), values, B)


@pytest.mark.parametrize("name", ["zstd", "blosc"])
def test_a_sound_chunk_may_end_in_any_byte(tmp_path, name):
    values = np.arange(256, dtype="uint8").reshape(256, 1)
    a = stored(tmp_path, values, chunks=(1, 1), **FORMATS[name])
    assert dcgemm.gemm(a, [1]).array.tolist() == list(range(256))


@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "half"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_chunk_cut_short_is_an_error(tmp_path, name, kept):
    key, file = first_chunk(tmp_path, stored(tmp_path, A, chunks=CHUNKS, **FORMATS[name]))
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with raises(ValueError, f"a: chunk {key} .* damaged"):
        dcgemm.gemm(tmp_path, B)


@pytest.mark.parametrize("rows", [2, 8], ids=["short", "long"])
@pytest.mark.parametrize("name", UNSHARDED)
def test_a_valid_chunk_of_the_wrong_size_is_an_error(tmp_path, name, rows):
    key, file = first_chunk(tmp_path / "a", stored(tmp_path / "a", A, chunks=CHUNKS, **FORMATS[name]))
    stored(tmp_path / "other", A[:rows, :3], chunks=(rows, 3), **FORMATS[name])
    (tmp_path / "other" / key).replace(file)
    with raises(ValueError, f"a: chunk {key} .* damaged"):
        dcgemm.gemm(tmp_path / "a", B)


def test_operands_under_a_zero_scalar_are_never_read(tmp_path):
    absent = zarr.create_array(tmp_path, shape=(4, 4), dtype="complex64")
    result = dcgemm.gemm(absent, absent, c=absent, alpha=0, beta=0, missing="error")
    assert_array_equal(result.array, np.zeros((4, 4)))
    assert result.report.bytes_read == 0


@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["bare", "wrapped"])
def test_one_store_in_memory_holds_operands_and_output(wrap):
    store = wrap(MemoryStore())
    a, b = stored(store, A, name="a", chunks=CHUNKS, shards=(8, 6)), stored(store, B, name="b")
    out = zarr.create_array(store, name="ab", shape=(13, 7), chunks=CHUNKS, dtype="complex64")
    dcgemm.gemm(a, b, out)
    assert_product(out[...], A, B)


def test_a_zip_file_is_read(tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        stored(store, A, chunks=CHUNKS)
    with ZipStore(tmp_path / "a.zip", mode="r") as store:
        assert_product(dcgemm.gemm(zarr.open_array(store, mode="r"), B), A, B)


def test_urls_are_read_and_written():
    root = f"memory://{uuid.uuid4().hex}"
    stored(f"{root}/a", A, chunks=CHUNKS, shards=(8, 6))
    stored(f"{root}/b", B, chunks=CHUNKS, **V2)
    dcgemm.gemm(f"{root}/a", f"{root}/b/", f"{root}/out", alpha=2)
    dcgemm.gemm(f"{root}/a", f"{root}/b/", f"{root}/out", chunks=CHUNKS, overwrite=True)
    assert_product(zarr.open_array(f"{root}/out", mode="r")[...], A, B)


@pytest.mark.parametrize("version", [2, 3])
def test_a_path_may_reach_into_a_group_but_not_name_one(tmp_path, version):
    stored(tmp_path, A, name="night/voltages", zarr_format=version)
    b = stored(tmp_path, B, name="night/weights", zarr_format=version)
    assert_product(dcgemm.gemm(tmp_path / "night/voltages", b), A, B)
    with raises(TypeError, "group.*voltages, weights"):
        dcgemm.gemm(tmp_path / "night", b)
    with raises(TypeError, "Name one of its arrays"):
        dcgemm.gemm(zarr.open_group(tmp_path), b)


# NumPy


@pytest.mark.parametrize("mapped", [False, True], ids=["path", "memmap"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<c8", ">c16", ">i2"])
def test_npy_files_are_read_in_any_order(tmp_path, dtype, order, mapped):
    values = (9 * random((3, 13, 11), dtype if "c" in dtype else "float32")).astype(dtype, order)
    np.save(file := tmp_path / "a.npy", values)
    assert_product(dcgemm.gemm(np.load(file, mmap_mode="r") if mapped else file, B), values, B)


@pytest.mark.parametrize("kept", [6, 40, -1])
def test_a_truncated_npy_file_is_refused(tmp_path, kept):
    np.save(file := tmp_path / "a.npy", A)
    file.write_bytes(file.read_bytes()[:kept])
    with raises(ValueError, r"a: .*a\.npy"):
        dcgemm.gemm(file, B, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_unsaved_changes_to_a_memmap_count_and_survive(tmp_path, mode):
    np.save(file := tmp_path / "a.npy", np.zeros_like(A))
    a = np.load(file, mmap_mode=mode)
    a[...] = A
    assert_product(dcgemm.gemm(a[::-2], B), A[::-2], B)
    assert_array_equal(a, A)


VIEWS = {
    "reversed": A[::-1, ::-1],
    "stepped": np.repeat(A, 3, axis=1)[::-2, ::3],
    "Fortran": np.asfortranarray(A),
    "broadcast": np.broadcast_to(A[0], (2, 5, 11)),
    "imaginary part": A.imag,
    "unaligned": np.frombuffer(b"\0" + A.tobytes(), A.dtype, offset=1).reshape(A.shape),
    "field": np.rec.fromarrays([A.real > 0, A])["f1"],
}


@pytest.mark.parametrize("name", VIEWS)
def test_any_strides_will_do(name):
    x = VIEWS[name]
    assert_product(dcgemm.gemm(x, x, op_b="C"), x, x, op_b="C")
    assert_product(dcgemm.gemm(x, np.eye(11, dtype="float32"), c=x, beta=2), x, np.eye(11), c=x, beta=2)


def test_a_sharded_array_of_bytes_is_the_same_array_in_another_process(tmp_path):
    array = stored(tmp_path / "a", np.arange(16, dtype="int8").reshape(4, 4), chunks=(2, 2), shards=(4, 4))
    copy = pickle.loads(pickle.dumps(array))
    assert_product(dcgemm.gemm(copy, copy), array[...], array[...])
