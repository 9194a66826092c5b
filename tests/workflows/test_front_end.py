"""Recordings, the filter bank, delays, gains and polarisations in `correlate` and `beamform`."""

import astropy.units as u
import numpy as np
import pytest
import zarr

from dcgemm.cli.main import main
from dcgemm.workflows import beamform, coils, correlate
from dcgemm.workflows.radio import earlier_runs
from tests import recordings
from tests.mishaps import cut_off
from tests.oracle import raises, random, stored
from tests.workflows import sky

BAND = {"frequency": sky.FREQUENCY, "channel_width": sky.RATE}


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(result[...], expected, atol=tolerance * abs(expected).max())


def spectra_of(x, length, taps=1):
    window = (
        np.hamming(taps * length) * np.sinc(np.arange(taps * length) / length - taps / 2) if taps > 1 else 1
    )
    runs = np.lib.stride_tricks.sliding_window_view(x.astype(np.result_type(x, float)), taps * length, 0)[
        ::length
    ]
    summed = (runs * window).reshape(*runs.shape[:-1], taps, length).sum(-2)
    spectra = np.fft.fft(summed, norm="ortho")
    return np.fft.fftshift(spectra, -1) if x.dtype.kind == "c" else spectra[..., : length // 2]


def test_two_polarisations_are_read_once_for_one_triangle(tmp_path):
    x = recordings.integers((2048, 8, 3, 2))
    pairs = stored(tmp_path / "x", np.stack([x.real, x.imag], -1).astype("i1"), chunks=(512, 8, 3, 2, 2))
    outcome = correlate.run(pairs, axes="time,antenna,channel,pol", threads=1)
    assert_close(outcome["vis"], np.einsum("tacp,tbcq->cpqab", x, x.conj())[None] / 2048)
    [report] = outcome.reports.values()
    assert (report.bytes_read, report.flops) == (pairs.nbytes, 8 * 3 * 2048 * 16 * 17 // 2)


@pytest.mark.parametrize("kind", ["flags", "weights"])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_flagged_sample_flags_the_spectra_that_it_touches(kind, taps):
    x, weights = random((8 * 42, 3, 2)), np.ones((8 * 42, 3))
    weights[[5, 100, 101], [0, 1, 1]] = 0
    weights[200:] *= 1 if kind == "flags" else [0.5, 1, 2]
    given = {
        kind: weights == 0 if kind == "flags" else weights,
        "weight_axes": "time,antenna",
        "exclude": [2],
    }
    spoilt = np.where(weights[..., None] == 0, np.nan, x)
    outcome = correlate.run(spoilt, channelise=8, taps=taps, integrate=160, **given)

    good = np.lib.stride_tricks.sliding_window_view(weights != 0, 8 * taps, 0)[::8].all(-1)[:40] * [1, 1, 0]
    y = (spectra_of(x * weights[..., None], 8, taps)[:40] * good[..., None, None]).reshape(2, 20, 3, 2, 8)
    w = (weights[4 * (taps - 1) :][:320] * good.repeat(8, 0)).reshape(2, 160, 3)
    sums = np.einsum("ita,itb->iab", w, w)[:, None, None] / 8
    assert_close(outcome["weight"], np.broadcast_to(sums, (2, 2, 8, 3, 3)))
    assert_close(outcome["vis"], np.einsum("isack,isbck->ickab", y, y.conj()) / np.where(sums, sums, np.inf))
    assert outcome.summary["samples_dropped"] == 16 - 8 * (taps - 1)


@pytest.mark.parametrize("sideband", [1, -1])
@pytest.mark.parametrize("is_complex", [True, False])
def test_a_recording_puts_a_tone_at_its_frequency_with_its_phase(tmp_path, is_complex, sideband):
    rate, zero = (2e6, 1400e6) if is_complex else (4e6, 1400e6 - sideband * 1e6)
    tone = 1400.25e6
    wave = 100 * np.exp(
        1j * sideband * (2 * np.pi * (tone - zero) * np.arange(4096)[:, None] / rate + [0.5, 0])
    )
    values = (wave if is_complex else wave.real)[..., None]
    path = recordings.dada(
        tmp_path / "x.dada", values, "<f4", TSAMP=1e6 / rate, BW=2 * sideband, OBS_OFFSET=0
    )
    outcome = correlate.run(path, channelise=16, taps=4)
    result = (
        outcome.to_xarray().isel(time=0, antenna=0, antenna_2=0, polarisation=0, polarisation_2=1).compute()
    )
    peak = result.isel(channel=abs(result.vis.values).argmax())
    assert (peak.frequency, np.angle(peak.vis)) == (tone, pytest.approx(0.5, abs=1e-3))
    assert outcome.summary["times_real_time"] > 0


def test_one_command_correlates_files_of_antennas_and_flags_their_lost_frames(tmp_path):
    x = recordings.integers((64, 3, 2, 4))
    for antenna in range(3):
        blocks = recordings.guppi_blocks(x[:, antenna], 16, OBSBW=4.0)
        (tmp_path / f"ant{antenna}.raw").write_bytes(b"".join(blocks[:1] + blocks[1 + (antenna == 1) :]))
    flags = ["--input-join", "antenna", "--input-slice", ":,8:,1:", "--out", str(tmp_path / "vis.zarr")]
    assert main(["workflow", "correlate", str(tmp_path / "ant*.raw"), *flags]) == 0
    w = np.ones((64, 3))
    w[16:32, 1] = 0
    y, sums, group = (
        (x * w[..., None, None])[8:, ..., 1:],
        w[8:].T @ w[8:],
        zarr.open_group(tmp_path / "vis.zarr"),
    )
    assert_close(group["vis"], np.einsum("tapc,tbqc->cpqab", y, y.conj())[None] / sums)
    assert_close(group["weight"], np.broadcast_to(sums, (1, 3, 2, 2, 3, 3)))
    assert group["frequency"][...].tolist() == [1399.5e6, 1400.5e6, 1401.5e6]
    assert group.attrs["observation"]["start_time"] == "2024-03-01T12:00:00.000008000"


# Delays


def test_tracking_keeps_the_fringes_of_10_km_baselines():
    x, options = sky.voltages(), {"channelise": 32, "taps": 4, **BAND, **sky.OBSERVED}
    tracked = sky.coherence(correlate.run(x, phase_centre=sky.CENTRE, integrate=1 << 15, **options)["vis"])
    assert tracked.real.min() > 0.99
    assert abs(sky.coherence(correlate.run(x, **options)["vis"])[1, 2]) < 0.2


DELAYS = np.array([0, 37.3, -5.5, 0.4]) / 1e6


@pytest.mark.parametrize("form", ["array", "quantity", "file", "pair", "rows"])
def test_each_form_of_delays_is_removed(tmp_path, form):
    seconds, drift = np.arange(1 << 15) / 1e6, np.array([0, 1, -2, 3]) * 1e-7 * (form in ("pair", "rows"))
    table = DELAYS + np.outer([0, 0.02], drift)  # which ends within a step of the data's end
    (tmp_path / "file").write_text(
        "antenna,delay (ns)\n" + "".join(f"{n},{1e9 * x}\n" for n, x in enumerate(DELAYS))
    )
    rows = (f"{n} {1e3 * time} {1e6 * table[at, n]}\n" for n in range(4) for at, time in enumerate([0, 0.02]))
    (tmp_path / "rows").write_text("antenna time_ms delay_us\n" + "".join(rows))
    forms = {"array": DELAYS, "quantity": (DELAYS * u.s).to(u.ns), "pair": ([0, 0.02], table)}
    x = sky.received(DELAYS + np.outer(seconds, drift), 1e6)
    options = {"channelise": 64, "taps": 4, "frequency": sky.FREQUENCY, "channel_width": 1e6}
    outcome = correlate.run(x, delays=forms.get(form, tmp_path / form), **options)
    assert sky.coherence(outcome["vis"]).real.min() > 0.99
    assert outcome["weight"][0, 0].diagonal().tolist() == [509, 508, 508, 509]


@pytest.mark.parametrize("sideband", ["upper", "lower"])
def test_delays_of_real_samples(sideband):
    x = sky.received(np.tile(DELAYS, (1 << 14, 1)), 1e6)  # whose band is moved to between 0 and 1 MHz
    padded = np.fft.fftshift(np.fft.fft(x if sideband == "upper" else x.conj(), axis=0), 0)
    real = np.fft.irfft(padded, 1 << 15, axis=0)
    options = {"axes": "time,antenna", "frequency": sky.FREQUENCY, "channel_width": 1e6, "sideband": sideband}
    outcome = correlate.run(real, channelise=64, taps=4, delays=DELAYS, **options)
    assert sky.coherence(outcome["vis"][:, 1:]).real.min() > 0.99


def test_channels_that_are_not_split_get_whole_samples_and_their_own_phase():
    delays, frequencies = np.array([0, 3e-6, -2e-6]), [150.1e6, 151.37e6]
    x = np.stack([sky.received(np.tile(delays, (512, 1)), 1e6, f) for f in frequencies], -1)
    vis = correlate.run(x, delays=delays, frequency=frequencies, sample_rate="1MHz")["vis"]
    assert sky.coherence(vis).real.min() > 0.99


@pytest.mark.parametrize("shape", [(3,), (3, 16), (3, 4, 2), (16, 3)])
def test_voltages_are_divided_by_gains_and_a_gain_of_zero_is_a_flag(shape):
    x, gains = random((64, 3, 4, 2)), random(shape, seed=1)
    given = np.moveaxis(gains, shape.index(3), 0)
    given[1] = 0
    divisors = given.reshape({1: (3, 1, 1, 1), 2: (3, 4, 1, 4), 3: (3, 4, 2, 1)}[len(shape)])
    outcome = correlate.run(x, axes="time,antenna,channel,pol", channelise=4, gains=gains)
    y = spectra_of(x, 4) / np.where(divisors, divisors, np.inf)
    assert_close(outcome["vis"], np.einsum("sacpk,sbcqk->ckpqab", y, y.conj())[None] / 16)
    assert not outcome["weight"][..., 1, :].any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"taps": 4}, "Give its length as channelise"),
        ({"delays": [0, 0, 0]}, "delays need channel_width or sample_rate"),
        ({"delays": [0, 1e-6], **BAND}, "Expected 3 antennas"),
        ({"delays": [0, 30, 60], **BAND}, "unit missing"),
        ({"delays": ([0, 1e-5], np.zeros((2, 3))), **BAND}, "delays cover 0 to 1e-05 s"),
        ({"delays": np.zeros((5, 3)), **BAND}, r"as \(times, delays\)"),
        ({"phase_centre": (1, 2), **BAND}, "phase_centre needs site, start_time, positions,"),
        ({"phase_centre": (1, 200)}, "declination"),
        ({"site": "5000000,1000000,3000000"}, "of a place on the Earth"),
        ({"start_time": "2024-03-01T12:00:00+02:00"}, "expected UTC"),
        ({"gains": np.ones((3, 3))}, "gain_axes"),
        ({"uvh5": "x.uvh5"}, "uvh5 needs site, start_time, positions, frequency, sample_rate"),
    ],
)
@pytest.mark.filterwarnings("ignore:without frequency")
def test_what_is_wrong_or_missing_is_named_before_any_work(tmp_path, monkeypatch, keywords, message):
    monkeypatch.chdir(tmp_path)
    with raises(ValueError, message):
        correlate.run(random((256, 3, 2)), "out", **keywords)
    assert not list(tmp_path.iterdir())


def test_a_run_that_an_earlier_release_began_keeps_its_products(tmp_path, monkeypatch):
    x, flags = random((64, 3, 2)), random((64, 3, 2), "f4") > 1
    options = {"axes": "time,antenna,pol", "flags": flags}
    with monkeypatch.context() as patch, cut_off("/vis/zarr.json"):
        patch.setattr(earlier_runs, "is_earlier", lambda *_: True)
        correlate.run(x, tmp_path / "out", **options)
    outcome = correlate.run(x, tmp_path / "out", **options)
    assert outcome.reports == {}
    assert_close(outcome["vis"], correlate.run(x, **options)["vis"][...])


# Beams


@pytest.mark.parametrize("mvdr", [False, True])
@pytest.mark.parametrize("feeds", ["linear", "circular"])
def test_a_tracked_beam_has_the_sources_stokes_parameters(feeds, mvdr):
    i, q, u, v = expected = np.array([4, 1, -2, 0.5])
    coherency = (
        [[i + q, u + 1j * v], [u - 1j * v, i - q]]
        if feeds == "linear"
        else [[i + v, q + 1j * u], [q - 1j * u, i - v]]
    )
    waves = np.stack([sky.voltages(seed=seed) for seed in (1, 2)], -1) / 2**0.5
    x, gains = waves @ np.linalg.cholesky(np.array(coherency) / 2).T, random((4, 2)) + 3
    options = {
        "axes": "time,antenna,pol",
        "phase_centre": sky.CENTRE,
        "gains": gains,
        "feeds": feeds,
        "mvdr": mvdr,
    }
    options |= {
        "channelise": 16,
        "taps": 4,
        "window": np.sinc(np.arange(64) / 16 - 2),
        "loading": 1,
        **BAND,
        **sky.OBSERVED,
    }
    stokes = beamform.run(x * gains, stokes="IQUV", **options)["stokes"]
    gain = (options["window"] ** 2).sum() / 16
    np.testing.assert_allclose(stokes[0, :, 0].mean(axis=0), gain * expected, atol=0.05)
    assert_close(beamform.run(x * gains, stokes="I", **options)["stokes"], stokes[..., :1], 1e-4)


def test_beams_around_a_phase_centre_count_from_it():
    offsets = np.radians([[0, 0], [0, 0.003], [0, -0.003], [0.003, 0]])
    x = sky.voltages((sky.CENTRE[0], sky.CENTRE[1] + 0.003), 1 << 13)
    directions = {"l": offsets[:, 0], "m": offsets[:, 1]}
    options = {"channelise": 32, "taps": 4, "integrate": 2048, **BAND, **sky.OBSERVED}
    outcome = beamform.run(x, phase_centre=sky.CENTRE, directions=directions, **options)
    assert outcome.summary["strongest"]["beam"] == 1


def test_stokes_needs_two_polarisations():
    with raises(ValueError, "needs two polarisations"):
        beamform.run(random((8, 4)), positions=sky.POSITIONS, directions=[0, 0, 1], frequency=1e9, stokes="I")


# MRI


@pytest.mark.parametrize(("calibration", "region"), [(6, np.s_[:, 7:13, 5:11]), ("5,99", np.s_[:, 8:13])])
def test_virtual_coils_come_from_the_calibration_region_after_whitening(calibration, region):
    mixing = random((4, 4), seed=2)
    x, noise = random((4, 21, 16)), np.tensordot(mixing, random((4, 5, 60), seed=1), 1)
    matrix = coils.run(x, virtual_coils=2, calibration=calibration, noise=noise)["matrix"][...]
    samples, centre = noise.reshape(4, -1).astype(complex), x[region].reshape(4, -1)
    covariance = samples @ samples.conj().T / 300
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), centre)
    assert_close(matrix @ covariance @ matrix.conj().T, np.eye(2), 1e-4)
    assert_close(np.linalg.norm(matrix @ centre, axis=1), np.linalg.svd(whitened)[1][:2], 1e-4)
