"""Ways to stop a run at a chosen write. Every write to a file system ends in `os.replace`.

Run as a module, it is dcgemm's command line with a `Hold` on its writes.
"""

import contextlib
import errno
import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.cli.main import main
from tests.clusters import wait_until
from tests.oracle import assert_product, raises, random, stored

RECORD, CHUNK, METADATA = r"/records/", r"/c/[\d/]+$", r"/zarr\.json$"
_replace = os.replace


class Patches:
    """Stored operands whose product takes many patches, and so can be stopped part way."""

    def __init__(self, folder, rows=512):
        self.values = random((rows, 64), seed=1), random((64, 512), seed=2)
        self.a, self.b = folder / "a", folder / "b"
        for path, values in zip((self.a, self.b), self.values, strict=True):
            stored(path, values, chunks=(64, 64), compressors=None)

    def gemm(self, out, **options):
        new = {} if isinstance(out, zarr.Array) or "c" in options else {"chunks": 128}
        threads = {} if "client" in options else {"threads": 2}
        return dcgemm.gemm(self.a, self.b, out, **{"memory": "8MiB", **new, **threads, **options})

    def command(self, out, *flags):
        """The same call, for the command line."""
        new = [] if "--c" in flags else ["--chunks", "128"]
        threads = [] if "--scheduler" in flags else ["--threads", "2"]
        return ["gemm", self.a, self.b, out, "--memory", "8MiB", *new, *threads, *flags]

    def check(self, result, **keywords):
        assert_product(result, *self.values, **keywords)


def values_at(path):
    return zarr.open_array(path, mode="r")[...]


def assert_same_bits(first, second):
    assert np.asarray(first).tobytes() == np.asarray(second).tobytes()


def assert_does_not_open(path):
    with pytest.raises(FileNotFoundError):
        zarr.open(path, mode="r")


def assert_partly_resumed(result):
    assert 0 < result.report.flops_resumed < result.report.flops


def records(out):
    return sorted(out.glob(".dcgemm/*/records/*"))


def info(path, capsys, *flags):
    capsys.readouterr()
    assert main(["info", str(path), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def before_writes(pattern, action, after=0):
    """A patch that calls `action(path)` before each write to a matching path, but for the first few."""
    count = itertools.count()

    def replace(source, path):
        if re.search(pattern, str(path)) and next(count) >= after:
            action(Path(path))
        _replace(source, path)

    return mock.patch("os.replace", replace)


@contextlib.contextmanager
def cut_off(pattern=RECORD, after=0):
    """The run in this block fails at such a write."""

    def refuse(path):
        raise OSError(errno.EROFS, "cut off")

    with before_writes(pattern, refuse, after), raises(OSError, "cut off"):
        yield


class Hold:
    """Keeps such writes waiting, after their look at the lease. Files are its signals, between processes."""

    def __init__(self, signals, pattern=RECORD, after=0):
        self.signals, self.pattern, self.after = signals, pattern, after
        signals.mkdir()

    def install(self):
        """In a process other than the tests'."""
        os.replace = before_writes(self.pattern, self.wait, self.after).new

    def wait(self, path):
        (self.signals / f"held.{os.getpid()}").touch()
        while not (self.signals / "open").exists():
            time.sleep(0.02)

    def processes(self):
        return {int(path.suffix[1:]) for path in self.signals.glob("held.*")}

    def open_up(self):
        (self.signals / "open").touch()


@contextlib.contextmanager
def held_in_background(hold, call, client=None, workers=1):
    """Yields the call's future, once that many workers are held. Leaving lets it go on to its end."""
    if client:
        client.run(hold.install)
    with (
        contextlib.nullcontext() if client else before_writes(hold.pattern, hold.wait, hold.after),
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            job = pool.submit(call)
            wait_until(lambda: len(hold.processes()) >= workers or (job.done() and job.result()))
            assert not job.done()
            yield job
        finally:
            hold.open_up()


@contextlib.contextmanager
def held_process(hold, arguments, program=("-m", "tests.mishaps")):
    """Yields a process that runs the command, once a write is held."""
    (hold.signals / "hold").write_bytes(pickle.dumps(hold))
    command = [sys.executable, *program, hold.signals / "hold", *arguments]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(lambda: hold.processes() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            process.kill()
            hold.open_up()


def messages(errors):
    """The lines of a command's standard error, but for the address of the live page."""
    return [line for line in errors.splitlines() if "watch it at" not in line]


def kill_points(folder, call):
    """Make the call. Then put the folder, in turn, in each state in which a kill could have left it."""
    states, lock = {}, threading.RLock()

    def note():
        state = {
            path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
            for path in folder.rglob("*")
        }
        files = frozenset(item for item in state.items() if item[1] and "lease" not in item[0].parts)
        states.setdefault(files, state)

    def noting(change):
        def changed(*arguments, **keywords):
            with lock:
                note()
                change(*arguments, **keywords)

        return changed

    changes = {name: noting(getattr(os, name)) for name in ("replace", "rename", "unlink", "rmdir")}
    with mock.patch.multiple(os, **changes):
        call()
    note()
    assert len(states) > 5
    for state in states.values():
        shutil.rmtree(folder)
        for path, file in state.items():
            (path.parent if file else path).mkdir(parents=True, exist_ok=True)
            if file:
                path.write_bytes(file[0])
                os.utime(path, ns=(file[1], file[1]))
        yield


if __name__ == "__main__":
    pickle.loads(Path(sys.argv[1]).read_bytes()).install()
    sys.exit(main(sys.argv[2:]))
