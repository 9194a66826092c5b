"""Outputs that earlier versions left keep working. These are written out by hand: never update them."""

import json
import os

import numpy as np
import pytest
import zarr

import dcgemm
from tests.mishaps import info, values_at
from tests.oracle import raises, snapshot

A, B = np.array([[1, 2j], [3j, 4]], "complex64"), np.array([[5, 6], [7j, 8]], "complex64")

ARRAY = {
    "zarr_format": 3,
    "node_type": "array",
    "shape": [2, 2],
    "data_type": "complex64",
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 2]}},
    "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
    "fill_value": [0.0, 0.0],
    "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    "attributes": {},
    "dimension_names": ["row", "column"],
}
PRODUCT = "000010c1000000000000c040000080411b26e059", "0000000000002c420000004200009041771d7635"
TWICE = "000090c100000000000040410000004226d0f50f", "000000000000ac42000080420000104288c8f2bb"
GEMM = {
    "format": 1,
    "version": "0.0.1",
    "operation": "gemm",
    "alpha": "1.0",
    "op_a": "N",
    "op_b": "N",
    "dtype": "complex64",
    "method": "4m",
    "missing": "fill",
}


def operand(path, fingerprint):
    return {"path": path and str(path), "shape": [2, 2], "dtype": "complex64", "fingerprint": fingerprint}


def write(folder, files):
    """JSON, or bytes in hexadecimal. Fingerprints depend on the time."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes.fromhex(content) if isinstance(content, str) else json.dumps(content).encode())
        os.utime(path, (1_000_000_000, 1_000_000_000))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def a(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(2, 2), dtype="complex64", compressors=None)
    write(tmp_path / "a", {"c/0/0": "0000803f00000000000000000000004000000000000040400000804000000000"})
    return tmp_path / "a"


@pytest.fixture
def record(a):
    operands = {
        "a": operand(a, "431103034a67c993f17e26157813b17f"),
        "b": operand(None, "e3bffd4e5b02f12a38eec858fea7e350"),
    }
    output = {"into": "a new array", "chunks": [1, 2], "dims": ["row", "column"]}
    return GEMM | {"beta": "0.0", "operands": operands} | output


@pytest.fixture
def marker(record):
    return {
        "format": 1,
        "run": "6769e21c036a67bc",
        "record": record,
        "array": ARRAY,
        "depth": 2,
        "updating": False,
        "copying": False,
    }


def test_an_unfinished_output_of_format_1_resumes(a, out, marker, capsys):
    row = {"format": 1, "region": [[0, 1], [0, 2]], "depth": None, "checksums": ["289b039f981b4589"]}
    partial = {"format": 1, "region": [[1, 2], [0, 2]], "depth": [0, 1], "checksums": ["924238d6bbdd34cf"]}
    files = {
        "c/0/0": PRODUCT[0],
        ".dcgemm/run.json": marker,
        ".dcgemm/6769e21c036a67bc/records/at_0-1_0-2": row,
        ".dcgemm/6769e21c036a67bc/records/at_1-2_0-2_k0-1": partial,
        ".dcgemm/6769e21c036a67bc/sums/at_1-2_0-2_k0-1": "00000000000070410000000000009041af59a7be",
    }
    write(out, files)
    assert info(out, capsys)["progress"] == 0.75
    result = dcgemm.gemm(a, B, out, chunks=(1, 2))
    np.testing.assert_array_equal(values_at(out), A @ B)
    assert result.report.flops_resumed == 0.75 * result.report.flops


def test_a_finished_output_of_format_1_is_recognised(a, out, record):
    sealed = record | {"run": "6769e21c036a67bc", "result": "d72dfd9e5a86f2e3493baf2277dbaa24"}
    write(
        out,
        {"c/0/0": PRODUCT[0], "c/1/0": PRODUCT[1], "zarr.json": ARRAY | {"attributes": {"dcgemm": sealed}}},
    )
    result = dcgemm.gemm(a, B, out, chunks=(1, 2))
    np.testing.assert_array_equal(result, A @ B)
    assert result.report.tasks == 0


@pytest.fixture
def update(out):
    operands = {
        "a": operand(None, "13719882248ba112efa7b2552b0e2c8a"),
        "b": operand(None, "e3bffd4e5b02f12a38eec858fea7e350"),
        "c": operand(out, "d72dfd9e5a86f2e3493baf2277dbaa24"),
    }
    return GEMM | {"beta": "1.0", "run_id": "night 1", "operands": operands, "into": "c"}


def test_a_half_copied_update_of_format_1_is_completed(out, marker, update):
    checksums = ["b6f06b791753f73e", "d5421426579fc6d5"]
    rows = {"format": 1, "region": [[0, 2], [0, 2]], "depth": None, "checksums": checksums}
    files = {
        "zarr.json": ARRAY | {"attributes": {"dcgemm": update | {"unfinished": True}}},
        "c/0/0": TWICE[0],
        "c/1/0": PRODUCT[1],
        ".dcgemm/run.json": marker | {"record": update, "updating": True, "copying": True},
        ".dcgemm/6769e21c036a67bc/records/at_0-2_0-2": rows,
        ".dcgemm/6769e21c036a67bc/staged/c/1/0": TWICE[1],
    }
    write(out, files)
    np.testing.assert_array_equal(dcgemm.gemm(A, B, out, c=out, beta=1, run_id="night 1"), 2 * A @ B)


def test_a_named_update_of_format_1_is_not_applied_again(out, update):
    sealed = update | {
        "run": "a475a1a84aa6ab92",
        "result": "777162bab5a70d04e189554f6b6e341a",
        "applied": {"night 1": "fbf10300d8c5667fc73191e5cd15b0a0"},
    }
    write(
        out, {"c/0/0": TWICE[0], "c/1/0": TWICE[1], "zarr.json": ARRAY | {"attributes": {"dcgemm": sealed}}}
    )
    np.testing.assert_array_equal(dcgemm.gemm(A, B, out, c=out, beta=1, run_id="night 1"), 2 * A @ B)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_journal_of_an_unknown_format_is_left_alone(a, out, marker, overwrite):
    write(out, {".dcgemm/run.json": marker | {"format": 1000}})
    before = snapshot(out)
    with raises(FileExistsError, "format 1000.*newer"):
        dcgemm.gemm(a, B, out, chunks=(1, 2), overwrite=overwrite)
    assert snapshot(out) == before
