"""UVH5 against pyuvdata, and FITS against astropy's WCS."""

import signal

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.time import Time
from astropy.wcs import WCS
from pyuvdata import UVData

from dcgemm.workflows import correlate, image, named
from dcgemm.workflows.radio.observation import offline
from tests import recordings
from tests.compatibility.cases import printed
from tests.mishaps import Hold, held_process
from tests.oracle import raises, random
from tests.workflows import sky

OPTIONS = {"channelise": 32, "taps": 4, "frequency": sky.FREQUENCY, "channel_width": sky.RATE, **sky.OBSERVED}
SOURCE = sky.CENTRE[0] + 0.02, sky.CENTRE[1] - 0.01
COMPACT = random((12, 3), "f8") * [6, 6, 0.5]


@pytest.fixture(autouse=True)
def _offline():
    with offline():
        yield


def read(path):
    data = UVData.from_file(path, run_check=False)
    assert data.check(
        strict_uvw_antpos_check=True, check_autos=True, allow_flip_conj=False, check_freq_spacing=False
    )
    return data


@pytest.mark.filterwarnings("error", "ignore:Recalculating uvw_array")
@pytest.mark.parametrize("centre", [sky.CENTRE, None])
def test_pyuvdata_finds_the_geometry_and_the_phases_of_a_source(tmp_path, centre):
    positions = sky.POSITIONS if centre else COMPACT
    options = OPTIONS | {"positions": positions, "phase_centre": centre, "integrate": 4096}
    correlate.run(sky.voltages(SOURCE, 1 << 14, positions), uvh5=tmp_path / "x.uvh5", **options)
    data = read(tmp_path / "x.uvh5")
    np.testing.assert_allclose(data.telescope.get_enu_antpos(), positions, atol=1e-6)
    assert (
        abs(Time(data.time_array[0], format="jd") - Time(sky.START) - (2048 + 48) / sky.RATE * u.s)
        < 50 * u.us
    )
    assert (data.integration_time[0], data.channel_width[0], data.freq_array[16]) == (1 / 16, 2048, 1.4e9)

    afresh = data.copy()
    afresh.set_lsts_from_time_array()
    afresh._set_app_coords_helper()
    afresh.set_uvws_from_antenna_positions(update_vis=False)
    # pyuvdata finds north over a whole degree, which turns u and v by some arcseconds.
    assert (abs(data.uvw_array - afresh.uvw_array) < [0.5, 0.5, 1e-3]).all()
    assert abs(np.angle(data.data_array)).max() > 1
    data.phase(lon=np.radians(SOURCE[0]), lat=np.radians(SOURCE[1]), cat_name="source", epoch=2000)
    assert abs(np.angle(data.data_array.mean(axis=1))).max() < 0.02


@pytest.mark.parametrize("block_bytes", [100, 700, 6000, 1 << 20])
@pytest.mark.parametrize(("feeds", "names"), [("linear", "xy"), ("circular", "rl")])
def test_each_product_flag_and_count_is_in_its_place(tmp_path, monkeypatch, feeds, names, block_bytes):
    monkeypatch.setattr(named, "BLOCK_BYTES", block_bytes)
    x, flags = random((64, 4, 3, 2)), np.zeros((64, 4, 1, 2), bool)
    flags[:32, 1, 0, 0] = flags[40, 2, 0, 1] = True
    options = OPTIONS | {"channelise": 2, "taps": 1, "integrate": 32, "axes": "time,antenna,channel,pol"}
    outcome = correlate.run(x, flags=flags, feeds=feeds, uvh5=tmp_path / "x.uvh5", **options)
    data = read(tmp_path / "x.uvh5")
    np.testing.assert_array_equal(data.freq_array, outcome["frequency"][...].ravel())
    vis, weight = (outcome[name][...].reshape(2, 6, 2, 2, 4, 4) for name in ("vis", "weight"))
    for p, q, i, j in np.ndindex(2, 2, 4, 4):
        key = i, j, names[p] + names[q]
        if i <= j:
            np.testing.assert_array_equal(data.get_data(key, squeeze="none")[..., 0], vis[..., q, p, j, i])
            np.testing.assert_array_equal(data.get_nsamples(key), weight[..., p, q, i, j] / 16)
            np.testing.assert_array_equal(data.get_flags(key), weight[..., p, q, i, j] == 0)


def test_a_file_replaces_only_itself(tmp_path):
    x, path = random((256, 4)), tmp_path / "x.uvh5"
    np.save(tmp_path / "x.npy", x)
    for _ in range(2):
        correlate.run(x, uvh5=path, **OPTIONS)
    with raises(FileExistsError, "not made from this output"):
        correlate.run(x, tmp_path / "other", uvh5=path, **OPTIONS)
    with raises(ValueError, "would destroy it"):
        correlate.run(tmp_path / "x.npy", uvh5=tmp_path / "x.npy", overwrite=True, **OPTIONS)
    with raises(ValueError, "no place for the axis 'range'"):
        correlate.run(random((256, 4, 2)), axes="time,antenna,range", uvh5=tmp_path / "y.uvh5", **OPTIONS)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["x.npy", "x.uvh5", "x.uvh5.zarr"]


def peak_of(hdu):
    plane = np.nan_to_num(hdu.data).mean(axis=0)
    row, column = np.unravel_index(plane.argmax(), plane.shape)
    return WCS(hdu.header).celestial.pixel_to_world(column, row)


@pytest.mark.filterwarnings("ignore::astropy.wcs.FITSFixedWarning")
@pytest.mark.parametrize("given", ["x.uvh5", "x.uvh5.zarr", "theirs.uvh5"])
@pytest.mark.parametrize(
    ("centre", "source", "extent"), [(sky.CENTRE, (110.8, -44.5), 0.03), (None, (100, -20), 0.5)]
)
def test_a_source_is_at_its_place_in_the_fits_image(tmp_path, centre, source, extent, given):
    positions = COMPACT if centre else COMPACT / 10
    options = OPTIONS | {"positions": positions, "phase_centre": centre, "integrate": 512, "channelise": 4}
    correlate.run(sky.voltages(source, 1100, positions), uvh5=tmp_path / "x.uvh5", **options)
    theirs = read(tmp_path / "x.uvh5")
    theirs.conjugate_bls("u>0")
    theirs.reorder_blts("baseline")
    theirs.write_uvh5(tmp_path / "theirs.uvh5")
    image.run(tmp_path / given, fits=tmp_path / "sky.fits", extent=extent, pixels=201)
    with fits.open(tmp_path / "sky.fits") as hdus:
        hdus.verify("exception")
        assert len(hdus) == 2
        for hdu in hdus:
            assert peak_of(hdu).separation(SkyCoord(*source, unit="deg")).rad < 0.8 * extent / 100
            assert WCS(hdu.header).spectral.pixel_to_world_values(2) == pytest.approx(sky.FREQUENCY)


def test_fits_asks_for_the_site_and_the_time(tmp_path):
    with raises(ValueError, "fits needs site, start_time"):
        image.run(np.eye(4), positions=sky.POSITIONS, frequency=1e8, fits=tmp_path / "x.fits")


def test_one_command_takes_a_recording_to_uvh5_and_survives_a_kill(tmp_path):
    x = np.round(20 * sky.voltages(samples=1 << 19))[..., None]
    fields = {
        "NANT": 4,
        "NPOL": 1,
        "TSAMP": 1e6 / sky.RATE,
        "BW": sky.RATE / 1e6,
        "UTC_START": sky.START.replace("T", "-"),
    }
    np.savetxt(tmp_path / "positions.txt", sky.POSITIONS)
    command = ["workflow", "correlate", str(recordings.dada(tmp_path / "obs.dada", x, **fields))]
    command += [
        "--channelise=512",
        "--taps=4",
        "--integrate=8192",
        "--site",
        "-30.7,21.4,1050",
        "--phase-centre=110,-45",
    ]
    command += [
        f"--{flag}={tmp_path / name}"
        for flag, name in [("positions", "positions.txt"), ("uvh5", "x.uvh5"), ("plot", "x.png")]
    ]
    command += ["--threads=1", "--memory=32MiB"]
    with held_process(Hold(tmp_path / "signals", "/means/.*/records/", after=1), command) as process:
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert not (tmp_path / "x.uvh5").exists()
    reports = printed(*command)["reports"]
    assert 0 < reports["work/means"]["flops_resumed"] < reports["work/means"]["flops"]
    fringes = read(tmp_path / "x.uvh5").get_data(1, 2)[:, 30:-30]
    assert fringes.mean() == pytest.approx(abs(fringes).mean(), rel=0.03)
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_real_samples_hold_a_band_of_half_their_rate(tmp_path):
    options = {"frequency": 1e8, "channel_width": 1e4, **sky.OBSERVED, "positions": COMPACT[:3]}
    options |= {"axes": "time,antenna,channel,polarisation", "phase_centre": None}
    x = random((64, 3, 2, 2), "f4")
    correlate.run(x, uvh5=tmp_path / "x.uvh5", **options)
    data = read(tmp_path / "x.uvh5")
    assert (data.channel_width[0], data.integration_time[0]) == (1e4, 64 / 2e4)
    with raises(ValueError, "Give its length as channelise"):
        correlate.run(x, delays=[0, 0, 1e-4], **options)
    with raises(ValueError, "would destroy it"):
        correlate.run(x, uvh5=tmp_path / "x.png", plot=tmp_path / "x.png", **options)
    with raises((TypeError, ValueError), "exported file"):
        correlate.run(x, uvh5=True, **options)
