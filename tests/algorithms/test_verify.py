"""Verification passes right results, and names the wrong parts of others."""

import json
import subprocess
import sys

import dask.array
import numpy as np
import pytest
from dask.utils import key_split
from distributed import get_task_stream

import dcgemm
from dcgemm import verify
from dcgemm.algorithms.product.epilogues.scale import Scale
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.verify.boxes import MOST_BOXES
from dcgemm.algorithms.verify.plan import WIDTHS, plan_check
from dcgemm.cli.main import main
from dcgemm.core.layout import Layout
from dcgemm.core.resources import Resources
from dcgemm.io.zarr.source import ZarrSource
from tests.oracle import TYPES, apply_op, raises, random, snapshot, stored
from tests.runtime.test_cluster import started

MiB = 1 << 20


def exact(a, b, dtype="complex64"):
    """The product in higher precision, rounded once."""
    wide = np.complex128 if np.finfo(dtype).bits <= 32 else np.clongdouble
    with np.errstate(all="ignore"):
        product = np.asarray(a.astype(wide) @ b.astype(wide))
        return np.array(product if np.dtype(dtype).kind == "c" else product.real, dtype)


def named(verdict, shape):
    mask = np.zeros(shape, bool)
    for block in verdict.bad_blocks:
        mask[block] = True
    return mask


def assert_names(verdict, shape, *elements):
    """The bad blocks hold these elements, and little else."""
    assert not verdict
    mask = named(verdict, shape)
    assert all(mask[element] for element in elements), verdict
    assert mask.sum() <= len(elements) * max(WIDTHS), verdict


def assert_sharp(a, b, result, element, wrong, **keywords):
    """The result passes, but not with this element wrong."""
    verdict = verify(a, b, result, **keywords)
    assert verdict.ok, verdict
    result = result.copy()
    result[element] = wrong
    assert_names(verify(a, b, result, **keywords), result.shape, element)


def scales(length, decades, seed):
    return (10 ** np.random.default_rng(seed).uniform(-decades, decades, length)).astype("float32")


@pytest.mark.parametrize("dtype", ["complex64", "float32"])
@pytest.mark.parametrize("scaled", ["", "m", "n", "k", "K", "mnk"])
def test_small_errors_are_caught_at_any_scale(scaled, dtype):
    m, n, k = 48, 300, 8192
    a, b = random((m, k), dtype, 1), random((k, n), dtype, 2)
    a *= scales(m, 8 * ("m" in scaled), 3)[:, None] * scales(k, 8 * ("k" in scaled), 4)
    b *= scales(n, 8 * ("n" in scaled), 5)
    balance = scales(k, 15 * ("K" in scaled), 6)  # cancels in the product
    a, b = a * balance, b / balance[:, None]
    result, sizes = a @ b, abs(a).astype(float) @ abs(b)
    verdict = verify(a, b, result)
    assert verdict.ok
    assert verdict.error < verdict.floor < 1e-3

    elements = list(zip(range(0, m, 2), np.argsort(sizes[0])[::13], strict=True))
    for element in elements:
        result[element] += 2e-3 * sizes[element]
    verdict = verify(a, b, result)
    assert_names(verdict, result.shape, *elements)
    assert 1.5e-3 < verdict.error < 3e-3


def test_the_floor_is_where_detection_begins():
    a, b = random((20, 2000), seed=1), random((2000, 200), seed=2)
    result = exact(a, b)
    step = verify(a, b, result).floor * (abs(a) @ abs(b))[3, 7] * np.eye(20, 200)
    assert verify(a, b, result + 0.7 * step).ok
    assert not verify(a, b, result + 1.2 * step).ok


@pytest.mark.parametrize("dtype", ["float32", "complex64", "complex128"])
@pytest.mark.parametrize(("m", "n", "k"), [(40, 260, 1), (40, 260, 8192), (3, 3, 1 << 19)])
@pytest.mark.parametrize("cancelling", [False, True])
def test_rounding_that_never_averages_out_is_no_alarm(cancelling, m, n, k, dtype):
    a = np.repeat(random((m, 1), dtype, 1), k, axis=1)
    b = np.full((k, n), random((), dtype, 2))
    b[k // 2 :] *= -1 if cancelling else 1
    assert verify(a, b, dcgemm.gemm(a, b)).ok
    assert k > 8192 or verify(a, b, a @ b).ok


def test_a_long_sum_of_noise_is_still_told_from_zero():
    a, b = random((2, 1 << 22), "float32", 1), random((1 << 22, 2), "float32", 2)
    assert verify(a, b, a @ b).ok
    assert not verify(a, b, np.zeros((2, 2), "float32")).ok


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 200)),
        ((300, 7), (7,)),
        ((3, 1, 4, 5), (2, 5, 6)),
        ((3000, 4, 5), (3000, 5, 3)),
        ((6, 8), (8, 200_000)),
        ((3, 0), (0, 2)),
    ],
)
def test_shapes(a_shape, b_shape):
    a, b = random(a_shape, seed=1), random(b_shape, seed=2)
    result = exact(a, b)
    assert_sharp(a, b, result, tuple(2 * length // 3 for length in result.shape), 77, memory="16MiB")


def test_an_empty_result_is_right():
    assert verify(np.ones((0, 3)), np.ones((3, 2)), np.ones((0, 2))).ok


@pytest.mark.parametrize(("op_a", "op_b"), ["NC", "CT", "TN"])
@pytest.mark.parametrize(("alpha", "beta"), [(0.7 - 0.9j, 1.3 - 1.1j), (0, 2), (1e-9, 1), (2, 0)])
def test_keywords_of_gemm(op_a, op_b, alpha, beta):
    a, b, c = (random((140, 140), seed=seed) for seed in range(3))
    result = alpha * exact(apply_op(a, op_a), apply_op(b, op_b)) + beta * c
    a, c = a * (1 if alpha else np.nan), c * (1 if beta else np.nan)  # they must not be read
    keywords = {"c": c, "alpha": alpha, "beta": beta, "op_a": op_a, "op_b": op_b, "chunks": (3, 3)}
    assert_sharp(a, b, result, (5, 133), result[5, 133] + 1, **keywords)


def test_types():
    a, b = random((20, 30), "float64", 1), random((30, 20), "float64", 2)
    for kept, error in ("float64", 1e-9), ("float32", 1e-3), ("float16", 1):
        result = exact(a, b, kept)
        assert_sharp(a, b, result, (1, 2), result[1, 2] + error)
    single = exact(a, b, "float32").astype("float64")
    assert not verify(a, b, single).ok
    assert verify(a, b, single, dtype="float32").ok
    assert not verify(a * 1j, b, np.zeros((20, 20))).ok
    narrow = np.full((4, 4), -128, "int8")
    assert_sharp(narrow, narrow, np.full((4, 4), 65536), (1, 2), 0)


def test_fast_precision_is_allowed_its_coarser_terms():
    a, b = random((20, 30), "float32", 1), random((30, 20), "float32", 2)
    result = exact(a.astype("float16"), b.astype("float16"), "complex64")
    assert not dcgemm.verify(a, b, result, dtype="complex64").ok
    assert dcgemm.verify(a, b, result, dtype="complex64", precision="fast").ok


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_zero_lines_and_extreme_magnitudes(dtype):
    a, b, tiny = random((20, 50), dtype, 1), random((50, 40), dtype, 2), np.finfo(dtype).tiny
    assert_sharp(a * tiny**0.7, b / tiny**0.7, exact(a, b, dtype), (1, 2), 77)
    a[3], a[:, 7], b[:, 5], a[4] = 0, 0, 0, a[4] * 1e-15
    result = a @ b
    for element in (3, 1), (1, 5), (4, 6):
        assert_sharp(a, b, result, element, result[element] + 1e-14)
    for power in 0.51, 0.55, 0.7:  # the products are subnormal, or vanish
        small = a * tiny**power, b * tiny**power
        assert_sharp(*small, np.matmul(*small), (1, 2), 1e-30)


def test_nan_must_be_exactly_where_the_operands_put_it():
    a, b, c = random((20, 30), seed=1), random((30, 200), seed=2), random((20, 200), seed=3)
    a[3, 4], b[5, 6], c[10, 150] = np.nan, np.inf, np.nan
    result = exact(a, b) + c
    wrongs = {
        (3, 9): 0,
        (9, 6): 0,
        (10, 150): 0,
        (9, 7): 77,
        (10, 151): 77,
        (10, 152): np.nan,
        (0, 0): np.inf,
    }
    for element, wrong in wrongs.items():
        assert_sharp(a, b, result, element, wrong, c=c, beta=1)
    result[10, 150:152] = 0, np.nan  # as many as there should be
    assert_names(verify(a, b, result, c=c, beta=1), result.shape, (10, 150), (10, 151))
    assert_sharp(a, b, np.full_like(c, np.nan), (1, 2), 0, alpha=np.nan)


@pytest.mark.parametrize("dtype", TYPES)
def test_overflow_is_excused_only_where_it_can_happen(dtype):
    a, b = random((20, 30), dtype, 1), random((30, 200), dtype, 2)
    a[3] *= np.finfo(dtype).max ** 0.6
    b[:, 5] *= np.finfo(dtype).max ** 0.6
    with np.errstate(all="ignore"):
        result = a @ b
    assert np.argwhere(~np.isfinite(result)).tolist() == [[3, 5]]
    for element, wrong in ((3, 6), 0), ((3, 6), np.inf), ((4, 5), np.inf), ((3, 5), 0):
        assert_sharp(a, b, result, element, wrong)


def test_bad_blocks_are_exact_when_few_and_cover_all_when_many():
    a, b = random((600, 9), seed=1), random((9, 1024), seed=2)
    result = exact(a, b)
    result[100:200, 256:512] = 0
    verdict = verify(a, b, result)
    assert verdict.bad_blocks == ((slice(100, 200), slice(256, 512)),)
    assert "wrong in [100:200, 256:512]." in str(verdict)

    wrong = np.random.default_rng(3).random(result.shape) < 1e-3
    verdict = verify(a, b, np.where(wrong, np.nan, exact(a, b)), memory="11MiB")
    assert len(verdict.bad_blocks) <= MOST_BOXES
    assert named(verdict, result.shape)[wrong].all()
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["error"] is None


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A, B and their product with one wrong element, in chunks that do not match."""
    folder = tmp_path_factory.mktemp("product")
    a, b = random((1100, 3000), seed=1), random((3000, 1300), seed=2)
    a[1000, 2999] = np.nan
    result = a @ b
    result[700, 1290] += 10
    for name, values, chunks in ("a", a, (300, 500)), ("b", b, (500, 450)), ("r", result, (256, 256)):
        stored(folder / name, values, chunks=chunks, compressors=None)
    return [folder / name for name in "abr"]


def test_two_passes_that_write_nothing(files, monkeypatch):
    read, elements = ZarrSource.read, []

    def counting(source, region, context):
        for part, values in read(source, region, context):
            elements.append((source.name, values.size))
            yield part, values

    monkeypatch.setattr(ZarrSource, "read", counting)
    before = snapshot(files[0].parent)
    assert_names(verify(*files, threads=2), (1100, 1300), (700, 1290))
    totals = [sum(size for name, size in elements if name == wanted) for wanted in ("a", "b", "result")]
    assert totals == [2 * 1100 * 3000, 2 * 3000 * 1300, 1100 * 1300]
    assert snapshot(files[0].parent) == before


def test_workers_share_the_work(files):
    with started(2) as client:
        with get_task_stream(client) as stream:
            assert_names(verify(*files, client=client), (1100, 1300), (700, 1290))
        assert len({task["worker"] for task in stream.data if key_split(task["key"]) == "verify"}) == 2
        a, b = random((30, 20), seed=1), random((20, 10), seed=2)
        assert_sharp(dask.array.from_array(a, 7), b, exact(a, b), (1, 2), 77, client=client)


MEASURE = """
import re, sys
from pathlib import Path
import zarr
from dcgemm import verify

def status(name):
    return int(re.search(name + r":\\s+(\\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

def filled(name, shape, value):
    chunks = [min(length, 1 << 16 if min(shape) < 9 else 512) for length in shape]
    return zarr.create_array(name, shape=shape, chunks=chunks, dtype="complex64", fill_value=value)

for m, n, k in (9, 9, 9), (8000, 8000, 4), (2, 2, 1 << 21), (2, 1 << 21, 2), (1 << 20, 2, 2):
    arrays = filled(f"a{m}-{n}", (m, k), 1), filled(f"b{m}-{n}", (k, n), 1), filled(f"r{m}-{n}", (m, n), k)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    assert verify(*arrays, memory="32MiB", threads=2).ok
    print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="resetting the peak of resident memory needs Linux")
def test_memory_is_bounded_whatever_the_shape(tmp_path):
    _warming_up, *added = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURE], cwd=tmp_path).split()
    )
    assert max(added) <= 32 * MiB


def planned(m, n, k, memory, slots=(2,)):
    def layout(*shape):
        return Layout(shape, 8, (1024, 1024), 0, scratch=16 * MiB)

    problem = Problem(np.dtype("complex64"), (m, n), k, layout(m, k), layout(n, k), Scale())
    return plan_check(problem, layout(m, n), (m, n), Resources(slots, memory * MiB), 0, WIDTHS)


def test_groups_widen_before_anything_is_read_again():
    schemes = [planned(8192, 8192, 8192, memory) for memory in (512, 128, 48)]
    assert [(scheme.width, scheme.patches > 1) for scheme in schemes] == [
        (256, False),
        (512, False),
        (512, True),
    ]
    assert planned(10**7, 10**7, 10**7, 512).scratch < 256 * MiB


def test_thin_shapes_occupy_a_cluster():
    assert planned(512, 512, 262144, 512, (4,) * 4).shares == 16
    assert planned(6, 4_000_000, 32, 512, (4,) * 4).patches >= 16


def test_refusals(files, tmp_path):
    a, b, _ = files
    with raises(ValueError, r"result has shape \(1100, 3000\), but the product has shape \(1100, 1300\)"):
        verify(a, b, a)
    with raises(FileNotFoundError, "result"):
        verify(a, b, tmp_path / "absent")
    with raises(ValueError, "The least that works"):
        verify(*files, memory="8MiB")
    with raises(ValueError, "dry_run"):
        verify(*files, dry_run=True)


def test_command(tmp_path, capsys):
    a = stored(tmp_path / "a", np.eye(3))
    paths = [str(tmp_path / "a")] * 3
    assert main(["verify", *paths]) == 0
    assert capsys.readouterr().out.startswith("The result passed")
    a[1, 1] = 2
    assert main(["verify", *paths, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["bad_blocks"] == [[[1, 2], [0, 3]]]
