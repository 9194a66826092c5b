"""The variants of recordings that no oracle writes, with their gaps and their faults."""

import contextlib
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.io.recordings.vdif_frames import REACH
from tests import recordings
from tests.oracle import assert_product, raises
from tests.recordings import as_bytes, dada, guppi, guppi_blocks, integers, read, sigmf, vdif_frames

ORDER = "time", "polarisation", "antenna", "channel"
X = integers((48, 2, 6))
CODES = np.random.default_rng(0).integers(1, 256, (8 * 3000, 2, 2), np.uint8)


def assert_gaps(view, expected, *absent):
    """The samples at these times are zero and flagged, and all others are in their places."""
    present = np.ones(expected.shape, bool)
    for span in absent:
        present[span] = False
    np.testing.assert_array_equal(view, expected * present)
    np.testing.assert_array_equal(view.present(), present)
    assert "frame_axes" in view.attrs


# DADA


@pytest.mark.parametrize(
    ("dtype", "fields"), [("<i2", {}), (">i2", {"ENDIAN": "BIG"}), ("<f4", {"NBIT": -32})]
)
def test_dada_of_other_types(tmp_path, dtype, fields):
    np.testing.assert_array_equal(read(dada(tmp_path / "x", X, dtype, **fields), *ORDER), X)


def test_dada_states_its_order_band_and_time(tmp_path):
    fields = {"ORDER": "TFAP", "NCHAN": 2, "NANT": 3, "NPOL": 2, "BW": -4, "OBS_OFFSET": 24 * 1000}
    view = dcgemm.recording(dada(tmp_path / "x", X, PICOSECONDS=7000, **fields))
    np.testing.assert_array_equal(view, X.reshape(48, 2, 3, 2).swapaxes(1, 2))
    assert view.dims == ("time", "antenna", "channel", "polarisation")
    band = {"frequency": 1401e6, "channel_width": -2e6, "sideband": "lower"}
    assert view.attrs == band | {"sample_rate": 2e6, "start_time": "2024-03-01T12:00:00.000500007"}
    later = {"frequency": 1399e6, "sample_rate": 1e6, "start_time": "2024-03-01T12:00:00.000505007"}
    assert view[10::2, :, 1].attrs == band | later


def test_a_lost_dada_file_is_a_gap_and_an_overlap_is_read_once(tmp_path):
    for at in (0, 8, 32):
        dada(
            tmp_path / f"{at}.dada", X[at : at + (16 if at == 32 else 10)], OBS_OFFSET=24 * at, OBS_OVERLAP=48
        )
    view = dcgemm.recording(tmp_path / "*.dada").transpose(*ORDER[:2], "channel")
    assert_gaps(view, X, slice(18, 32))
    rows = view[:, 0].transpose()
    assert dcgemm.herk(rows).report.absent_chunks == 1
    with raises(FileNotFoundError, r"32.dada: the 14 samples before OBS_OFFSET 768 are missing"):
        dcgemm.herk(rows, missing="error")


def test_a_dada_file_that_is_cut_off_gives_its_whole_samples(tmp_path):
    path = dada(tmp_path / "x.dada", X)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.warns(UserWarning, match="x.dada is cut off after 46"):
        np.testing.assert_array_equal(read(path, *ORDER), X[:46])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"NBIT": 2}, "NBIT '2', a variant"),
        ({"NDIM": None}, "has no NDIM"),
        ({"NCHAN": "many"}, "NCHAN 'many'"),
        ({"TSAMP": 0}, "TSAMP '0', but a positive"),
        ({"ORDER": "FTP"}, "ORDER 'FTP', a variant"),
        ({"INSTRUMENT": "CASPSR"}, "INSTRUMENT 'CASPSR'"),
        ({"STATE": "Intensity"}, "STATE 'Intensity'"),
        ({"HDR_SIZE": 10**9}, "HDR_SIZE .*past the limit"),
        ({"HDR_SIZE": 8192}, "HDR_SIZE .*the file has only"),
        ({"FILE_SIZE": 240}, "FILE_SIZE '240', but 1,152 bytes follow"),
        ({"OBS_OFFSET": 7}, "OBS_OFFSET '7'"),
        ({"UTC_START": "soon"}, "UTC_START 'soon'"),
    ],
)
def test_a_bad_dada_header_is_refused_by_its_field(tmp_path, fields, message):
    with raises(ValueError, f"x.dada: the DADA header .*{message}"):
        dcgemm.recording(dada(tmp_path / "x.dada", X, **fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"FREQ": 1500}, "FREQ '1500', but .*1.dada has '1400'"),
        ({"OBS_OFFSET": 0}, "OBS_OFFSET '0', a time that .*1.dada covers too.*dcgemm.stack"),
        ({"OBS_OFFSET": 24 * 10**12}, "OBS_OFFSET .*missing samples"),
    ],
)
def test_dada_files_that_disagree_are_refused(tmp_path, fields, message):
    with raises(ValueError, f"2.dada: .*{message}"):
        dcgemm.recording([dada(tmp_path / "1.dada", X), dada(tmp_path / "2.dada", X, **fields)])


# GUPPI RAW


@pytest.mark.parametrize(
    "fields", [{"DIRECTIO": 1}, {"OVERLAP": 4}, {"PIPERBLK": None}, {"PKTIDX": None}, {"PKTIDX": 0}]
)
def test_guppi_of_several_antennas(tmp_path, fields):
    view = dcgemm.recording(guppi(tmp_path / "x.raw", X, 8, NANTS=3, NPOL=2, FD_POLN="CIRC", **fields))
    np.testing.assert_array_equal(view.transpose(*ORDER), X.reshape(48, 2, 3, 2))
    assert view.attrs == {
        "frequency": 1400.5e6,
        "channel_width": -1e6,
        "sideband": "lower",
        "feeds": "circular",
        "sample_rate": 1e6,
        "start_time": "2024-03-01T12:00:00.000000000",
    }


def test_guppi_of_4_bits_stays_exact(tmp_path):
    def encode(z):
        return ((z.real.astype(int) & 15) << 4 | z.imag.astype(int) & 15).astype("u1").tobytes()

    values = integers((4096, 2, 16), most=7)
    view = dcgemm.recording(guppi(tmp_path / "x.raw", values, 512, encode=encode, NBITS=4))
    np.testing.assert_array_equal(view.transpose(0, 2, 1), values)
    result, rows = dcgemm.herk(view.transpose(2, 1, 0)), values.transpose(1, 2, 0).astype(complex)
    np.testing.assert_array_equal(result.array, rows @ rows.conj().mT)
    assert result.report.bytes_read == values.size


def test_guppi_of_2_bits(tmp_path):
    (tmp_path / "x.raw").write_bytes(
        recordings.guppi_block(bytes([0b00011011, 0b11100100]), OBSNCHAN=2, NPOL=4, NBITS=2)
    )
    high = np.float32(3.335875)
    expected = [[[high + 1j, -1 - high * 1j], [-high - 1j, 1 + high * 1j]]]
    np.testing.assert_array_equal(read(tmp_path / "x.raw"), expected)
    assert read(tmp_path / "x.raw", levels=(3, 1, -1, -3))[0, 0, 0] == 3 + 1j


def test_guppi_with_npol_2_warns_unless_it_is_told(tmp_path):
    path = guppi(tmp_path / "x.raw", X, 8, NPOL=2)
    with pytest.warns(UserWarning, match="NPOL 2.*polarisations="):
        assert dcgemm.recording(path).shape == (96, 6)
    np.testing.assert_array_equal(read(path, *ORDER, polarisations=2), X)


def test_lost_guppi_blocks_and_a_cut_one_never_shift_time(tmp_path):
    blocks = guppi_blocks(X, 8)
    (tmp_path / "x.0009.raw").write_bytes(blocks[1] + blocks[2][:-5])
    (tmp_path / "x.0010.raw").write_bytes(blocks[3] + blocks[5] + blocks[0][:100])
    with pytest.warns(UserWarning, match="cut off in mid-frame"):
        view = dcgemm.open(tmp_path / "x.*.raw").transpose(0, 2, 1)
    assert_gaps(view, X[8:], slice(8, 16), slice(24, 32))
    assert view.attrs["start_time"] == "2024-03-01T12:00:00.000008000"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"NBITS": 32}, "NBITS '32', a variant"),
        ({"OBS_MODE": "SEARCH"}, "OBS_MODE 'SEARCH', a variant"),
        ({"NANTS": 4}, "NANTS '4', which does not divide"),
        ({"OBSNCHAN": 7}, "BLOCSIZE '192', which"),
        ({"OBSNCHAN": None}, "has no OBSNCHAN"),
        ({"PIPERBLK": 5}, "PKTIDX '16', which is not 0 plus whole blocks of 5"),
        ({"BLOCSIZE": 96}, "is damaged"),
    ],
)
def test_a_bad_guppi_header_is_refused_by_its_field(tmp_path, fields, message):
    with raises(ValueError, f"x.raw: the GUPPI header .*{message}"):
        dcgemm.recording(guppi(tmp_path / "x.raw", X, 8, **fields))


def test_a_guppi_header_has_a_limit(tmp_path):
    (tmp_path / "x.raw").write_bytes(b"NBITS   = 8".ljust(80) * 20_000)
    with raises(ValueError, "no END within the limit"):
        dcgemm.recording(tmp_path / "x.raw")


# VDIF


def vdif(path, frames, **options):
    frames.tofile(path)
    return dcgemm.recording(path, levels=range(256), **options)


def test_lost_and_invalid_vdif_frames_never_shift_time(tmp_path):
    frames = vdif_frames(CODES, 8, first=700)
    frames[0, 3] |= 0x80
    frames[41] = np.full(12, 0x11223344, "<u4").view("u1")
    frames[60] = 0
    frames[[100, 300]] = frames[[300, 100]]
    view = vdif(tmp_path / "x.vdif", np.delete(frames, [7, *range(590, 3000)], 0))  # with the end of a second
    absent = np.s_[:8, 0], np.s_[24:32, 1], np.s_[160:168, 1], np.s_[240:248, 0], np.s_[8 * 295 : 8 * 1500]
    assert_gaps(view, CODES, *absent)
    np.testing.assert_array_equal(view[8 * 50 : 8 * 50 + 3], CODES[8 * 50 : 8 * 50 + 3])
    assert (view.attrs["sample_rate"], view.attrs["start_time"]) == (8000, "2024-01-01T00:00:00.700000000")
    with raises(FileNotFoundError, "x.vdif.*missing or invalid"):
        dcgemm.herk(view[:, 0].transpose(), missing="error")


def test_vdif_files_may_part_inside_a_set_of_threads_and_be_cut_off(tmp_path):
    frames = vdif_frames(CODES, 8)
    frames[:1001].tofile(tmp_path / "9.vdif")
    frames[1001:].ravel()[:-5].tofile(tmp_path / "10.vdif")
    with pytest.warns(UserWarning, match="10.vdif is cut off in mid-frame"):
        assert_gaps(dcgemm.recording(tmp_path / "*.vdif", levels=range(256)), CODES, np.s_[-8:, 1])


def test_vdif_files_of_one_time_are_not_taken_for_a_sequence(tmp_path):
    for name in "ab":
        vdif_frames(CODES[:800], 8).tofile(tmp_path / f"{name}.vdif")
    with raises(ValueError, r"b\.vdif.*dcgemm\.stack"):
        dcgemm.recording(tmp_path / "*.vdif")


@pytest.mark.parametrize(
    ("byte", "value", "message"),
    [
        (8, 9, "another frame length"),
        (12, 1, "another station"),
        (2, 1, "time far before"),
        (14, 5, "thread 5"),
    ],
)
def test_a_damaged_vdif_header_stops_the_run(tmp_path, byte, value, message):
    frames = vdif_frames(CODES, 8, per_second=10**6)
    frames[2 * REACH + 77, byte] = value
    with raises(ValueError, f"x.vdif: the VDIF header at byte .*{message}"):
        dcgemm.herk(vdif(tmp_path / "x.vdif", frames)[:, 0].transpose())


def test_a_sample_rate_that_contradicts_the_frames_is_refused(tmp_path):
    with raises(ValueError, "frame number 500, but a second has 500"):
        vdif(tmp_path / "x.vdif", vdif_frames(CODES, 8), sample_rate=4000)


# SigMF


def test_sigmf_with_headers_and_lost_samples(tmp_path):
    values = X[:, 0, 0]
    data = b"abc" + as_bytes(values[:10]) + b"d" + as_bytes(values[25:]) + b"end"
    first = {"sample_start": 0, "header_bytes": 3, "global_index": 1000}
    second = {"sample_start": 10, "header_bytes": 1, "global_index": 1025, "datetime": "2024-03-01T12:00:25Z"}
    view = dcgemm.recording(
        sigmf(tmp_path / "x", data, "ci8", [first, second], trailing_bytes=3, sample_rate=1)
    )
    assert_gaps(view, values, slice(10, 25))
    assert view.attrs["start_time"] == "2024-03-01T12:00:00.000000000"
    assert {*view.paths} == {str(tmp_path / f"x.sigmf-{kind}") for kind in ("meta", "data")}
    assert dcgemm.recording(tmp_path / "x.*").shape == view.shape


def test_a_retuned_sigmf_recording_has_no_one_frequency(tmp_path):
    captures = [{"sample_start": 0, "frequency": 1e9}, {"sample_start": 5, "frequency": 2e9}]
    with pytest.warns(UserWarning, match="jump in core:frequency"):
        assert "frequency" not in dcgemm.recording(sigmf(tmp_path / "x", bytes(20), "ci8", captures)).attrs


@pytest.mark.parametrize(
    ("datatype", "captures", "fields", "message"),
    [
        ("ci16", [], {}, "core:datatype 'ci16'"),
        ("ci8", [{"sample_start": 0}, {"sample_start": 11}], {}, "core:sample_start 11"),
        ("ci8", [{"header_bytes": 21}], {}, "core:header_bytes"),
        ("ci8", [], {"dataset": "../x"}, "core:dataset '../x'"),
        ("ci8", [], {"metadata_only": True}, "core:metadata_only"),
    ],
)
def test_bad_sigmf_metadata_is_refused_by_its_field(tmp_path, datatype, captures, fields, message):
    with raises(ValueError, f"x.sigmf-meta: .*{message}"):
        dcgemm.recording(sigmf(tmp_path / "x", bytes(20), datatype, captures, **fields))


# All


MAKERS = {
    "DADA": (lambda path: dada(path.with_suffix(".dada"), X, OBS_OFFSET=240), 190),
    "GUPPI": (lambda path: guppi(path.with_suffix(".raw"), X, 24, OVERLAP=0), 2400),
    "VDIF": (
        lambda path: vdif_frames(CODES[:64], 8, 4).tofile(file := path.with_suffix(".vdif")) or file,
        200,
    ),
    "SigMF": (
        lambda path: sigmf(
            path,
            bytes(40),
            "ci8",
            [{"sample_start": 0, "datetime": "2024-03-01T12:00:25Z"}, {"sample_start": 9}],
            sample_rate=5,
        ),
        190,
    ),
}


@pytest.mark.parametrize("format", MAKERS)
@given(data=st.data())
def test_a_mangled_header_is_read_or_refused_in_our_words(tmp_path, format, data):
    make, reach = MAKERS[format]
    stored = bytearray((path := make(tmp_path / "x")).read_bytes())
    words = st.sampled_from(
        [b"", b"-", b"0", b"9" * 30, b"e400", b"nan", b".5", b"\0", b"\xff", b"[]", b"null"]
    )
    for _ in range(data.draw(st.integers(1, 3))):
        at, new = data.draw(st.integers(0, reach)), data.draw(words | st.binary(max_size=2))
        stored[at : at + data.draw(st.sampled_from([0, len(new), len(new)]))] = new
    path.write_bytes(stored[: data.draw(st.none() | st.integers(0, len(stored)))])
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(dcgemm.DcgemmError):
        view = dcgemm.recording(path)
        assert np.asarray(view).shape == view.shape


def test_a_file_of_no_known_format_or_of_another_is_refused(tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes(100))
    with raises(ValueError, "x.bin has no header of SigMF, DADA.*dcgemm.raw"):
        dcgemm.recording(tmp_path / "x.bin")
    with raises(ValueError, "x.bin is not in the format of .*DADA"):
        dcgemm.recording([dada(tmp_path / "x.dada", X), tmp_path / "x.bin"])
    with raises(ValueError, "is DADA, but levels concerns VDIF"):
        dcgemm.recording(tmp_path / "x.dada", levels=(-1, 1))


def test_one_file_an_antenna_stacks_if_the_times_agree(tmp_path):
    paths = [dada(tmp_path / f"{n}.dada", X[:, :, n : n + 1]) for n in range(6)]
    view = dcgemm.stack(paths, "antenna")
    assert (view.dims, view.attrs["start_time"][:19]) == (
        ("antenna", "time", "polarisation"),
        "2024-03-01T12:00:00",
    )
    assert_product(dcgemm.herk(view.transpose(2, 0, 1)), rows := X.transpose(1, 2, 0), rows, op_b="C")
    with raises(ValueError, r"late.dada\) has the start_time .*00.000005"):
        dcgemm.stack([*paths, dada(tmp_path / "late.dada", X[:, :, :1], OBS_OFFSET=40)], "antenna")


def test_concatenated_recordings_keep_a_start_and_a_band_only_if_they_run_on(tmp_path):
    view = dcgemm.recording(dada(tmp_path / "x.dada", X))
    assert dcgemm.concatenate([view[:9], view[9:]], "time").attrs == view.attrs
    assert dcgemm.concatenate([view[:, :2], view[:, 2:]], "channel").attrs == view.attrs
    assert "start_time" not in dcgemm.concatenate([view[:9], view[10:]], "time").attrs
    assert "frequency" not in dcgemm.concatenate([view[:, :2], view[:, 3:]], "channel").attrs
