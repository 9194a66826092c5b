"""Products from residues, on hostile data and against an oracle in higher precision."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.cpu.int8.units import AMX, AVX512_VNNI
from dcgemm.backends.cpu.target import AVX512
from dcgemm.backends.registry import PROVIDERS
from dcgemm.backends.residues import LONGEST, Residues
from tests.backends.int8 import cuda_residues, residues
from tests.backends.test_contract import product
from tests.gpus import gpu
from tests.oracle import TYPES, abs1, assert_product, raises, random, stored

M, N, K = 37, 70, 700


@pytest.fixture(params=[residues, cuda_residues], ids=["cpu", "cuda"])
def make(request):
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param if request.param == "cpu" or gpu(with_kernels=True) else None


def powers(shape, decades, seed):
    return 10 ** np.random.default_rng(seed).uniform(-decades, decades, shape)


def kept(shape, share):
    return np.random.default_rng(3).random(shape) < share


# Each takes the factors and their `finfo`.
HELD = {
    "noise": lambda a, b, _: (a, b),
    "a large mean": lambda a, b, _: (a + 1000, b - 1000),
    "constants": lambda a, b, _: (0 * a + 0.999, 0 * b - 0.999),
    "cancellation": lambda a, b, _: (np.hstack([a, a]), np.hstack([b, -b * (1 + 1e-6)])),
    "scaled rows and columns": lambda a, b, _: (a * powers((M, 1), 15, 1), b * powers((N, 1), 15, 2)),
    "rows of zeros": lambda a, b, _: (a * kept((M, 1), 0.5), b * kept((N, 1), 0.5)),
    "half zeros": lambda a, b, _: (a * kept(a.shape, 0.5), b * kept(b.shape, 0.5)),
    "a few tiny elements": lambda a, b, _: (np.where(kept(a.shape, 0.1), 1e-30, a), b),
}
EXTREME = {
    "subnormal": lambda a, b, kind: (a * float(kind.smallest_normal) / 64, b * 2.0**100),
    "near overflow": lambda a, b, kind: (a * (float(kind.max) / 8), b / 1000),
    "a subnormal result": lambda a, b, kind: (
        a * float(kind.smallest_normal) ** 0.5 / 99,
        b * float(kind.smallest_normal) ** 0.5,
    ),
    "a mild range in each row": lambda a, b, _: (a * powers(a.shape, 1, 1), b * powers(b.shape, 1, 2)),
}
NOT_HELD = {
    "scaled along K": lambda a, b, _: (a * powers(K, 8, 1), b / powers(K, 8, 1)),
    "a wide range in each row": lambda a, b, _: (a * powers(a.shape, 10, 1), b * powers(b.shape, 8, 2)),
    "nearly diagonal": lambda a, b, _: (np.eye(M, K) + 1e-12 * a, np.eye(N, K) + 1e-12 * b),
    "mostly zeros": lambda a, b, _: (a * kept(a.shape, 0.01), b * kept(b.shape, 0.02)[::-1]),
    "one spike": lambda a, b, _: (a + 1e15 * np.eye(M, K, 11 - M), b * (np.arange(K) > 11)),
}


def made(kind, dtype, depth=K):
    a, b = (random((rows, depth), dtype, rows).astype(np.result_type(dtype, float)) for rows in (M, N))
    return [x.astype(dtype) for x in kind(a, b, np.finfo(dtype))]


def assert_within_the_documented_bound(result, a, b):
    kind, wide = np.finfo(result.dtype), [x.astype(np.clongdouble) for x in (a, b)]
    bound = 258 * kind.eps * (abs1(wide[0]) @ abs1(wide[1]).T) + 4 * a.shape[-1] * kind.smallest_subnormal
    assert (abs(result - wide[0] @ wide[1].T) <= bound).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", [*HELD, *EXTREME, *NOT_HELD])
def test_every_element_keeps_its_bound(make, kind, dtype):
    (a, b), counts = made((HELD | EXTREME | NOT_HELD)[kind], dtype), Counter()
    result = product(make(dtype), a, b, counts)
    assert_within_the_documented_bound(result, a, b)
    if kind not in EXTREME:
        assert counts["fallbacks"] == (kind in NOT_HELD)
        assert_product(result, a, b.T)


@pytest.mark.parametrize("dtype", TYPES[2:])
def test_the_guard_holds_through_the_range_where_it_begins_to_refuse(make, dtype):
    counts, trials = Counter(), np.linspace(0, 3, 13)
    for decades in trials:
        scales = powers(K, decades, 1)
        a, b = made(lambda a, b, _, scales=scales: (a * scales, b / scales), dtype)
        assert_within_the_documented_bound(product(make(dtype), a, b, counts), a, b)
    assert 2 < counts["fallbacks"] < len(trials) - 2


def test_without_the_guard_errors_follow_the_norms(make):
    (a, b), counts = made(NOT_HELD["scaled along K"], "complex64"), Counter()
    result, exact = product(make("complex64", guarded=False), a, b, counts), a.astype(complex) @ b.T
    assert not counts["fallbacks"]
    assert (abs(result - exact) > 1e-3 * (abs1(a) @ abs1(b).T)).any()
    norms = (np.linalg.norm(x.astype(complex), axis=1) for x in (a, b))
    assert (abs(result - exact) <= 2**-25 * math.sqrt(K) * np.outer(*norms)).all()


@pytest.mark.parametrize("dtype", TYPES[2:])
@pytest.mark.parametrize("kind", ["noise", "constants"])
@pytest.mark.parametrize("depth", [LONGEST, LONGEST + 1])
def test_a_long_k(make, dtype, kind, depth):
    a, b = (x[:5] for x in made(HELD[kind], dtype, depth))
    result = product(make(dtype), a, b, counts := Counter())
    assert_within_the_documented_bound(result, a, b)
    assert counts["fallbacks"] == (depth > LONGEST)


@pytest.mark.parametrize("dtype", [*map(np.dtype, TYPES)], ids=str)
def test_the_moduli_are_coprime_and_their_sums_of_digits_are_exact(dtype):
    system = Residues(dtype)
    assert math.lcm(*system.moduli) == math.prod(system.moduli)
    assert (
        abs(system.digit_residues).sum(axis=(1, 2)).max()
        * max(2**13, system.norm / 2 ** (14 * system.digits - 14))
        < 2**23
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_a_job_says_what_ran(device, dtype, tmp_path):
    a, c = random((2, 300, 500), dtype), random((2, 300, 300), dtype, 1)
    given, options = stored(tmp_path / "a", a, chunks=(1, 128, 200)), {"method": "residues", "device": device}
    result = dcgemm.gemm(
        given, given, tmp_path / "r", op_b="C", c=c, beta=2, alpha=0.5, verify=True, **options
    )
    assert_product(result, a, a, op_b="C", c=c, beta=2, alpha=0.5)
    assert_product(gram := dcgemm.herk(given, op="C", **options), a, a, op_a="C")
    for report in (result.report, gram.report):
        assert "residues on" in str(report)
        assert not report.fallback_blocks
    assert result.array.attrs["dcgemm"]["method"] == "residues"


def test_a_job_counts_the_blocks_that_fall_back(device):
    a = random((600, 600))
    a[5, 7] = np.nan
    result = dcgemm.gemm(a, a, method="residues", device=device)
    assert result.report.fallback_blocks
    np.testing.assert_allclose(result.array, a.astype(complex) @ a, atol=1e-3)


def test_a_gpu_falls_back_to_its_fp16_split_where_that_holds():
    gpu(with_kernels=True)
    a = np.triu(random((2048, 2048)))
    result = dcgemm.herk(a, op="C", method="residues", device="cuda")
    assert result.report.fallback_blocks
    assert_product(result.array[::97], a[:, ::97], a, op_a="C")


@pytest.mark.parametrize(
    ("unit", "side", "method", "expected"),
    [
        (AMX, 8192, "auto", "residues"),
        (AMX, 8192, "4m", "4M"),
        (AMX, 200, "auto", "4M"),
        (AVX512_VNNI, 8192, "auto", "4M"),
    ],
)
def test_auto_takes_residues_where_they_are_quicker(monkeypatch, unit, side, method, expected):
    monkeypatch.setitem(PROVIDERS, "cpu int8", replace(PROVIDERS["cpu int8"], probe=lambda _: (unit, AVX512)))
    a = np.broadcast_to(np.complex64(1), (side, side))
    plan = dcgemm.gemm(a, a, method=method, device="cpu", threads=2, memory="4GiB", dry_run=True).plan
    assert plan.to_dict()["kernel"].startswith(expected)


def test_a_result_of_4m_serves_auto_but_not_the_reverse(tmp_path):
    a = random((9, 9))
    dcgemm.herk(a, tmp_path / "strict", method="4m")
    assert not dcgemm.herk(a, tmp_path / "strict").report.tasks
    dcgemm.herk(a, tmp_path / "any")
    with raises(FileExistsError, "method was 'auto'"):
        dcgemm.herk(a, tmp_path / "any", method="4m")
