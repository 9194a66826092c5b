"""What only a fresh process can show: start-up times, and the cost of planning."""

import json
import os
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np

import dcgemm
from benchmarks.harness import Bench, heading, noise, row

# Runs the command line twice, and reports what the second run adds to the process that the first warmed up.
_MEASURED = """
import contextlib, io, json, pathlib, sys, time
from dcgemm.cli.main import main

def status(key):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])

def run(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*arguments, "--json"]) == 0
    return json.loads(printed.getvalue())

warm_up, job = json.loads(sys.argv[1])
run(warm_up)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, start = status("VmRSS"), time.perf_counter()
print(json.dumps(run(job) | {"added": status("VmHWM") - before, "took": time.perf_counter() - start}))
"""


def _python(*arguments: str, **environment: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=os.environ | environment, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def _measured(warm_up: list[str], job: list[str]) -> Any:
    return json.loads(_python("-c", _MEASURED, json.dumps([warm_up, job])))


def latency(bench: Bench) -> None:
    heading("what", "seconds")
    small = noise((64, 64), "complex64")
    dcgemm.gemm(small, small)
    row(
        "a second call on 64 × 64 arrays",
        f"{bench.race({'': partial(dcgemm.gemm, small, small)}, repeats=21)['']:.4f}",
    )
    square = noise((2048 // bench.shrink,) * 2, "complex64")
    dcgemm.gemm(square, square, device="cpu")
    contenders = {
        "NumPy": partial(np.matmul, square, square),
        "dcgemm": partial(dcgemm.gemm, square, square, device="cpu"),
    }
    for name, seconds in bench.race(contenders, repeats=2 * bench.repeats + 1).items():
        row(f"{len(square)}³ in memory: {name}", f"{seconds:.3f}")
    row("`dcgemm --help`", bench.race({"": partial(_python, "-m", "dcgemm", "--help")})[""])
    first = "import dcgemm, numpy; x = numpy.ones((64, 64), 'complex64'); dcgemm.gemm(x, x)"
    cold = partial(_python, "-c", first, NUMBA_CACHE_DIR=str(bench.folder / "work"))
    times = bench.race({"cold": cold, "warm": partial(_python, "-c", first)})
    row("a new process's first product, compiling", times["cold"])
    row("the same, from Numba's cache", times["warm"])


def planning(bench: Bench) -> None:
    simulated = "simulated occupancy", "simulated tasks a second"
    heading("planning", "seconds", "with start-up", "added MiB", *simulated, "read ÷ bound")
    side = str(1_000_000 // bench.shrink)
    job = ["plan", "--shape", side, side, side, "--workers", "1000", "--threads", "32", "--memory", "128GiB"]
    plan = _measured(["plan", "--shape", "8", "8", "8", "--memory", "1GiB"], job)
    seconds = bench.race({"": partial(_python, "-m", "dcgemm", *job)})[""]
    figures = (
        f"{plan['occupancy']:.1%}",
        round(plan["tasks"] / plan["seconds"]),
        plan["bytes_read"] / plan["bytes_read_bound"],
    )
    row(f"{int(side):,}³ on 1,000 workers", plan["took"], seconds, round(plan["added"] / 2**20), *figures)
