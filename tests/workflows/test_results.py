"""Each workflow against NumPy in double precision, and against its known answer."""

import numpy as np
import pytest
import xarray

import dcgemm
from dcgemm.workflows import beamform, coils, correlate, image, simulation
from tests.signals import (
    ANTENNAS,
    CHANNELS,
    FREQUENCIES,
    LIGHT,
    POSITIONS,
    TIMES,
    assert_close,
    integrations,
    noise,
    pairs,
    steering,
    with_names,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STORED, X = pairs(TIMES, ANTENNAS, CHANNELS)
FLAGS = np.random.default_rng(3).random(X.shape) < 0.2
ARRAY = {"positions": POSITIONS, "frequency": "150MHz", "channel_width": "1 MHz"}
XST, CAL_TABLE = "20170621_072634_sb350_xst.dat", "CalTable-509-LBA_SPARSE_EVEN-10_90.dat"


def sums(x, length):
    x = integrations(x, length)
    return np.einsum("itac,itbc->icab", x, x.conj())


def unit_vectors(count):
    vectors = np.random.default_rng(4).standard_normal((count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_correlate_takes_stored_names_in_any_order_and_xarray_opens_the_result(tmp_path, out):
    path = with_names(tmp_path / "x", STORED.transpose(2, 0, 1, 3), "Freq time ant part", (2, 30, 5, 2))
    outcome = correlate.run(path, out, integrate=32, frequency=FREQUENCIES, attrs={"site": "A"}, verify=True)
    opened = xarray.open_zarr(out)
    assert opened.vis.dims == ("time", "channel", "antenna", "antenna_2")
    assert_close(opened.vis.values, sums(X, 32) / 32)
    assert opened.vis.start.values.tolist() == [0, 32, 64]
    assert opened.vis.frequency.values.tolist() == FREQUENCIES.tolist()
    assert (opened.frequency.units, opened.site, outcome.summary["samples_dropped"]) == ("Hz", "A", 4)
    assert outcome.reports["vis"].verification["ok"]


def test_correlate_divides_each_baseline_by_its_own_weight(tmp_path):
    gains = np.array([1, 0.5, 2, 1, 3])
    weights = with_names(tmp_path / "weights", gains, "antenna")
    outcome = correlate.run(
        np.where(FLAGS, np.nan, X), integrate=50, flags=FLAGS, weights=weights, exclude="3"
    )
    w = ~FLAGS * (gains * [1, 1, 1, 0, 1])[:, None]
    assert_close(outcome["weight"], weight := sums(w, 50))
    assert_close(outcome["vis"], sums(w * X, 50) / np.where(weight, weight, 1))


def test_correlate_crosses_the_polarisations_of_four_bit_samples():
    nibbles = np.random.default_rng(5).integers(0, 256, (2, TIMES, ANTENNAS), np.uint8)
    x = np.asarray(dcgemm.samples(nibbles, "ci4")).astype(complex)
    outcome = correlate.run(dcgemm.samples(nibbles, "ci4"), axes="pol,time,antenna", exclude=[0])
    x[..., 0] = 0
    assert_close(outcome["vis"], np.einsum("pta,qtb->pqab", x, x.conj())[None] / TIMES)
    assert outcome["weight"][0, 0, 1, :, 1].tolist() == [0] + [TIMES] * 4


@pytest.mark.parametrize("coarse", [False, True])
def test_channelising_puts_a_tone_at_its_frequency(coarse):
    tone = 200 * np.exp(2j * np.pi * 0.25 * np.arange(TIMES))[:, None, None]
    x = (X + tone).astype(np.complex64)[..., slice(None) if coarse else 0]
    result = correlate.run(x, channelise=8, frequency=150e6, channel_width=1e6).to_xarray()
    spectra = np.fft.fftshift(np.fft.fft(integrations(x, 8), axis=1, norm="ortho"), axes=1)
    assert_close(result.vis.values, np.einsum("sfa...,sfb...->...fab", spectra, spectra.conj())[None] / 12)
    power = abs(result.vis.isel(time=0, antenna=0, antenna_2=0)).values
    assert result.frequency.values.reshape(-1, 8)[0, power.reshape(-1, 8)[0].argmax()] == 150.25e6


def test_a_simulated_sources_delay_comes_back(tmp_path):
    summary = correlate.run(simulate="2MiB", plot=tmp_path / "delay.png").summary
    expected = np.arange(64) * 20 * np.sin(np.radians(30)) / LIGHT * 1e9  # the wave comes from the west
    np.testing.assert_allclose(summary["delays_ns"], expected, atol=4)
    assert (tmp_path / "delay.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("beams", "from_covariance"), [(2, False), (40, True)])
@pytest.mark.parametrize("flagged", [False, True])
def test_conventional_beams_are_the_same_by_either_route(beams, from_covariance, flagged):
    directions, w = unit_vectors(beams), ~FLAGS if flagged else np.ones(X.shape)
    more = {"flags": FLAGS} if flagged else {}
    outcome = beamform.run(STORED, directions=directions, integrate=50, keep_voltages=True, **ARRAY, **more)
    gain = np.sqrt((integrations(w, 50).sum(axis=2) ** 2).mean(axis=1))[..., None, None]
    voltages = np.einsum("cba,itac->icbt", steering(directions).conj(), integrations(w * X, 50)) / gain
    assert_close(outcome["voltages"], voltages)
    assert_close(outcome["power"], (abs(voltages) ** 2).mean(axis=-1))
    assert ("work/covariance" in outcome.reports) == from_covariance


def test_mvdr_leaves_out_dead_antennas_and_keeps_going_past_flagged_channels():
    directions, alive = unit_vectors(4), [0, 1, 3, 4]
    stored = STORED * np.isin(np.arange(ANTENNAS), alive)[:, None, None]
    flags = {"flags": [0, 0, 1], "weight_axes": "channel"}
    outcome = beamform.run(stored, directions=directions, mvdr=True, keep_voltages=True, **ARRAY, **flags)
    x, a = X[:, alive, :2], steering(directions)[:2, :, alive]
    r = sums(x, TIMES)[0] / TIMES
    q = np.linalg.inv(r + 1e-3 * np.einsum("caa->c", r)[:, None, None] / 4 * np.eye(4))
    u = np.einsum("cij,cbj->cbi", q, a) / np.einsum("cbi,cij,cbj->cb", a.conj(), q, a)[..., None]
    y = np.einsum("cba,tac->cbt", u.conj(), x)
    assert_close(outcome["coefficients"][0, :2], np.insert(u, 2, 0, axis=-1))
    assert_close(outcome["voltages"][0, :2], y)
    assert_close(outcome["power"][0, :2], (abs(y) ** 2).mean(axis=-1))
    assert np.isnan(outcome["power"][0, 2]).all()


def test_mvdr_holds_the_target_and_nulls_the_jammer(tmp_path):
    outcome = beamform.run(simulate="2MiB", directions=[10, 0], mvdr=True, plot=tmp_path / "beams.png")
    line = np.outer(np.arange(64), [LIGHT / 1.4e9 / 2, 0, 0])
    sources = np.array([[np.sin(angle), np.cos(angle), 0] for angle in np.radians([10, 15])])
    a = steering(sources, line, outcome["frequency"][:])
    target, jammer = np.einsum("ca,csa->sc", outcome["coefficients"][0, :, 0].conj(), a)
    np.testing.assert_allclose(target, 1, atol=1e-5)
    assert 20 * np.log10(abs(jammer).max()) == pytest.approx(outcome.summary["jammer_gain_db"], abs=0.1)
    assert outcome.summary["jammer_gain_db"] < -30
    assert (
        20 * np.log10(abs(np.vecdot(a[:, 0], a[:, 1]) / 64).min()) > -23
    )  # a conventional beam would not do
    assert outcome.summary["strongest"]["power"] == pytest.approx(8, rel=0.3)


def test_a_singular_covariance_needs_loading():
    few = {"directions": unit_vectors(2), "mvdr": True, "integrate": 2, **ARRAY}
    assert np.isfinite(beamform.run(STORED[:4], **few)["coefficients"][...]).all()
    with pytest.raises(ValueError, match="singular with loading=0"):
        beamform.run(STORED[:4], loading=0, **few)


def test_image_follows_its_equation():
    v = sums(X, 50).astype(np.complex64)
    gains, weights = noise(CHANNELS, ANTENNAS), np.random.default_rng(6).random((ANTENNAS, ANTENNAS))
    gains[0, 1], v[1, 2, 0, 3] = 0, np.nan
    order = {"axes": "antenna_2 channel antenna time", "weight_axes": "antenna antenna_2"}
    outcome = image.run(
        v.transpose(3, 1, 2, 0), gains=gains, weights=weights, exclude=4, pixels=6, **order, **ARRAY
    )
    north, east = np.meshgrid(*[np.linspace(-1, 1, 6)] * 2, indexing="ij")
    with np.errstate(all="ignore"):
        a = steering(np.stack([east, north, np.sqrt(1 - east**2 - north**2)], axis=-1))
        calibrated = v / gains[:, :, None] / gains[:, None, :].conj()
    w = weights * np.isfinite(calibrated) * (1 - np.eye(ANTENNAS))
    w[..., 4, :] = w[..., 4] = 0
    sky = np.einsum("cmla,tcab,cmlb->tcml", a.conj(), w * np.nan_to_num(calibrated, posinf=0, neginf=0), a)
    assert_close(outcome["image"], sky.real / w.sum(axis=(2, 3))[..., None, None])


def test_image_takes_what_correlate_wrote_and_shows_the_source_at_its_power(tmp_path):
    a = steering(np.array([[0.6, -0.2, np.sqrt(0.6)]]))[:, 0].T
    x = 3 * np.exp(2j * np.pi * np.random.default_rng(7).random((TIMES, 1, CHANNELS, 2))) * a[..., None]
    flags = {"flags": FLAGS[..., None], "axes": "time antenna channel polarisation"}
    correlate.run(x.astype(np.complex64), tmp_path / "vis", frequency=FREQUENCIES, **flags)
    outcome = image.run(tmp_path / "vis", positions=POSITIONS, pixels=11)
    assert outcome.summary["peaks"][0] == pytest.approx({"l": 0.6, "m": -0.2, "power": 9})


def test_the_simulated_sky_comes_back(tmp_path):
    summary = image.run(simulate=1, pixels=41, plot=tmp_path / "sky.png").summary
    for peak, source in zip(summary["peaks"], summary["simulated_sources"], strict=True):
        assert peak == pytest.approx(source, rel=0.03)


def test_lofar_files_show_cas_a_cyg_a_and_the_sun(shared_data, tmp_path):
    lofar, slots = shared_data / "lofar", tmp_path / XST
    matrix = np.fromfile(lofar / XST, "<c16")
    np.concatenate([matrix, 2 * matrix]).tofile(slots)
    station = {"positions": lofar / "rs509_lba_sparse_even_enu.csv", "gains": lofar / CAL_TABLE}
    outcome = image.run(slots, **station)
    found = [(peak["l"], peak["m"]) for peak in outcome.summary["peaks"]]
    np.testing.assert_allclose(found, [(-0.311, 0.180), (-0.757, 0.369), (0.810, -0.109)], atol=0.02)
    # Two polarisations of the baselines between 47 antennas, since one is dead.
    assert outcome.summary["peaks"][0]["power"] == pytest.approx(5.04e8 / (2 * 47 * 46), rel=0.001)
    opened = outcome.to_xarray()
    assert opened.image.dims == ("time", "m", "l")
    assert opened.frequency == 68.359375e6
    assert_close(opened.image[1].values, 2 * opened.image[0].values)


@pytest.mark.parametrize(
    ("name", "shape", "more", "cause"),
    [
        ("a_sb300_xst.dat", (10, 9), {}, "cut short"),
        ("a_sb300_xst.dat", (20, 20), {}, "does not hold Hermitian matrices of 10 receivers"),
        ("a_xst.dat", (10, 10), {"rcu_mode": 3}, "Give subband"),
        ("a_sb300_xst.dat", (10, 10), {}, "Give rcu_mode"),
        ("a_acc_512x96x96.dat", (10, 10), {}, "ACC"),
    ],
)
def test_a_lofar_file_that_would_be_misread_is_refused(tmp_path, name, shape, more, cause):
    square = noise(shape[0], shape[0]).astype("<c16")
    (square + square.conj().T)[:, : shape[1]].tofile(tmp_path / name)
    with pytest.raises(ValueError, match=cause):
        image.run(tmp_path / name, positions=POSITIONS, **more)


@pytest.mark.parametrize(("mode", "megahertz"), [(3, 50), (5, 150), (6, 200), (7, 250)])
def test_a_calibration_table_gives_the_band(tmp_path, mode, megahertz):
    np.ones((10, 10), "<c16").tofile(xst := tmp_path / "a_xst.dat")
    header = f"HeaderStart\nCalTableHeader.Observation.Mode = {mode}\nHeaderStop\n".encode()
    (table := tmp_path / "CalTable.dat").write_bytes(header + np.ones((512, 10), "<c16").tobytes())
    assert (
        image.run(xst, positions=POSITIONS, gains=table, subband=256, pixels=3)["frequency"][()]
        == megahertz * 1e6
    )


def centred_image(kspace, axes):
    return np.fft.fftshift(np.fft.ifftn(np.fft.ifftshift(kspace, axes), axes=axes, norm="ortho"), axes)


def test_coils_whitens_and_compresses_each_slice_of_a_volume():
    scan, mixing = noise(6, 40, seed=1), noise(6, 6, seed=2) + 3 * np.eye(6, dtype=np.complex64)
    k, scan = np.einsum("ij,sjezyx->siezyx", mixing, noise(2, 6, 2, 3, 5, 4)), mixing @ scan
    flags = np.random.default_rng(8).random((3, 5, 4)) < 0.2
    more = {"axes": "kx coil ky slice kz echo", "flags": flags, "weight_axes": "kz ky kx", "noise": scan}
    result = coils.run(k.transpose(5, 1, 4, 0, 3, 2), virtual_coils=2, **more).to_xarray()
    white = np.einsum(
        "ij,sjezyx->siezyx", np.linalg.inv(np.linalg.cholesky(scan @ scan.conj().T / 40)), k * ~flags
    )
    _, singular, rows = np.linalg.svd(white.reshape(2, 6, -1).astype(complex), full_matrices=False)
    best = (singular[..., None] * rows)[:, :2].reshape(2, 2, 2, 3, 5, 4)
    assert_close(result.energy.values, singular**2 / (singular**2).sum(axis=1, keepdims=True))
    compressed = result.kspace.transpose("slice", "virtual_coil", "echo", "kz", "ky", "kx").values
    assert_close(abs(compressed), abs(best), 1e-4)
    assert_close(compressed, np.einsum("svc,scezyx->svezyx", result.matrix.values, k * ~flags))
    assert_close(result.image.values, np.linalg.norm(centred_image(best, (3, 4, 5)), axis=1), 1e-4)


def test_the_simulated_phantom_comes_back_from_its_four_modes(tmp_path):
    outcome = coils.run(simulate=1, energy=0.999, plot=tmp_path / "coils.png")
    assert outcome.summary["virtual_coils"] == outcome.summary["simulated_rank"] == 4
    assert_close(outcome["image"][0], simulation.ellipses(), 0.01)


def test_three_virtual_coils_keep_95_percent_of_a_measured_brain(shared_data):
    outcome = coils.run(path := shared_data / "mri" / "cartesian_ksp.npy", virtual_coils=3)
    assert f"{outcome.summary['energy_kept']:.1%}" == "95.0%"
    kept = (outcome["image"][...].astype(float) ** 2).sum() / (abs(np.load(path)).astype(float) ** 2).sum()
    assert kept == pytest.approx(outcome.summary["energy_kept"], rel=1e-5)
