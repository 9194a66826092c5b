import dataclasses
import json
import re
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import zarr

from dcgemm.cli.main import main
from dcgemm.core.options import Options
from tests.mishaps import METADATA, before_writes, messages

A = (np.arange(12).reshape(3, 4) + 1j).astype("complex64")
B = (np.arange(8).reshape(2, 4) * 1j - 1).astype("complex64")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a.zarr and b.npy. Returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    zarr.create_array("a.zarr", data=A, chunks=(2, 3))
    np.save("b.npy", B)

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_gemm_takes_each_keyword_as_a_flag(run):
    np.save("c.npy", np.ones((3, 2), "float32"))
    status, out, _ = run(
        "gemm a.zarr b.npy g.zarr/x --op-b c --alpha -0.7-0.9j --c c.npy --beta -2 --memory 64MiB "
        "--threads 2 "
        '--chunks 1,2 --shards 2 --compressors zstd --dims u,v --attrs {"band":3} --dtype complex128 --json'
    )
    result = zarr.open_array("g.zarr/x")
    assert (status, json.loads(out)["flops"]) == (0, 8 * 3 * 2 * 4)
    np.testing.assert_allclose(result[...], (-0.7 - 0.9j) * (A @ B.conj().T).astype(complex) - 2, rtol=1e-14)
    assert (result.chunks, result.shards, result.attrs["band"]) == ((1, 2), (2, 2), 3)
    assert result.metadata.dimension_names == ("u", "v")


def test_every_option_has_a_flag(run):
    _, out, _ = run("gemm --help")
    flags = [
        f"--{f.name.replace('_', '-')}".replace("client", "scheduler") for f in dataclasses.fields(Options)
    ]
    assert [flag for flag in flags if flag not in out] == []


def test_help_imports_nothing_heavy():
    code = "import sys, dcgemm.cli.main as m; m.build_parser(); print(*sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"dask", "numba", "numpy", "zarr"}.isdisjoint(loaded.split())


def test_a_dry_run_prints_the_plan(run, tmp_path):
    assert "peak memory" in run("gemm a.zarr b.npy out --op-b T --dry-run")[1]
    plan = json.loads(run("gemm a.zarr b.npy out --op-b T --dry-run --json")[1])
    assert plan.keys() >= {"tasks", "peak_memory", "bytes_read", "occupancy"}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("gemm a.zarr b.npy out", "inner lengths 4 and 2"),
        ("gemm a.zarr none.zarr out", "none.zarr"),
        ("gemm a.zarr b.npy a.zarr --op-b T --overwrite", "destroy"),
        ("gemm a.zarr b.npy out --op-b T --memory lots", "memory='lots'"),
        ("gemm a.zarr b.npy out --op-b T --alpha 1,5", "0.7-0.9j"),
        ("gemm a.zarr b.npy out --op-b T --device tpu", "device='tpu'"),
        ("gemm a.zarr b.npy out --op-b T --attrs {band}", "attrs"),
        ("info none.zarr", "none.zarr"),
        ("convert none.npy out", "none.npy"),
        ("convert b.npy out --dtype float32", "states its own type"),
        ("convert b.npy a.zarr", "--overwrite"),
        ("convert a.zarr/zarr.json out", "--dtype and --shape"),
        ("convert a.zarr/zarr.json out --dtype c8 --shape 1000 1000", "8,000,000"),
        ("convert a.zarr/zarr.json out --dtype fancy --shape 3", "not a NumPy type"),
        ("plan --shape 9 9 9 --memory 1kB", "least that works"),
        ("plan --shape 9 9 9 --memory 1GB --dtype int8", "int8"),
    ],
)
def test_bad_input_exits_with_2_and_the_cause(run, tmp_path, command, cause):
    status, out, errors = run(command)
    assert (status, out) == (2, "")
    assert cause in errors
    assert not (tmp_path / "out").exists()
    np.testing.assert_array_equal(zarr.open_array("a.zarr"), A)


def test_a_failed_run_exits_with_1_and_no_traceback(run, tmp_path):
    (tmp_path / "a.zarr/c/1/0").write_bytes(b"cut")
    command = [sys.executable, "-m", "dcgemm", "gemm", "a.zarr", "b.npy", "out", "--op-b", "T", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "")
    [message] = messages(ended.stderr)
    assert "a: chunk c/1/0" in message
    assert json.loads(run("info out --json")[1])["finished"] is False


def test_info_says_how_an_array_was_made(run, tmp_path):
    run("gemm a.zarr b.npy out --op-b H --alpha 2j")
    facts = json.loads(run("info out --json")[1])
    assert (facts["shape"], facts["dtype"], facts["chunks"], facts["finished"]) == (
        [3, 2],
        "complex64",
        [3, 2],
        True,
    )
    assert (facts["made"]["op_b"], facts["made"]["alpha"]) == ("C", "2j")
    assert str(tmp_path / "a.zarr") in run("info out")[1]
    assert "(2, 4)" in run("info b.npy")[1]


def test_info_shows_progress_and_the_same_command_carries_on(run):
    command = "gemm a.zarr b.npy out --op-b T --chunks 1,2"
    with before_writes(METADATA, mock.Mock(side_effect=KeyboardInterrupt)):
        assert run(command)[0] == 130
    shown = run("info out")[1]
    assert re.search(r"^finished +False\nprogress +100%$", shown, re.MULTILINE)
    assert run(f"{command} --alpha 2")[0] == 2
    for _ in range(2):
        status, out, _ = run(command)
        assert (status, "100% was done already" in out) == (0, True)
    assert "\nprogress" not in run("info out")[1]
    np.testing.assert_array_equal(zarr.open_array("out"), A @ B.T)


def test_a_named_update_is_applied_once(run):
    zarr.create_array("sum", data=np.ones((3, 2), "complex64"))
    for night in "121":
        assert run(f"gemm a.zarr b.npy sum --op-b T --c sum --beta 1 --run-id {night}")[0] == 0
    np.testing.assert_array_equal(zarr.open_array("sum"), 1 + 2 * A @ B.T)


def test_info_does_not_pass_control_characters_to_the_terminal(run):
    zarr.create_array("odd.zarr", shape=(1,), dtype="f4", dimension_names=["\x1b[2J"])
    out = run("info odd.zarr")[1]
    assert "[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<c8", ">c16", "i1"])
def test_convert_keeps_every_value(run, tmp_path, dtype, order):
    values = np.asarray(np.random.default_rng(0).integers(-99, 99, (3, 70, 50)), dtype, order=order)
    np.save("x.npy", values)
    (tmp_path / "x.dat").write_bytes(b"header" + values.tobytes(order))
    raw = f"--dtype {dtype} --shape -1,70,50 --offset 6 --order {order}"
    assert run("convert x.npy npy.zarr")[0] == run(f"convert x.dat raw.zarr {raw} --chunks 2,32,32")[0] == 0
    for path in ("npy.zarr", "raw.zarr"):
        assert zarr.open_array(path).dtype == values.dtype.newbyteorder("=")
        np.testing.assert_array_equal(zarr.open_array(path), values)


def test_convert_reads_a_station_file(run, shared_data):
    path = shared_data / "lofar/20170621_072634_sb350_xst.dat"
    assert run(f"convert {path} xst.zarr --dtype <c16 --shape 96 96")[0] == 0
    assert zarr.open_array("xst.zarr")[0, 1] == pytest.approx(383229 + 37426.2j, rel=1e-6)


def test_plan_sizes_a_cluster(run):
    command = "plan --shape 50000 40000 30000 --batch 2 --workers 8 --threads 16 --memory 8GiB --json"
    plan, faster = (json.loads(run(command + rate)[1]) for rate in (" --gflops 50", " --gflops 100"))
    assert (plan["flops"], plan["slots"]) == (8 * 2 * 50000 * 40000 * 30000, 128)
    assert plan["peak_memory"] <= 8 << 30
    assert plan["peak_memory"] < plan["worker_memory_limit"]
    assert plan["flops"] / 128 / 100e9 < faster["seconds"] < plan["seconds"]


def test_the_demo_prints_the_pages_address_once(run, monkeypatch):
    monkeypatch.setattr("dcgemm.dashboard.monitor._BRIEF", 0)
    assert run("demo --size 70")[2].count("watch it at") == 1


def test_the_demo_checks_its_result(run, monkeypatch):
    status, out, _ = run("demo --size 700")
    assert status == 0
    assert "GFLOP/s" in out
    monkeypatch.setattr(
        "dcgemm.algorithms.product.epilogues.scale.scale",
        lambda values, factor: np.conjugate(values, out=values),
    )
    status, _, errors = run("demo --size 70")
    assert status == 1
    assert "wrong" in errors


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGINT to send")
def test_ctrl_c_stops_a_run_and_leaves_it_unfinished(run, tmp_path):
    zarr.create_array("zeros.zarr", shape=(40_000, 40_000), chunks=(1024, 1024), dtype="complex64")
    command = [sys.executable, "-m", "dcgemm", "gemm", "zeros.zarr", "zeros.zarr", "out", "--memory", "1GiB"]
    with subprocess.Popen([*command, "--progress"], stderr=subprocess.PIPE) as process:
        try:
            shown = b""
            while not re.search(rb"\dGFLOP/s", shown):
                shown += (more := process.stderr.read1())
                assert more, shown
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert (process.returncode, errors.splitlines()[-1]) == (130, "dcgemm: interrupted")
    assert "Traceback" not in errors
    assert json.loads(run("info out --json")[1])["finished"] is False
