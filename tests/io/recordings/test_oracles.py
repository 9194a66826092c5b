"""Recordings against baseband and sigmf, on their samples and on files that they write."""

import warnings

import astropy.units as u
import baseband.dada
import baseband.data
import baseband.guppi
import baseband.vdif
import numpy as np
import pytest
import sigmf
from astropy.time import Time
from astropy.utils import iers

import dcgemm
from tests.oracle import raises, random
from tests.recordings import integers, read

START = Time("2021-06-30T23:59:59", precision=9)
ORDER = "time", "thread", "polarisation", "channel"


@pytest.fixture(autouse=True)
def _offline():
    with iers.conf.set_temp("auto_download", False), iers.conf.set_temp("auto_max_age", None):
        yield


def assert_as_baseband(files, format, **options):
    with getattr(baseband, format).open(files, "rs", **options) as stream:
        expected, start, rate = stream.read(), stream.start_time, stream.sample_rate
    np.testing.assert_allclose(read(files, *ORDER, **options), expected, rtol=3e-7)
    attrs = dcgemm.recording(files, **options).attrs
    assert attrs["sample_rate"] == pytest.approx(rate.to_value(u.Hz), rel=1e-12)
    assert abs(Time(attrs["start_time"]) - start) < 1 * u.us  # the headers give it twice, and round


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("DADA", "dada", {}),
        ("MEERKAT_DADA", "dada", {}),
        ("PUPPI", "guppi", {}),
        ("VDIF", "vdif", {}),
        ("MWA_VDIF", "vdif", {"sample_rate": 1.28 * u.MHz}),
        ("AROCHIME_VDIF", "vdif", {"sample_rate": 390625 * u.Hz}),
        ("BPS1_VDIF", "vdif", {"sample_rate": 8 * u.MHz}),
    ],
)
def test_basebands_samples_give_its_values(name, format, options):
    path = getattr(baseband.data, f"SAMPLE_{name}")
    assert_as_baseband(path, format, **options)
    np.testing.assert_array_equal(dcgemm.open(path), read(path, **options))


@pytest.mark.filterwarnings("ignore:.*cut off")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("VLBI_VDIF", "threads that are not synchronous"),
        ("DRAO_CORRUPT", "bits per sample 5, a variant"),
        ("VEGAS", "no whole frame of GUPPI"),
        ("BLC", "no whole frame of GUPPI"),
        ("MARK4", "is Mark 4"),
        ("MARK5B", "is Mark 5B"),
    ],
)
def test_its_other_samples_are_refused_by_name(name, message):
    with raises(ValueError, message):
        dcgemm.recording(getattr(baseband.data, f"SAMPLE_{name}"))


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("is_complex", [True, False])
@pytest.mark.parametrize(("polarisations", "channels"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("format", ["dada", "guppi"])
def test_dada_and_guppi_that_baseband_writes(tmp_path, format, polarisations, channels, is_complex, one_file):
    options = {"bps": 8, "npol": polarisations, "nchan": channels, "samples_per_frame": 64, "squeeze": False}
    if format == "guppi":  # whose samples baseband takes as real if there is one channel
        options |= {"nchan": channels + 1 if is_complex else 1, "pktsize": 16}
        options = {"sample_shape": (options.pop("npol"), options.pop("nchan"))} | options
        if polarisations == 1:
            options["pktfmt"] = "SIMPLE"
        values = integers((12 * 64, *options["sample_shape"]))
    else:
        options["complex_data"], values = is_complex, integers((12 * 64, polarisations, channels))
    name = str(tmp_path / (f"obs.{format}" if one_file else f"obs.{{file_nr:d}}.{format}"))
    many = {"frames_per_file": 1} if format == "guppi" and not one_file else {}
    with getattr(baseband, format).open(
        name, "ws", time=START, sample_rate=1 * u.MHz, **options, **many
    ) as stream:
        stream.write(values if is_complex else values.real)
    files = [str(tmp_path / f"obs.{number}.{format}") for number in range(12)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*NPOL 2")
        assert_as_baseband(name if one_file else files, format)
        np.testing.assert_array_equal(
            read(tmp_path / "obs*", *ORDER), (values if is_complex else values.real).squeeze()
        )


@pytest.mark.parametrize("is_complex", [True, False])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize(("edv", "threads", "channels"), [(0, 3, 4), (1, 1, 1), (False, 2, 8)])
def test_vdif_that_baseband_writes(tmp_path, edv, threads, channels, bits, is_complex):
    values, path = random((8000, threads, channels), "c8" if is_complex else "f4"), str(tmp_path / "obs.vdif")
    options = {"edv": edv, "nthread": threads, "nchan": channels, "bps": bits, "complex_data": is_complex}
    start = START + 0.64 * u.s
    with baseband.vdif.open(
        path, "ws", time=start, sample_rate=8 * u.kHz, samples_per_frame=320, squeeze=False, **options
    ) as stream:
        stream.write(values)
    assert_as_baseband(path, "vdif", sample_rate=8 * u.kHz)
    assert dcgemm.recording(path).attrs["sample_rate"] == 8000


TYPES = [
    "i8",
    "u8",
    *(f"{kind}_{order}e" for kind in ("i16", "u16", "i32", "u32", "f32", "f64") for order in "lb"),
]


@pytest.mark.parametrize("form", ["pair", "archive"])
@pytest.mark.parametrize("datatype", [number + kind for number in "rc" for kind in TYPES])
def test_sigmf_that_sigmf_writes(tmp_path, datatype, form):
    kind, bits = datatype[1], int(datatype[2:].partition("_")[0])
    dtype = np.dtype(f"{'>' if datatype.endswith('be') else '<'}{kind}{bits // 8}")
    shape, full = (50, 3, 1 + (datatype[0] == "c")), 1 if kind == "f" else 2 ** (bits - 1)
    (np.random.default_rng(0).uniform(-full, full, shape) + full * (kind == "u")).astype(dtype).tofile(
        data := tmp_path / "obs.sigmf-data"
    )
    written = sigmf.SigMFFile(
        data_file=data,
        global_info={"core:datatype": datatype, "core:num_channels": 3, "core:sample_rate": 2e6},
    )
    written.add_capture(0, {"core:frequency": 915e6, "core:datetime": "2024-03-01T12:00:00.25Z"})
    written.tofile(path := tmp_path / ("obs.sigmf-meta" if form == "pair" else "whole.sigmf"))
    view = dcgemm.recording(path)
    np.testing.assert_allclose(np.asarray(view) / full, written.read_samples(), atol=3e-7)  # which it scales
    assert view.dims == ("time", "channel")
    assert view.attrs == {
        "sample_rate": 2e6,
        "frequency": 915e6,
        "start_time": "2024-03-01T12:00:00.250000000",
    }


def test_attributes_follow_a_view_or_are_left_out():
    dada, vdif, puppi = map(
        dcgemm.recording, (baseband.data.SAMPLE_DADA, baseband.data.SAMPLE_VDIF, baseband.data.SAMPLE_PUPPI)
    )
    assert "frequency" in dada.attrs
    assert "frequency" not in dada.channelise("time", 8)[:, 0].attrs
    assert (dada.attrs["sideband"], dada.conj().attrs["sideband"]) == ("upper", "lower")
    assert dcgemm.concatenate([vdif[:, 5:], vdif[:, 2:4]], "thread").attrs["threads"] == [5, 6, 7, 2, 3]
    assert "frequency" not in dcgemm.stack([dada, dada], 1, name="channel").attrs
    adjacent = dcgemm.stack([puppi[:, 1], puppi[:, 2]], 1, name="channel")
    assert adjacent.attrs["frequency"] == puppi[:, 1:].attrs["frequency"]
