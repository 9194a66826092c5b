"""The manual's examples and the benchmarks run, and the names and files that the manual cites exist."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.core.options import Options
from dcgemm.runtime.reporting.report import Report
from tests.gpus import gpu
from tests.oracle import assert_product

ROOT = Path(__file__).resolve().parents[2]
GUIDES = sorted(
    page.name
    for page in (ROOT / "docs").glob("*.md")
    if re.search("```(python|sh)\n", page.read_text()) and page.name not in ("index.md", "views.md")
)


def run_examples(text, folder):
    """Run a page's Python blocks as one program, and then its shell blocks as one script."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    examples = re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL)
    assert examples
    for language, shell in {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}.items():
        code = "".join(block for fence, block in examples if fence == language)
        subprocess.run([*shell, code], cwd=folder, env=environment, check=True)


@pytest.fixture(scope="module")
def after_tutorial(tmp_path_factory):
    """A folder with the arrays that the tutorial makes, which the guides use."""
    folder = tmp_path_factory.mktemp("tutorial")
    run_examples((ROOT / "docs/index.md").read_text(), folder)
    return folder


def test_the_tutorial_computes_its_products(after_tutorial):
    a, b, c, d = (zarr.open_array(after_tutorial / f"{name}.zarr")[...] for name in "ABCD")
    assert_product(c, a, b)
    assert_product(d, a, a, op_b="C", alpha=0.7 - 0.9j)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guides_examples_run(page, after_tutorial, tmp_path):
    shutil.copytree(after_tutorial, tmp_path, dirs_exist_ok=True)
    run_examples((ROOT / "docs" / page).read_text(), tmp_path)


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


def test_the_reference_has_every_public_name_option_and_report_field():
    listed = re.findall(r"^::: dcgemm\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert {*listed, "__version__"} == set(dcgemm.__all__)
    described = re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text())
    assert {field.name for kind in (Options, Report) for field in fields(kind)} <= set(described)


@pytest.mark.parametrize("page", ["docs/design.md", "CONTRIBUTING.md", "README.md"])
def test_the_files_that_a_page_cites_exist(page):
    paths = re.findall(r"[`(]((?:\w+/)+(?:\w+\.(?:py|md))?)[`)]", (ROOT / page).read_text())
    assert paths
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "dcgemm" / path).exists()
    ] == []


def test_the_pages_that_the_source_cites_exist():
    sources = [
        file for folder in ("dcgemm", "workflows", "benchmarks") for file in (ROOT / folder).rglob("*.py")
    ]
    pages = {page for file in sources for page in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []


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
