"""A few seeds of the fault campaign, which exits with an error if it finds any failure."""

import subprocess
import sys
from pathlib import Path

import pytest

SEEDS = 2, 4, 7


@pytest.mark.skipif(sys.platform != "linux", reason="the campaign forks and freezes processes")
def test_random_faults_give_no_wrong_result_harmed_input_or_hang(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "faults", f"--folder={tmp_path}"]
    done = subprocess.run(
        [*command, f"--seeds={','.join(map(str, SEEDS))}"],
        cwd=Path(__file__).resolve().parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith(f"| {len(SEEDS)} |")
