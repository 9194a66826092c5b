"""The filter bank, against its formula in extended precision and against baseband-tasks."""

import astropy.units as u
import numpy as np
import pytest
from astropy.time import Time
from baseband_tasks.generators import StreamGenerator
from baseband_tasks.pfb import PolyphaseFilterBankSamples, sinc_hamming
from hypothesis import given, settings
from hypothesis import strategies as st

import dcgemm
from dcgemm.algorithms import channels
from tests.oracle import raises, random, stored
from tests.recordings import integers


def formula(x, length, taps, window):
    """Along the first axis, as a matrix in extended precision."""
    is_complex, n = x.dtype.kind == "c", np.arange(taps * length)
    k = np.arange(length) - length // 2 if is_complex else np.arange(length // 2)
    matrix = (
        window * np.exp(-2j * np.pi * (np.outer(k, n) % length).astype(np.longdouble) / length) / length**0.5
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, taps * length, axis=0)[::length]
    return np.moveaxis(windows @ matrix.T, -1, 1)


def assert_near(result, expected, digits=None):
    result = np.asarray(result)
    tolerance = 10.0**-digits if digits else 20 * np.finfo(result.dtype).eps
    assert result.shape == expected.shape
    assert abs(result - expected).max() <= tolerance * abs(expected).max()


@pytest.fixture(params=["one strip", "many strips"])
def _strips(request, monkeypatch):
    if request.param == "many strips":
        monkeypatch.setattr(channels, "_STRIP", 40)
        monkeypatch.setattr(channels, "_HELD", 100)


@pytest.mark.usefixtures("_strips")
@settings(max_examples=60)
@given(data=st.data())
def test_any_part_of_it_follows_the_formula(data):
    length, taps = data.draw(st.integers(2, 9)), data.draw(st.sampled_from([1, 3]))
    shape = (data.draw(st.integers(taps * length, 90)), *data.draw(st.lists(st.integers(1, 9), max_size=2)))
    x, window = random(shape, data.draw(st.sampled_from(["f4", "c8", "c16"]))), random((taps * length,), "f8")
    axis = data.draw(st.integers(0, len(shape) - 1))
    array = np.moveaxis(x, 0, axis)
    if data.draw(st.booleans()):
        array = stored({}, array, chunks=[data.draw(st.integers(1 + n // 8, n)) for n in array.shape])
    view = dcgemm.open(array).channelise(axis, length, taps, window)
    expected = np.moveaxis(formula(x, length, taps, window), (0, 1), (axis, axis + 1))
    part = tuple(slice(data.draw(st.integers(0, n - 1)), None) for n in expected.shape)
    assert_near(view[part], expected[part], 5 if x.dtype != "c16" else 13)


@pytest.mark.parametrize("form", ["pairs", "ci4", "real", "conjugate"])
def test_narrow_samples_are_read_once_by_a_product(tmp_path, form):
    x = integers((1 << 15, 12), most=7)
    packed = {
        "real": x.real.astype("i1"),
        "ci4": ((x.real.astype(int) & 15) << 4 | x.imag.astype(int) & 15).astype("u1"),
    }
    values = packed.get(form, np.stack([x.real, x.imag], -1).astype("i1"))
    view = dcgemm.samples(
        stored(tmp_path / "x", values, chunks=(1000, *values.shape[1:])), form if form in packed else "pairs"
    )
    view, x = (view.conj(), x.conj()) if form == "conjugate" else (view, x.real if form == "real" else x)
    result = dcgemm.herk(view.channelise(0, 16, 4).transpose(1, 2, 0), threads=1)
    rows = formula(x, 16, 4, sinc_hamming(4, 16).ravel()).astype(complex).transpose(1, 2, 0)
    assert_near(result, rows @ rows.conj().mT)
    assert result.report.bytes_read < 1.2 * values.nbytes


def test_one_tap_is_the_unitary_dft():
    x = random((64, 3), "c16")
    assert_near(
        dcgemm.open(x).channelise(0, 8),
        np.fft.fftshift(np.fft.fft(x.reshape(8, 8, 3), axis=1, norm="ortho"), 1),
    )


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_it_equals_baseband_tasks(dtype):
    x = random((64 * 20,), dtype)
    stream = StreamGenerator(lambda at: x, x.shape, Time("2020-01-01"), 1 * u.MHz, len(x), dtype=dtype)
    theirs = PolyphaseFilterBankSamples(stream, sinc_hamming(4, 64), samples_per_frame=17).read() / 8
    assert_near(
        dcgemm.open(x).channelise(0, 64, 4),
        np.fft.fftshift(theirs, 1) if dtype == "c16" else theirs[:, :32],
        13,
    )


@pytest.mark.parametrize("offset", [0, 0.5])
def test_a_tone_leaks_less_than_60_db_two_channels_away(offset):
    tone = np.exp(2j * np.pi * (10 + offset) / 128 * np.arange(128 * 16)).astype("c8")
    power = (abs(np.asarray(dcgemm.open(tone).channelise(0, 128, 8))) ** 2).mean(axis=0)
    assert power[abs(np.arange(128) - 74 - offset) >= 1.5].max() < 1e-6 * power.max()


@pytest.mark.usefixtures("_strips")
@pytest.mark.parametrize("is_complex", [True, False])
def test_delays_are_removed_as_whole_samples_and_a_phase(is_complex):
    x, window = random((400, 2, 9), "c16" if is_complex else "f8"), random((16,), "f8")
    table, carrier = 12 * random((3, 1, 9), "f8"), np.array([[700.25], [-3.5]])
    view = dcgemm.open(x).channelise(0, 8, 2, window, delays=table, times=[0, 100, 399], carrier=carrier)
    expected, k = np.zeros(view.shape, complex), np.arange(-4, 4) if is_complex else np.arange(4)
    for s, band, lane in np.ndindex(49, 2, 9):
        delay = np.interp(8 * s + 7.5, [0, 100, 399], table[:, 0, lane])
        if 0 <= (start := 8 * s + round(delay)) <= 400 - 16:
            turns = k / 8 * (delay - round(delay)) + carrier[band, 0] * delay
            expected[s, :, band, lane] = formula(x[start : start + 16, band, lane], 8, 2, window)[0] * np.exp(
                2j * np.pi * turns
            )
    assert_near(view, expected, 9)
    np.testing.assert_array_equal(view.present(), expected != 0)


@pytest.mark.usefixtures("_strips")
def test_a_flag_or_an_absent_chunk_flags_the_spectra_that_it_touches():
    flags = random((200, 3), "f4") > 2
    expected = np.lib.stride_tricks.sliding_window_view(flags, 12, axis=0)[::4].any(axis=-1)
    np.testing.assert_array_equal(dcgemm.open(flags).channelise(0, 4, 3), expected[:, None])
    present = dcgemm.open(stored({}, ~flags * 1j, chunks=(1, 1))).channelise(0, 4, 3).present()
    np.testing.assert_array_equal(present, np.repeat(~expected[:, None], 4, 1))


def test_a_fingerprint_follows_the_window_and_the_delays():
    view = dcgemm.open(random((64,)))
    settings = [{}, {"window": "hann"}, {"delays": 1}, {"delays": 2}, {"delays": 2, "carrier": 1}]
    assert len({view.channelise(0, 8, 2, **each).fingerprint() for each in settings}) == len(settings)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((0, 32, 3), {}, "takes 96 samples, but axis 0 has 64"),
        ((0, 1), {}, "length must be 2"),
        ((0, 8, 300), {}, "256 taps"),
        ((0, 8, 2, "hammer"), {}, "window='hammer'"),
        ((0, 8, 2, np.ones(8)), {}, r"need \(16,\)"),
        ((0, 8), {"delays": [1, 2]}, r"must broadcast to \(1, 3\)"),
        ((0, 8), {"delays": np.nan}, "NaN"),
        ((0, 8), {"delays": [[0], [1]], "times": [5, 5]}, "rise"),
        ((0, 8), {"carrier": 1}, "concern delays"),
    ],
)
def test_bad_arguments_are_refused(arguments, keywords, message):
    with raises(ValueError, message):
        dcgemm.open(np.zeros((64, 3))).channelise(*arguments, **keywords)
