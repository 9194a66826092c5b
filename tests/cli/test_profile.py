"""`dcgemm profile`"""

import json
import sys

import pytest

from dcgemm.api.profile import Point, Timing, crossover, gpu_is_faster, sizes_up_to
from dcgemm.backends.cuda.timing import STAGES
from dcgemm.cli.main import main
from dcgemm.cli.profile_plot import draw
from tests.gpus import gpu


def profiled(folder, *flags):
    assert main(["profile", str(folder), *flags]) == 0
    return json.loads((folder / "profile.json").read_text())


def test_without_a_gpu_it_profiles_the_cpu(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    figures, printed = profiled(tmp_path / "new", "--largest", "20"), capsys.readouterr()
    assert (figures["gpu"], figures["crossover"]) == (None, None)
    assert [(point["size"], point["auto"], point["cuda"]) for point in figures["sizes"]] == [
        (size, "cpu", None) for size in (8, 16, 20)
    ]
    assert all(point["cpu"]["seconds"] > 0 for point in figures["sizes"])
    assert printed.out == (tmp_path / "new" / "profile.txt").read_text()
    assert "profiling the CPU alone" in printed.err
    assert (tmp_path / "new" / "profile.png").read_bytes().startswith(b"\x89PNG")


def test_with_a_gpu_it_splits_the_time_into_stages(tmp_path, capsys):
    name = gpu().name
    figures = profiled(tmp_path, "--largest", "16", "--json")
    assert json.loads(capsys.readouterr().out) == figures
    assert figures["gpu"] == name
    for point in figures["sizes"]:
        assert point["cuda"]["kernel"] == f"cuBLAS on {name}"
        assert all(point["stages"][stage] > 0 for stage in STAGES)


def test_without_matplotlib_it_says_why_there_is_no_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "dcgemm.cli.profile_plot", None)
    profiled(tmp_path, "--largest", "8")
    assert "dcgemm[plot]" in capsys.readouterr().err
    assert not (tmp_path / "profile.png").exists()


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["profile", str(tmp_path / "file")]) == 2
    assert "cannot make the folder" in capsys.readouterr().err


def points(gpu_seconds):
    stages = dict.fromkeys(STAGES, 0.1)
    return [
        Point(size, "cpu", Timing(1, 1, ""), Timing(seconds, 1, ""), stages)
        for size, seconds in zip(sizes_up_to(64), gpu_seconds, strict=True)
    ]


@pytest.mark.parametrize(
    ("gpu_seconds", "size"), [((2, 2, 0.5, 0.1), 32), ((0.5, 2, 0.99, 0.1), 64), ((0.5, 0.5, 0.5, 2), None)]
)
def test_the_crossover_is_where_the_gpu_wins_for_good(gpu_seconds, size):
    assert crossover(points(gpu_seconds), gpu_is_faster) == size


def test_the_plot_shows_both_devices_the_crossover_and_the_stages():
    calls, stages = draw(points((2, 2, 0.5, 0.1)), "title").axes
    assert {"CPU", "GPU", "crossover"} <= {line.get_label() for line in calls.lines}
    assert len(stages.lines) == len(STAGES)
