"""The README's examples and the benchmarks run, so that neither can rot."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from tests.gpus import gpu
from tests.oracle import assert_product

ROOT = Path(__file__).resolve().parents[2]


def run_examples(text, folder):
    examples = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    assert {language for language, _ in examples} == {"python", "sh"}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in examples:
        shell = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
        subprocess.run([*shell, code], cwd=folder, env=environment, check=True)


def test_the_examples_of_views_run(tmp_path):
    run_examples((ROOT / "docs/views.md").read_text(), tmp_path)
    first, second = (zarr.open_array(tmp_path / name)[...] for name in ("vis.zarr/vis", "vis2.zarr"))
    np.testing.assert_array_equal(first, second)


def test_the_readmes_examples_run(tmp_path):
    run_examples((ROOT / "README.md").read_text().split("\n## Use\n")[1].split("\n## ")[0], tmp_path)
    a = np.load(tmp_path / "A.npy")
    assert_product(zarr.open_array(tmp_path / "C.zarr")[:9], a[:9], a, op_b="C")
    assert_product(zarr.open_array(tmp_path / "D.zarr")[:9], a[:9], a, op_b="C", alpha=0.7 - 0.9j)


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^python3 .*pytest$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text()


def tables(folder, *arguments):
    """The suites that ran, each of which must have printed a table."""
    command = [sys.executable, "-m", "benchmarks", "--shrink=32", "--repeats=1", f"--folder={folder}"]
    sections = subprocess.check_output([*command, *arguments], cwd=ROOT, text=True).split("\n## ")[1:]
    assert [section for section in sections if section.count("\n| ") < 3] == []
    return {section.split()[0] for section in sections}


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_every_benchmark_runs_at_a_small_size(tmp_path):
    """But for the fault campaign, which has a test of its own."""
    assert tables(tmp_path, "--first=1") > {"kernel", "zarr"}


def test_the_gpus_benchmarks_run_at_a_small_size(tmp_path):
    gpu()
    cases = (f"--case={name}" for name in ("4096 × 4096 × 4096", "tiny"))
    suites = {"gpu-kernel", "gpu-accuracy", "gpu-shapes", "gpu-zarr"}
    assert tables(tmp_path, *suites, *cases) == suites
