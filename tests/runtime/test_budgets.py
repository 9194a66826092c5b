"""`memory=` bounds what a transposition or a series adds to the resident memory of a warmed-up process."""

import subprocess
import sys

import numpy as np
import zarr

from tests.oracle import stored
from tests.runtime.test_memory import MiB, pytestmark  # noqa: F401

MEASURE = """
import re
from pathlib import Path

import numpy as np

import dcgemm

def status(name):
    return int(re.search(name + r":\\s+(\\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

{warm_up}
for call, memory in {calls}:
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    result = eval(f"dcgemm.{{call}}, memory={{memory}}, threads=2)")
    print(status("VmHWM") - before)
    del result
"""


def assert_within_budgets(folder, warm_up, calls):
    """`calls` has source code, without its closing parenthesis, and a budget for each."""
    script = MEASURE.format(warm_up=warm_up, calls=list(calls.items()))
    added = map(int, subprocess.check_output([sys.executable, "-c", script], cwd=folder).split())
    for (call, memory), nbytes in zip(calls.items(), added, strict=True):
        assert nbytes / MiB <= memory / MiB, call


def test_an_array_four_times_the_budget(tmp_path):
    values = np.arange(4096 * 4096, dtype="f8").reshape(4096, 4096)
    stored(tmp_path / "rows", values, chunks=(8, 4096), compressors=None)
    warm_up = "dcgemm.transpose(np.ones((256, 256)), 'warm', threads=2)"
    calls = {
        "transpose('rows', 'staged', chunks=(8, 4096)": 24 * MiB,
        "transpose('staged', 'squares'": 32 * MiB,
        "transpose('squares'": 32 * MiB + values.nbytes,
    }
    assert_within_budgets(tmp_path, warm_up, calls)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "squares")[::97], values[::97])


def test_a_series_whose_powers_would_be_forty_times_the_budget(tmp_path):
    stored(tmp_path / "x", np.linspace(-20, 20, 1 << 23, dtype="f4"), chunks=(1 << 17,), compressors=None)
    functions = "['sin', 'exp', [1e-9] * 32]"  # some x are out of the polynomial's reach
    warm_up = f"dcgemm.series(np.ones(9, 'f4'), {functions}, 'warm', threads=2)"
    assert_within_budgets(tmp_path, warm_up, {f"series('x', {functions}, 'out'": 24 * MiB})
    np.testing.assert_allclose(zarr.open_array(tmp_path / "out")[:2, -1], [np.sin(20), np.exp(20)], 1e-6)
