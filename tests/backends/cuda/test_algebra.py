"""Jobs of several steps, whose products run on a real GPU."""

import numpy as np
import pytest

import dcgemm
from tests.api.test_factors import positive, ratio, with_spectrum
from tests.gpus import gpu
from tests.oracle import random, stored


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    gpu()


def on_the_gpu(result):
    assert result.plan.device == "cuda"
    return result.array[...]


@pytest.mark.parametrize("subscripts", ["tac,tbc->cab", "tac,tbd,tec->abde", "tac,tbc->"])
def test_a_contraction(tmp_path, subscripts):
    x, count = random((300, 20, 8)), subscripts.count(",") + 1
    view = dcgemm.open(stored(tmp_path / "x", x, chunks=(70, 20, 3)))
    result = dcgemm.einsum(subscripts, *[view, view.conj(), view][:count], device="cuda")
    expected = np.einsum(subscripts, *[x.astype(complex), x.conj(), x][:count], optimize=True)
    np.testing.assert_allclose(on_the_gpu(result), expected, atol=1e-5 * abs(expected).max())


def test_a_covariance_with_a_large_mean():
    x = random((9, 40_000)) + 1e4
    np.testing.assert_allclose(on_the_gpu(dcgemm.cov(x, device="cuda")), np.cov(x.astype(complex)), atol=2e-5)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_singular_values(out, dtype):
    x = with_spectrum(3000, 2000, 0.8 ** np.arange(90), dtype)
    found = dcgemm.svd(x, 6, out, device="cuda")
    np.testing.assert_allclose(found.s, 0.8 ** np.arange(6), rtol=1e-5)
    np.testing.assert_allclose(x @ found.vh.array[...].conj().T, on_the_gpu(found.u) * found.s, atol=1e-5)


def test_a_factor_and_a_solve_are_stable(out):
    a, b = positive((3500,), "c8", 1e5), random((3500, 3), seed=1)
    lower = on_the_gpu(dcgemm.cholesky(a, out, device="cuda")).astype(complex)
    assert ratio(lower @ lower.conj().T - a, a) < 30
    x = on_the_gpu(dcgemm.solve(a, b, assume_a="pos", device="cuda"))
    assert ratio(a.astype(complex) @ x - b, a, x) < 30


def test_a_correlation_of_channelised_samples_from_a_raw_file(tmp_path):
    (20 * random((64 * 300, 6, 2), "f4")).astype("i1").tofile(tmp_path / "x.raw")
    raw = dcgemm.samples(dcgemm.raw(tmp_path / "x.raw", "i1", (-1, 6, 2)), "pairs")
    spectra = raw.channelise(0, 64, taps=4)
    result, values = (
        dcgemm.einsum("tfa,tfb->fab", spectra, spectra.conj(), device="cuda"),
        np.asarray(spectra),
    )
    expected = np.einsum("tfa,tfb->fab", values.astype(complex), values.conj())
    np.testing.assert_allclose(on_the_gpu(result), expected, atol=1e-5 * abs(expected).max())
