"""Complex samples as instruments store them, and operands that are not stored at all."""

import warnings

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.cli.main import main
from tests.api.test_views import complex_of, noise
from tests.mishaps import values_at
from tests.oracle import assert_product, raises, random, stored

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


def records(pairs, names, types):
    values = np.empty(pairs.shape[:-1], list(zip(names, types, strict=True)))
    values[names[0]], values[names[1]] = pairs[..., 0], pairs[..., 1]
    return values


def test_records_of_two_fields_are_complex(tmp_path):
    values = np.array([[(1, 2), (3, -4)]], [("r", "<i2"), ("i", "<i2")])
    stored(tmp_path / "a", values, zarr_format=2)
    assert dcgemm.herk(tmp_path / "a").array.tolist() == [[30]]


@pytest.mark.parametrize("where", ["memory", "npy", "v2", "v3"])
@pytest.mark.parametrize(
    ("names", "types", "swapped"),
    [
        (("re", "im"), ("i1", "i1"), False),
        (("imag", "real"), ("<f4", "<f4"), True),
        (("I", "Q"), ("<i2", "i1"), False),
        (("i", "r"), (">i2", ">i2"), True),
    ],
)
def test_fields_are_told_by_their_names(tmp_path, where, names, types, swapped):
    pairs = noise((5, 7, 2))
    given = records(pairs, names, types)
    if where == "npy":
        np.save(path := tmp_path / "a.npy", given)
    elif where != "memory":
        native = given.dtype.newbyteorder("=") if where == "v3" else given.dtype
        stored(path := tmp_path / "a", given.astype(native), chunks=(2, 4), zarr_format=int(where[1]))
    view = dcgemm.open(given if where == "memory" else path)
    assert view.dtype == np.complex64
    np.testing.assert_array_equal(view, complex_of(pairs[..., ::-1] if swapped else pairs))


def test_absent_records_are_their_fill_value():
    dtype = np.dtype([("r", "i1"), ("i", "i1")])
    for fill, expected in ((None, 0), (np.array((0, 3), dtype)[()], 3j)):
        array = zarr.create_array({}, shape=(2,), dtype=dtype, fill_value=fill, zarr_format=2)
        assert np.asarray(dcgemm.open(array)).tolist() == [expected] * 2


def test_fields_with_other_names_must_be_named():
    given = records(pairs := noise((3, 2)), ("x", "y"), ("i1", "i1"))
    with raises(TypeError, "do not say which is the real part"):
        dcgemm.herk(given)
    view = dcgemm.samples(given, "record", fields=("y", "x"))
    np.testing.assert_array_equal(view, complex_of(pairs[:, ::-1]))


@pytest.mark.parametrize("order", ["ri", "ir"])
@pytest.mark.parametrize("offset", [0, 8])
def test_every_byte_of_four_bit_samples(order, offset):
    def value(bits):
        return bits - 8 if offset else bits - 16 * (bits >= 8)

    high, low = (value(part) for part in np.divmod(np.arange(256).reshape(16, 16), 16))
    expected = high + 1j * low if order == "ri" else low + 1j * high
    for dtype in ("uint8", "int8"):
        view = dcgemm.samples(np.arange(256).astype(dtype).reshape(16, 16), "ci4", order=order, offset=offset)
        np.testing.assert_array_equal(view, expected)
    np.testing.assert_array_equal(dcgemm.gemm(view.conj(), view, op_b="T"), expected.conj() @ expected.T)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16", "float32"])
def test_pairs_multiply(dtype):
    pairs, weights = noise((3, 70, 300, 2), dtype), random((20, 70))
    view = dcgemm.samples(stored({}, pairs, chunks=(3, 70, 128, 2)), "pairs")
    assert_product(dcgemm.gemm(weights, view), weights, complex_of(pairs))
    assert_product(dcgemm.herk(view, uplo="full", op="C"), complex_of(pairs), complex_of(pairs), op_a="C")


@pytest.mark.parametrize(("dtype", "value"), [("int8", -127), ("int16", 32767)])
def test_a_long_sum_of_integers_neither_overflows_nor_drifts(dtype, value):
    length = 3 << 22
    view = dcgemm.samples(np.broadcast_to(np.array([value, value], dtype), (1, length, 2)), "pairs")
    exact = 2 * value**2 * length
    assert abs(dcgemm.herk(view, memory="64MiB").array[0, 0] / exact - 1) < 4e-6


def test_integers_that_look_like_pairs_are_warned_of():
    pairs = noise((3, 2))
    with pytest.warns(UserWarning, match=r'dcgemm.samples\(a, "pairs"\)'):
        assert_product(dcgemm.herk(pairs), pairs, pairs.T)
    with warnings.catch_warnings(action="error"):
        dcgemm.herk(dcgemm.open(pairs))
        dcgemm.herk(pairs.astype("float32"))


@pytest.mark.parametrize(
    ("x", "format", "keywords", "error", "message"),
    [
        (noise((4, 3)), "pairs", {}, ValueError, "a last axis of 2"),
        (noise((4, 2), "uint8"), "pairs", {}, TypeError, "signed integers or floats"),
        (noise((4, 2)), "pairs", {"order": "ir"}, ValueError, "concerns the format 'ci4'"),
        (noise(4, "int16"), "ci4", {}, TypeError, "needs uint8 or int8"),
        (noise(4), "ci4", {"offset": 7}, ValueError, "offset=7"),
        (noise(4), "ci4", {"order": "big"}, ValueError, "order='big'"),
        (noise(4), "record", {}, TypeError, "not records"),
        (noise(4), "parts", {}, TypeError, "two operands"),
        ((noise(4), noise(5)), "parts", {}, ValueError, "the imaginary"),
        (noise(4), "ci8", {}, ValueError, "format='ci8'"),
    ],
)
def test_bad_samples_are_refused(x, format, keywords, error, message):
    with raises(error, message):
        dcgemm.samples(x, format, **keywords)


def test_the_command_line_makes_views(tmp_path, capsys):
    pairs, weights = noise((70, 6, 4, 2)), random((3, 5))
    v, w, out = (str(tmp_path / name) for name in ("v", "w.npy", "out"))
    stored(v, pairs, chunks=(16, 6, 4, 2))
    np.save(w, weights)
    flags = "--b-samples pairs --b-slice -68:,1: --b-split -3,16,drop --b-axes 0,3,2,1"
    assert main(["gemm", w, v, out, "--reduce", "power", "--integrate", "8", *flags.split()]) == 0
    values = complex_of(pairs)[2:66, 1:].reshape(4, 16, 5, 4).transpose(0, 3, 2, 1)
    expected = (abs(weights @ values) ** 2).reshape(4, 4, 3, 2, 8).sum(-1)
    np.testing.assert_allclose(values_at(out), expected, rtol=1e-5)

    for flag, text, message in [
        ("--a-slice", "1:2:3:4", "expected INDEX"),
        ("--a-slice", "__import__('os')", "expected INDEX"),
        ("--a-split", "0", "expected AXIS,LENGTH"),
        ("--a-samples", "ci4,width=4", "expected FORMAT"),
        ("--a-axes", "0,1", "each of the view's 4 axes"),
        ("--c-axes", "0,1", "without --c"),
    ]:
        assert main(["herk", v, out + "2", flag, text]) == 2
        assert message in capsys.readouterr().err


def test_a_generated_operand_is_made_block_by_block():
    largest = 0

    def hilbert(i, j):
        nonlocal largest
        largest = max(largest, i.size * j.size)
        return 1 / (i + j + 1)

    x = random((700,), "float64")
    result = dcgemm.gemm(dcgemm.generated(hilbert, (900, 700), "float64"), x)
    assert largest <= 1 << 16
    assert_product(result, hilbert(*np.ogrid[:900, :700]), x)


def test_a_generated_operand_resumes_only_with_a_key(out):
    def ramp(slope, key):
        return dcgemm.generated(lambda i, j: slope * i + j, (4, 3), key=key)

    dcgemm.herk(ramp(1, "first"), out)
    assert dcgemm.herk(ramp(1, "first"), out).report.blocks_resumed
    for key, message in (("second", "has changed"), (None, "without a key")):
        with raises(FileExistsError, message):
            dcgemm.herk(ramp(2, key), out)


def test_a_function_that_gives_the_wrong_thing_is_refused():
    with raises(ValueError, "gave complex128"):
        dcgemm.generated(lambda i: 1j * i, 5, "float32")
    with raises(ValueError, r"of shape \(3,\)"):
        dcgemm.generated(lambda i, j: np.ones(3), (5, 3))


@pytest.mark.parametrize(("dtype", "error"), [("complex64", 2e-7), ("complex128", 1e-9)])
def test_steering_phases_are_reduced_in_double_precision(dtype, error):
    directions, positions = random((50, 3), "float64", 1), 1e4 * random((7, 3), "float64", 2)
    wavelength = np.array([0.21, 0.5])
    view = dcgemm.steering(stored({}, directions, chunks=(16, 2)), positions, wavelength, dtype=dtype)
    turns = directions.astype(np.longdouble) @ positions.T / wavelength[:, None, None] % 1
    assert view.dtype == dtype
    np.testing.assert_allclose(view, np.exp(2j * np.pi * turns), atol=error, rtol=0)
    np.testing.assert_array_equal(view[1, 20:, 3:5].dtype, dtype)
    np.testing.assert_allclose(view[1, 20:, 3:5], np.exp(2j * np.pi * turns[1, 20:, 3:5]), atol=error, rtol=0)


@pytest.mark.parametrize("n", [1, 30, 31])
def test_fourier_matrices_agree_with_the_fft(n):
    x, wide = random((n,), "complex128"), {"dtype": "complex128"}
    np.testing.assert_allclose(
        np.asarray(dcgemm.fourier(n, **wide)) @ x, np.fft.fft(x, norm="ortho"), atol=1e-14
    )
    centred = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(x), norm="ortho"))
    matrix = dcgemm.fourier(n, inverse=True, centred=True, **wide)
    np.testing.assert_allclose(np.asarray(matrix) @ x, centred, atol=1e-14)


def test_the_far_corner_of_a_long_fourier_matrix_is_exact():
    n = 2**31 - 1
    corner = np.asarray(dcgemm.fourier(n, dtype="complex128")[-1, -2]) * n**0.5
    assert abs(corner - np.exp(-4j * np.pi / n)) < 1e-15
