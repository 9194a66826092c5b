"""What a workflow's input means is not guessed, and what it reports means something."""

import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.cli.main import main
from dcgemm.workflows import beamform, coils, correlate, image
from tests.oracle import raises, random, stored
from tests.signals import assert_close


@pytest.mark.parametrize("axes", [None, "time,antenna,pol"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_two_real_polarisations_are_not_one_complex_sample(tmp_path, axes, dtype):
    x = (20 * random((50, 3, 2), "float32")).astype(dtype)
    names = None if axes else ["time", "antenna", "polarisation"]
    vis = correlate.run(stored(tmp_path / "x", x, dimension_names=names), axes=axes)["vis"]
    assert_close(vis, np.einsum("tap,tbq->pqab", x * 1.0, x * 1.0)[None] / 50)


def test_a_last_axis_of_another_name_is_still_a_pair(tmp_path):
    x = stored(tmp_path / "x", np.ones((50, 3, 2), "int8"), dimension_names=["time", "antenna", "reim"])
    assert_close(correlate.run(x)["vis"], np.full((1, 3, 3), 2))


@pytest.mark.parametrize("width", [1e6, -1e6])
def test_a_tone_has_its_own_frequency_whichever_way_the_band_runs(width):
    x = np.zeros((64, 2, 3), complex)
    x[..., 1] = np.exp(2j * np.pi * np.arange(64) / 4)[:, None]  # 250 kHz above the centre of channel 1
    outcome = correlate.run(x, channelise=8, frequency=150e6, channel_width=width)
    strongest = abs(outcome["vis"][0, ..., 0, 0]).argmax()
    assert outcome["frequency"][...].ravel()[strongest] == 150e6 + width + 250e3


@pytest.mark.parametrize("shards", [None, (20, 2, 2)])
def test_absent_chunks_are_flagged_if_asked_and_otherwise_bring_a_warning(tmp_path, shards, capsys):
    x = np.ones((40, 2, 2), "int8")
    x[10:20, 0] = 0
    stored(path := tmp_path / "x", x, chunks=(10, 1, 2), shards=shards)
    flagged = correlate.run(path, missing="flag")
    assert_close(flagged["vis"], np.full((1, 2, 2), 2))
    assert flagged["weight"][0].tolist() == [[30, 30], [30, 40]]
    with pytest.warns(UserWarning, match='absent chunks.*missing="flag"'):
        assert correlate.run(path)["vis"][0, 0, 0] == 1.5
    assert main(["workflow", "correlate", str(path), "--missing", "flag"]) == 0
    assert "weight (" in capsys.readouterr().out
    with warnings.catch_warnings(action="error"):
        correlate.run(path, missing="fill")
        correlate.run(x, flags=stored(tmp_path / "flags", np.zeros((40, 2), bool)))


@given(st.slices(6), st.slices(4), st.sampled_from([1, 2]), st.integers(0, 9))
def test_presence_follows_a_view(first, second, along_parts, seed):
    x = zarr.create_array({}, shape=(6, 4, 2), chunks=(2, 3, along_parts), dtype="int8")
    x[...] = np.kron(
        np.random.default_rng(seed).integers(2, size=(3, 2, 2 // along_parts)), np.ones((2, 3, along_parts))
    )[:, :4]
    view = dcgemm.samples(x, "pairs").conj()[first].transpose()[second]
    expected = x[...].all(axis=-1)[first].T[second]
    np.testing.assert_array_equal(view.present(), expected)
    assert view.present().all() == expected.all()


@pytest.mark.parametrize("flagged", [0, 0.9])
@pytest.mark.parametrize("seed", range(3))
def test_noise_has_no_delays(seed, flagged):
    x = random((400, 6, 16), seed=seed) * np.logspace(0, 2, 6)[:, None] * np.linspace(1, 3, 16)
    flags = np.random.default_rng(seed).random(x.shape[:2]) < flagged * np.ones((400, 1))
    band = {"frequency": 150e6, "channel_width": -1e6, "flags": flags[..., None]}
    summary = correlate.run(x, **band).summary
    assert summary["delays_ns"] == [None] * 6
    assert "none found" in summary["source"]


def test_only_antennas_that_see_the_source_have_delays():
    frequencies = 150e6 - 1e6 * np.arange(16)
    x = random((400, 3, 16), seed=1)
    x[:, :2] += 0.5 * random((400, 1, 16), seed=2) * np.exp(-2j * np.pi * np.outer([0, 100e-9], frequencies))
    summary = correlate.run(x, frequency=frequencies).summary
    assert summary["delays_ns"] == [0, pytest.approx(100, abs=5), None]


@pytest.mark.parametrize("weights", [None, random((300, 5, 2), "float32") ** 2])
def test_autocorrelations_of_two_polarisations_are_exactly_real(weights):
    vis = correlate.run(random((300, 5, 2)), axes="time,antenna,pol", weights=weights)["vis"][0]
    assert not np.einsum("ppaa->pa", vis).imag.any()
    assert np.einsum("aa->a", vis[0, 1]).imag.all()


@pytest.mark.parametrize("index", [":,1:", np.s_[:, 1:]])
def test_the_flags_for_a_view_are_keywords_too(index):
    x = np.random.default_rng(0).integers(256, size=(20, 3), dtype="uint8")
    expected = correlate.run(dcgemm.samples(x, "ci4")[:, 1:])["vis"][...]
    np.testing.assert_array_equal(correlate.run(x, input_samples="ci4", input_slice=index)["vis"], expected)
    assert coils.run(random((3, 3, 8)), axes="coil,ky,kx", input_slice=index)["image"].shape == (2, 8)


def test_coordinates_must_agree_and_are_not_dropped_in_silence():
    x = xr.DataArray(random((8, 2)), dims=["time", "antenna"], coords={"antenna": ["A", "B"]})
    with pytest.warns(UserWarning, match=r"coordinates of voltages \(antenna\)"), raises(ValueError, "Align"):
        correlate.run(x, flags=abs(x[:, ::-1]) > 1)


def unstored(*shape):
    return zarr.create_array({}, shape=shape, chunks=[min(n, 64) for n in shape], dtype="complex64")


BAND = {"frequency": 150e6, "channel_width": 1}
LINE = {"positions": [[0, 0, 0], [9, 0, 0]], **BAND}


@pytest.mark.parametrize(
    ("run", "shape", "keywords"),
    [
        (correlate.run, (2, 2, 10**9), BAND),
        (correlate.run, (10**9, 2), {"channelise": 10**9, **BAND}),
        (beamform.run, (2, 2, 10**9), {"directions": [[0, 45]], **LINE}),
        (image.run, (10**9, 2, 2), LINE),
        (coils.run, (10**5, 4), {}),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(out, run, shape, keywords):
    with raises(ValueError, "memory|budget|limit"):
        run(unstored(*shape), out, memory="64MiB", **keywords)
    assert not out.exists()


def test_a_thousand_million_integrations_get_a_plan():
    assert correlate.run(unstored(2 * 10**9, 2), integrate=2, memory="256MiB", dry_run=True).plans
