"""The registry of the calls whose outputs are archived, and of the writes at which they were stopped."""

import contextlib
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dcgemm.cli.main import main
from tests.mishaps import before_writes

OPERATIONS, WORKFLOWS = {}, {}
FINISHED = "finished"


@dataclass(frozen=True)
class Stop:
    """The write at which a run is stopped: the one that follows `after` others to paths like `pattern`."""

    pattern: str
    after: int = 0
    leaves: str = ""  # matches a file that the run must leave, for the state to be what its name says
    kill: bool = False  # by SIGKILL, and not by a write that fails
    slow: bool = False  # the earlier writes take so long that a workflow's NumPy step notes them


@dataclass(frozen=True)
class Case:
    """One call, in one stored state. `run(inputs, out)` makes the call, and checks the values."""

    run: Callable
    state: str
    stop: Stop | None
    existing: str | None  # the input of which the output begins as a copy

    @property
    def name(self):
        return f"{self.run.__name__}-{self.state}"

    def out(self, root):
        """Only a parent that is named *.zarr is a group."""
        return root / self.name / ("out.zarr/out" if "group" in self.run.__name__ else "out")

    def call(self, root):
        """Return the call's result, and the files that it wrote, relative to the output."""
        out, written = self.out(root), []
        with before_writes("", written.append):
            result = self.run(root / "inputs", out)
        return result, {path.relative_to(out).as_posix() for path in written if path.is_relative_to(out)}


def case(registry, existing=None, **stops):
    """Register a call: once as it is when finished, and once for each of the `stops`."""

    def register(run):
        for state, stop in ({FINISHED: None} | stops).items():
            made = Case(run, state, stop, existing)
            registry[made.name] = made
        return run

    return register


def printed(*words):
    """Run a command with --json, and return what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        status = main([*map(str, words), "--json"])
    assert status == 0
    return json.loads(text.getvalue())


def is_chunk(name):
    """Tell whether a file holds values: a chunk or a shard, staged or not, a partial sum or a sorted run."""
    parts = Path(name).parts
    return "lease" not in parts and "records" not in parts and parts[-1][-1].isdigit()
