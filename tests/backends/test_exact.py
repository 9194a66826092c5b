"""Sums of 4- and 8-bit samples are exact, and are rounded once."""

from dataclasses import replace

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.backends.cpu.int8 import units
from dcgemm.backends.cpu.int8.units import AMX, AVX512_VNNI, PLAIN, UNITS, host_unit
from dcgemm.backends.model import Side
from dcgemm.io.zarr.sink import ZarrSink
from tests.backends.int8 import OfSamples, cuda_exact, exact
from tests.backends.test_contract import multiply, pack, result_of, unpack
from tests.gpus import gpu
from tests.oracle import stored


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        gpu(with_kernels=True)
    elif host_unit() == PLAIN:
        pytest.skip("this processor has no integer unit")
    return request.param


def pairs(shape, seed=0, low=-128):
    return np.random.default_rng(seed).integers(low, 128, (*shape, 2), np.int8)


def in_integers(a, b):
    """A·Bᴴ of pairs, in 64-bit integers."""
    (ar, ai), (br, bi) = (np.moveaxis(x.astype(np.int64), -1, 0) for x in (a, b))
    return (ar @ br.mT + ai @ bi.mT) + 1j * (ai @ br.mT - ar @ bi.mT)


@pytest.mark.parametrize("unit", [*UNITS, None], ids=lambda unit: unit.name if unit else "cuda")
def test_the_extremes_sum_exactly_past_32_bits(unit):
    if unit and unit > host_unit():
        pytest.skip(f"this processor lacks {unit.name}")
    backend = OfSamples(exact("complex128", unit) if unit else cuda_exact("complex128"))
    a = pairs((6, 140_001))
    a[:4] = np.array([[-128, -128], [-128, 127], [127, -128], [127, 127]])[:, None]
    values = a.astype(float).view(complex)[..., 0]
    for left, right in np.ndindex(2, 2):
        packed = pack(backend, Side.A, values, conjugate=left), pack(backend, Side.B, values, conjugate=right)
        expected = in_integers(a * [1, 1 - 2 * left], a * [1, 2 * right - 1])
        assert abs(expected).max() > 2**32
        np.testing.assert_array_equal(
            unpack(backend, multiply(backend, *packed), result_of(values, values)), expected
        )


def test_a_system_that_refuses_amx_gets_the_next_best(monkeypatch):
    monkeypatch.setattr(units, "assembly_of", lambda _: "ymm")
    monkeypatch.setattr(units, "code_target", lambda: ("", "", "+avx512vnni,+amx-int8"))
    for allowed, expected in (True, AMX), (False, AVX512_VNNI):
        monkeypatch.setattr(units, "_may_use_tiles", lambda allowed=allowed: allowed)
        assert host_unit.__wrapped__() == expected


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("into", ["memory", "store"])
def test_a_job_rounds_once_however_it_cuts_k(device, rows, into, tmp_path, monkeypatch):
    monkeypatch.setattr("dcgemm.algorithms.product.plan.cost.share_steps", lambda *_: 1)
    monkeypatch.setattr("dcgemm.algorithms.product.plan.search.share_steps", lambda *_: 1)
    a = pairs((rows, 12_000_000 // rows), low=60)
    view = dcgemm.samples(
        stored(tmp_path / "a", a, chunks=(rows, 200_000 // rows, 2), compressors=None), "pairs"
    )
    budget = {"memory": "32MiB"} if device == "cpu" else {"device_memory": "160MiB"}
    result = dcgemm.herk(
        view, tmp_path / "r" if into == "store" else None, threads=2, device=device, **budget
    )
    assert result.plan.cost.shares > 1 or device == "cuda"
    np.testing.assert_array_equal(np.asarray(result), in_integers(a, a).astype(np.complex64), strict=True)


def test_scalars_and_c_come_before_the_rounding(device):
    a, b, c = pairs((33, 5000), 1, low=90), pairs((47, 5000), 2, low=90), np.full((33, 47), 0.7, np.complex64)
    views = (dcgemm.samples(x, "pairs") for x in (a, b))
    result = dcgemm.gemm(*views, op_b="C", alpha=1 / 3, c=c, beta=2, device=device)
    assert result.report.kernel.startswith("int8")
    np.testing.assert_array_equal(result.array, (in_integers(a, b) * (1 / 3) + 2 * c).astype(np.complex64))


@pytest.mark.parametrize("kind", ["int8", "uint8", "bool"])
def test_real_samples_are_exact(device, kind):
    a = pairs((70, 70_000))[..., 0]
    a = a > 0 if kind == "bool" else a.view(kind)
    expected = (a.astype(float) @ a.T.astype(float)).astype(np.float32)
    np.testing.assert_array_equal(dcgemm.herk(a, device=device).array, expected, strict=True)


@pytest.mark.parametrize("form", ["pairs", "ci4", "ci4 with an offset"])
@pytest.mark.parametrize("weights", ["stored flags", "zeros and ones"])
def test_flags_stay_on_the_integer_path(device, form, weights, tmp_path):
    x, keep = pairs((4096, 48, 3)), np.random.default_rng(1).random((4096, 48, 1)) > 0.2
    keep[:1024] = True
    chunked = stored(
        tmp_path / "x", x if form == "pairs" else x[..., 0], chunks=(1024, 48, 3, 2)[: 3 + (form == "pairs")]
    )
    view = dcgemm.samples(chunked, form.split()[0], **({"offset": 8} if "offset" in form else {}))
    numbers = np.asarray(view, complex) * keep
    factor = ~dcgemm.open(stored(tmp_path / "f", ~keep)) if weights == "stored flags" else keep.astype("f4")
    flagged = view.scale(factor).split(0, 2048).transpose(0, 3, 2, 1)
    result, rows = dcgemm.herk(flagged, device=device), numbers.reshape(2, 2048, 48, 3).transpose(0, 3, 2, 1)
    assert result.report.kernel.startswith("int8")
    np.testing.assert_array_equal(result.array, (rows @ rows.conj().mT).astype(np.complex64), strict=True)


def test_other_weights_leave_it(device):
    x = pairs((40, 3000))
    result = dcgemm.herk(dcgemm.samples(x, "pairs").scale(np.full(3000, 0.5, "f4")), device=device)
    assert not result.report.kernel.startswith("int8")
    np.testing.assert_allclose(result.array, in_integers(x, x) / 4, atol=30)


@pytest.mark.parametrize("stored_as", [np.complex64, np.complex128])
def test_a_partial_sum_of_either_width_is_read_back(stored_as, tmp_path, monkeypatch):
    """Release 0.1.0 stored those of samples in the result's type."""
    monkeypatch.setattr("dcgemm.algorithms.product.plan.cost.share_steps", lambda *_: 1)
    filling = ZarrSink.filling

    def as_stored(sink, *arguments):
        return filling(replace(sink, format=replace(sink.format, sum_type=np.dtype(stored_as))), *arguments)

    monkeypatch.setattr(ZarrSink, "filling", as_stored)
    a = pairs((40, 300_000))
    view = dcgemm.samples(stored(tmp_path / "a", a, chunks=(40, 5000, 2), compressors=None), "pairs")
    assert dcgemm.herk(view, tmp_path / "r", threads=2, device="cpu", memory="32MiB").plan.cost.shares > 1
    np.testing.assert_allclose(zarr.open_array(tmp_path / "r")[...], in_integers(a, a), rtol=1e-4, atol=10)
