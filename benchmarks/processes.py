"""What only a fresh process can show: start-up times and peak memory."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import dcgemm
from benchmarks.cases import DEEP, SQUARE, cube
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
        f"{bench.race({'': partial(dcgemm.gemm, small, small)}, repeats=21)['']:.3f}",
    )
    row("`dcgemm --help`", bench.race({"": partial(_python, "-m", "dcgemm", "--help")})[""])
    first = "import dcgemm, numpy; x = numpy.ones((64, 64), 'complex64'); dcgemm.gemm(x, x)"
    cold = partial(_python, "-c", first, NUMBA_CACHE_DIR=str(bench.folder / "work"))
    times = bench.race({"cold": cold, "warm": partial(_python, "-c", first)})
    row("a new process's first product, compiling", times["cold"])
    row("the same, from Numba's cache", times["warm"])


def memory(bench: Bench) -> None:
    heading(
        "from the command line",
        "data, GiB",
        "budget, MiB",
        "plan",
        "measured",
        "÷ plan",
        "seconds",
        "read ÷ bound",
    )
    wide = replace(cube(4096, 4096, 4096, chunk=1024), memory="256MiB")
    tenfold = replace(cube(13000, 13000, 13000, chunk=1024), memory="256MiB")
    deeper = replace(DEEP, name="deep × 10", a=(512, 2621440), b=(2621440, 512))
    for case in bench.cases([SQUARE, wide, tenfold, DEEP, deeper]):
        small = replace(bench, folder=bench.folder / "small").stored(
            replace(case, a=(8, 8), a_chunks=(8, 8), b=(8, 8), b_chunks=(8, 8))
        )
        operands = bench.stored(case)
        job = ["gemm", operands.a, operands.b, operands.out, "--memory", case.memory]
        plan = json.loads(_python("-m", "dcgemm", *job, "--dry-run", "--json"))
        bench.warm_page_cache()
        report = _measured(["gemm", small.a, small.b, small.out, "--overwrite"], job)
        shutil.rmtree(operands.out)
        data = 8 * (plan["m"] * plan["k"] + plan["k"] * plan["n"] + plan["m"] * plan["n"]) / 2**30
        sizes = (round(size / 2**20) for size in (plan["memory"], plan["peak_memory"], report["added"]))
        ratios = (
            report["added"] / plan["peak_memory"],
            report["seconds"],
            report["bytes_read"] / plan["bytes_read_bound"],
        )
        row(case.name, data, *sizes, *ratios)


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
