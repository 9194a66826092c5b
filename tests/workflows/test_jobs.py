"""What all workflows promise: they resume, keep to their memory, and lose nothing to a mistake."""

import functools
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr

import dcgemm
from dcgemm.cli.main import main
from dcgemm.workflows import beamform, coils, correlate, image
from tests.mishaps import (
    Hold,
    assert_does_not_open,
    assert_same_bits,
    before_writes,
    cut_off,
    held_process,
    kill_points,
)
from tests.oracle import raises, snapshot, stored
from tests.signals import ANTENNAS, CHANNELS, POSITIONS, TIMES, assert_close, noise, pairs

STORED, X = pairs(TIMES, ANTENNAS, CHANNELS)
BEAMS = {"positions": POSITIONS, "directions": [[0, 80], [40, 30]], "frequency": 150e6, "channel_width": 1e6}


@pytest.fixture
def voltages(tmp_path):
    np.save(path := tmp_path / "x.npy", STORED)
    return path


def test_a_workflow_resumes_within_a_step_and_then_returns_at_once(voltages, out, monkeypatch):
    monkeypatch.setattr("dcgemm.algorithms.blockwise._CHUNK_BYTES", 1300)  # so no chunk spans integrations
    call = {"mvdr": True, "integrate": 20, "threads": 1, **BEAMS}
    with cut_off("/coefficients/c/[34]/"):
        beamform.run(voltages, out, **call)
    assert_does_not_open(out / "coefficients")

    written = []
    with before_writes("/coefficients/c/", written.append):
        resumed = beamform.run(voltages, out, **call, overwrite=True)
    assert ({path.parts[-4] for path in written}, list(resumed.reports)) == ({"3", "4"}, ["work/power"])
    assert resumed["power"][...].tobytes() == beamform.run(voltages, **call)["power"][...].tobytes()
    assert not (out / "work").exists()

    before = snapshot(out)
    again = beamform.run(voltages, out, **call, memory="200MiB")
    assert (again.reports, again.summary, snapshot(out)) == ({}, resumed.summary, before)


def test_another_call_needs_overwrite_which_spares_what_is_not_ours(voltages, out):
    correlate.run(voltages, out, integrate=50, exclude=0)
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    with raises(FileExistsError, "integrate was 50"):
        correlate.run(voltages, out, integrate=25, exclude=0)
    with raises(FileExistsError, "exclude has changed"):
        correlate.run(voltages, out, integrate=50, exclude=1)
    os.utime(voltages, (0, 0))
    with raises(FileExistsError, "voltages has changed"):
        correlate.run(voltages, out, integrate=50, exclude=0)
    with raises(FileExistsError, "never replaced"):
        beamform.run(voltages, out, overwrite=True, **BEAMS)
    for inside in (out / "vis", dcgemm.open(out / "vis")[:1]):
        with raises(ValueError, "overlaps voltages"):
            correlate.run(inside, out, axes="time,channel,antenna,range", overwrite=True)
    with raises(ValueError, "memory"):
        correlate.run(voltages, out, overwrite=True, memory=1000)
    assert snapshot(out) == before

    replaced = correlate.run(voltages, out, integrate=25, overwrite=True).to_xarray()
    assert (list(replaced), replaced.sizes["time"], (out / "notes.txt").read_text()) == (["vis"], 4, "mine")


def test_an_input_that_changes_between_steps_leaves_no_finished_result(voltages, out):
    with before_writes("/start/c/", lambda _: os.utime(voltages, (0, 0))), raises(RuntimeError, "changed"):
        correlate.run(voltages, out)
    with raises(FileExistsError, "voltages has changed"):
        correlate.run(voltages, out)


def test_flags_that_change_after_the_first_product_give_no_visibilities(voltages, out, tmp_path):
    flags = stored(tmp_path / "flags", np.zeros(TIMES, bool), dimension_names=["time"])

    def rewrite(_):
        flags[: TIMES // 2] = True

    with before_writes("/work/weight/zarr.json", rewrite), raises(RuntimeError, "changed during the run"):
        correlate.run(voltages, out, flags=flags)
    assert sorted(path.name for path in out.rglob("*") if path.is_file()) == ["zarr.json"]


def test_of_two_processes_with_one_output_one_is_refused(voltages, out, tmp_path):
    command = ["workflow", "correlate", voltages, "--out", out, "--integrate", "50"]
    with held_process(hold := Hold(tmp_path / "signals", "/start/c/"), command) as first:
        with raises(FileExistsError, "another run"):
            correlate.run(voltages, out, integrate=25, overwrite=True)
        hold.open_up()
        assert first.wait() == 0
    assert zarr.open_array(out / "vis").shape[0] == 2


def test_an_unfinished_group_is_refused_as_an_input(voltages, out):
    with cut_off("/frequency/c/"):
        correlate.run(voltages, out, frequency=150e6, channel_width=1e6)
    for given in (out, zarr.open_group(out, mode="r")):
        with raises(ValueError, "never finished"):
            image.run(given, positions=POSITIONS, frequency=150e6, channel_width=1e6)


def test_a_workflow_carries_on_from_wherever_it_is_killed(voltages, tmp_path):
    out = tmp_path / "results" / "out.zarr"
    call = functools.partial(correlate.run, voltages, out, integrate=50, exclude=1, threads=1)
    expected = correlate.run(voltages, integrate=50, exclude=1, threads=1)["vis"][...]
    out.parent.mkdir()
    for _ in kill_points(out.parent, call):
        assert_same_bits(call()["vis"][...], expected)
        assert sorted(path.name for path in out.iterdir()) == ["start", "vis", "weight", "zarr.json"]


def test_what_zarr_leaves_when_it_is_killed_at_its_first_write_is_passed_over(voltages, out):
    out.mkdir()
    (out / f"zarr.{32 * 'a'}.partial").touch()
    correlate.run(voltages, out)
    assert not list(out.glob("*.partial"))


def test_a_workflow_writes_zarr_v3_whatever_the_default(voltages, out):
    with zarr.config.set({"default_zarr_format": 2}):
        outcome = correlate.run(voltages, out, exclude=0)
    assert outcome.group.metadata.zarr_format == outcome["vis"].metadata.zarr_format == 3


@pytest.mark.parametrize("foreign", ["notes.txt", "zarr.json", ""])
def test_somebody_elses_files_are_never_replaced(voltages, out, foreign):
    (out / foreign).parent.mkdir(exist_ok=True)
    (out / foreign).write_text("mine")
    with raises(FileExistsError):
        correlate.run(voltages, out, overwrite=True)
    assert (out / foreign).read_text() == "mine"


@pytest.mark.parametrize(
    ("workflow", "given", "keywords", "cause"),
    [
        (correlate, None, {}, "voltages is missing"),
        (correlate, STORED, {"simulate": True}, "voltages cannot be given too"),
        (correlate, STORED[..., 0], {}, "neither complex"),
        (correlate, STORED[:0], {}, "empty"),
        (correlate, X[..., None], {}, "Name its axes"),
        (correlate, X, {"axes": "time,antenna"}, "a different name for each axis"),
        (correlate, X, {"axes": "time,dish,channel"}, "none is 'antenna'"),
        (correlate, X, {"integrate": 101}, "there are 100"),
        (correlate, X, {"integrate": 20, "channelise": 8}, "not a multiple"),
        (correlate, X, {"flags": np.zeros(5)}, "weight_axes"),
        (correlate, X, {"weights": np.ones((100, 3, 5))}, "do not fit"),
        (correlate, X, {"exclude": "5"}, "numbered 0 to 4"),
        (correlate, X, {"frequency": "150MHz"}, "channel_width"),
        (correlate, X, {"frequency": "150 Mc/s"}, "no file"),
        (correlate, X, {"chunks": 4}, "several"),
        (correlate, X, {"dtype": "float32"}, "complex64 or complex128"),
        (correlate, X, {"plot": "absent/picture.png"}, "a folder that exists"),
        (beamform, X, {**BEAMS, "positions": POSITIONS[1:]}, "4 rows, but the data has 5 antennas"),
        (beamform, X, {**BEAMS, "frequency": 150}, "unit missing"),
        (beamform, X, {**BEAMS, "directions": None}, "directions is missing"),
        (beamform, X, {**BEAMS, "loading": -1}, "loading"),
        (image, noise(5, 4), {"positions": POSITIONS, "frequency": 1e8}, "square"),
        (image, noise(5, 5), {"positions": POSITIONS, "frequency": 1e8, "gains": noise(4)}, "do not fit"),
        (image, noise(5, 5), {"positions": POSITIONS, "frequency": 1e8, "extent": 30}, "extent"),
        (coils, noise(4, 6, 6), {"virtual_coils": 5}, "only 4 coils"),
        (coils, noise(4, 6, 6), {"energy": 95}, "such as 0.95"),
        (coils, noise(4, 6, 6), {"noise": noise(40, 4)}, "Expected 4 coils"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(out, workflow, given, keywords, cause):
    with raises((ValueError, TypeError, FileNotFoundError), cause):
        workflow.run(given, out, **keywords)
    assert list(out.parent.iterdir()) == []


def test_a_dry_run_plans_each_product_and_writes_nothing(out):
    outcome = beamform.run(out=out, simulate="1TiB", mvdr=True, dry_run=True, memory="1GiB")
    assert outcome.to_dict()["plans"]["covariance"]["bytes_read"] == 1 << 40
    assert (list(outcome.plans), list(out.parent.iterdir())) == (["covariance", "work/power"], [])


def test_a_result_without_out_lasts_as_long_as_it_is_used(tmp_path):
    vis = correlate.run(STORED, scratch=tmp_path)["vis"]
    gc.collect()
    assert_close(vis, np.einsum("tac,tbc->cab", X, X.conj())[None] / TIMES)
    del vis
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_labelled_and_lazy_inputs_give_what_plain_ones_do():
    coordinates = {"antenna": list("abcde"), "frequency": ("channel", [1.0, 2.0, 3.0])}
    labelled = xarray.DataArray(X.astype(np.complex64), coordinates, ("time", "antenna", "channel")).T
    vis = correlate.run(labelled.chunk(time=30), frequency=1e8, channel_width=1e6).to_xarray().vis
    assert_close(vis.values, np.einsum("tac,tbc->cab", X, X.conj())[None] / TIMES)
    sky = {"positions": POSITIONS, "frequency": vis.frequency, "pixels": 5}
    assert_close(image.run(vis, **sky)["image"], image.run(vis.values, **sky)["image"][...])


def test_image_notices_an_absent_chunk_if_asked(tmp_path):
    zarr.create_array(tmp_path / "v", shape=(5, 5), chunks=(3, 5), dtype="complex64")[:3] = 1
    with raises(FileNotFoundError, "absent"):
        image.run(tmp_path / "v", positions=POSITIONS, frequency=1e8, pixels=5, missing="error")


def test_a_record_of_format_1_is_understood(out):
    """Written out by hand: never update it."""
    call = {"method": "4m", "precision": "full", "missing": "fill", "attrs": None, "dtype": "complex64"}
    call |= {"axes": ["time", "antenna", "channel"], "integrate": 50, "channelise": 1, "frequency": None}
    record = {"format": 1, "workflow": "correlate", "call": call, "steps": {"vis": True}, "finished": True}
    zarr.create_group(out, attributes={"dcgemm_workflow": record})
    with raises(FileExistsError, "integrate was 50"):
        correlate.run(STORED, out)


def test_the_manuals_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pages = (Path(__file__).parents[2] / "docs" / "workflows").glob("*.md")
    commands = [
        c
        for page in pages
        for c in re.findall(r"^dcgemm (workflow \w+ --simulate.*)", page.read_text(), re.M)
    ]
    assert {command.split()[1] for command in commands} == {"correlate", "beamform", "image", "coils"}
    for words in map(str.split, commands):
        words.insert(3, "1MiB" if words[1] in ("correlate", "beamform") else "1")  # the size
        assert main([*words, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["arrays"]
        assert Path(words[words.index("--plot") + 1]).stat().st_size > 10_000


MEASURE = """
import re
from pathlib import Path
import dcgemm
from dcgemm.workflows import beamform

def status(name):
    return int(re.search(name + r":\\s+(\\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

call = {"mvdr": True, "integrate": 256, "threads": 2, "memory": "64MiB", "exclude": 3}
beamform.run(out="warm", simulate="2MiB", **call)
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
outcome = beamform.run(out="beams", simulate="36MiB", **call)
print(status("VmHWM") - before, outcome["coefficients"].nbytes)
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="the peak of memory needs Linux")
def test_every_step_keeps_to_the_budget(tmp_path):
    added, largest = map(int, subprocess.check_output([sys.executable, "-c", MEASURE], cwd=tmp_path).split())
    assert added <= 64 << 20 < largest
