"""Samples and reductions on a real GPU."""

import math
from functools import partial

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.cuda import streams
from dcgemm.backends.cuda.kernels import elements
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import Side
from dcgemm.core.samples import nibble_type, pair_type
from tests.api import test_reductions, test_samples
from tests.api.test_reductions import assert_forms, assert_powers
from tests.api.test_views import complex_of, noise
from tests.backends.test_contract import pack
from tests.gpus import cuda, on_the_gpu  # noqa: F401
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off
from tests.oracle import assert_product, mirrored, random, stored

test_every_byte_of_four_bit_samples = test_samples.test_every_byte_of_four_bit_samples
test_pairs_multiply = test_samples.test_pairs_multiply
test_a_long_sum_of_integers = test_samples.test_a_long_sum_of_integers_neither_overflows_nor_drifts
test_powers_of_vectors_of_reals_and_of_nothing = (
    test_reductions.test_powers_of_vectors_of_reals_and_of_nothing
)
test_nan_reaches_its_own_integration_only = test_reductions.test_nan_reaches_its_own_integration_only
test_quadform_is_the_diagonal = test_reductions.test_quadform_is_the_diagonal


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("part", ["int8", "int16", "int32", "int64", "float16"])
def test_pairs_are_expanded_exactly_whatever_their_strides(part, dtype, monkeypatch):
    monkeypatch.setattr(streams, "STAGING_BYTES", 4096)
    monkeypatch.setattr(streams, "_idle", [])
    part, rng = np.dtype(part), np.random.default_rng(0)
    pairs = rng.integers(0, 256, (40, 30, 6, 2 * part.itemsize), np.uint8).view(
        part
    )  # NaN and subnormals too
    numbers = pairs.astype(np.finfo(dtype).dtype).view(dtype)[..., 0]
    for turn in (lambda x: x, lambda x: x.transpose(2, 1, 0), lambda x: x[::-2, 1:, ::3].transpose(1, 0, 2)):
        samples = turn(pairs.view(pair_type(part))[..., 0])
        block = pack(cuda(dtype, Route.CUBLAS), Side.A, samples, (4, 17, 33), conjugate=True)
        np.testing.assert_array_equal(block.values.get(), turn(numbers).conj())


def test_samples_cross_to_the_device_unexpanded(monkeypatch):
    crossed, expand = [], elements.expand

    def counting(samples, *rest):
        crossed.append(samples.nbytes)
        expand(samples, *rest)

    monkeypatch.setattr(elements, "expand", counting)
    monkeypatch.setattr(streams.CopyStream, "_copy", lambda *_, **__: pytest.fail("numbers were copied"))
    samples = np.zeros((3, 50, 70), nibble_type("ri", 8))
    assert (pack(cuda("complex64", Route.CUBLAS), Side.A, samples).values.get() == -8 - 8j).all()
    assert sum(crossed) == math.prod(samples.shape)


@pytest.mark.parametrize("depth", [256, 257, 16_384])
@pytest.mark.parametrize(("dtype", "value"), [("int8", -127), ("int16", 32767), ("int16", 12345)])
def test_constant_samples_do_not_drift_in_cublas(dtype, value, depth):
    view = dcgemm.samples(np.broadcast_to(np.array([value, value], dtype), (700, depth, 2)), "pairs")
    drift = abs(dcgemm.herk(view).array.astype(complex) / (2 * value**2 * depth) - 1).max()
    print(drift)
    assert drift < (1e-5 if depth <= 256 else 1e-7)


def test_a_correlation_reads_its_voltages_once(tmp_path, out):
    pairs = noise((4096, 20, 12, 2))
    view = dcgemm.samples(stored(tmp_path / "v", pairs, chunks=(512, 20, 12, 2), compressors=None), "pairs")
    result = dcgemm.herk(view.split(0, 1024).transpose(0, 3, 2, 1), out, verify=True)
    assert result.report.bytes_read < 3.1 * pairs.nbytes  # and twice for the check
    voltages = complex_of(pairs).reshape(4, 1024, 20, 12).transpose(0, 3, 2, 1)
    assert_product(result, voltages, voltages, op_b="C")


def test_a_triangle_of_samples_times_a_vector():
    pairs, x = noise((1100, 1100, 2)), random((1100,))
    assert_product(dcgemm.hemm(dcgemm.samples(pairs, "pairs"), x), mirrored(complex_of(pairs), True), x)


@pytest.mark.parametrize("length", [1, 3, 100, 21_000])
def test_power_is_summed_across_blocks(length):
    a, pairs = random((3, 130, 20)), noise((20, 21_000, 2))
    b = dcgemm.samples(stored({}, pairs, chunks=(20, 256, 2)), "pairs")
    result = dcgemm.gemm(a, b, reduce="power", integrate=length, alpha=0.5j, device_memory="72MiB")
    assert result.report.blocks > 1
    assert_powers(result, a, complex_of(pairs), length, 0.5)


@pytest.mark.parametrize("budget", ["8GiB", "200MiB"])
def test_large_reductions(budget):
    a, r = random((3001, 3001), seed=1), random((3001, 3001), seed=2)
    given = [stored({}, x, chunks=(512, 512), compressors=None) for x in (a, r)]
    powers = dcgemm.gemm(*given, reduce="power", integrate=3001, device_memory=budget)
    assert_powers(powers.array[::97], a[::97], r, 3001)
    assert_forms(dcgemm.quadform(*given, device_memory=budget).array[::97], a[::97], r)


def test_a_reduction_resumes_with_the_same_bits(tmp_path, out):
    a, b = random((512, 32), seed=1), stored(tmp_path / "b", random((32, 80_000), seed=2), chunks=(32, 1000))
    call = partial(dcgemm.gemm, a, b, reduce="power", integrate=400, chunks=(512, 5), device_memory="100MiB")
    with cut_off(after=2):
        call(out)
    assert_partly_resumed(result := call(out))
    assert_powers(result.array[::50], a[::50], b[...], 400)
    assert_same_bits(result, call(tmp_path / "again"))
