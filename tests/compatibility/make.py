"""Takes `outputs.tar.xz` and `surface.json` from the release. Run it outside any checkout:

    PYTHONPATH=RELEASE:CHECKOUT/tests RELEASES_PYTHON -m compatibility.make

RELEASE is the folder of its source, so that the helpers in `tests` are the release's too.
"""

import contextlib
import errno
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import xxhash

import dcgemm
from tests.mishaps import before_writes

from . import archive, inputs, operations, surface, workflows  # noqa: F401 (they register their cases)
from .cases import OPERATIONS, WORKFLOWS, is_chunk, printed

CASES = OPERATIONS | WORKFLOWS


def main():
    if Path(dcgemm.__file__).parents[1] == Path(__file__).parents[2]:
        sys.exit("This is the checkout's dcgemm, and not the release's")
    with tempfile.TemporaryDirectory() as folder:
        make_archive(Path(folder).resolve())
    with tempfile.TemporaryDirectory() as folder:
        surface.FILE.write_text(json.dumps(surface.describe(Path(folder)), indent=1) + "\n")


def make_archive(root):
    inputs.write(root / "inputs")
    with mock.patch("xxhash.xxh3_128_hexdigest", wraps=xxhash.xxh3_128_hexdigest) as hashing:
        for case in CASES.values():
            bring_about(case, root)
        files = archive.files_in(root)
        states = {name: carry_on(case, root) for name, case in CASES.items()}
    texts = dict.fromkeys(call.args[0] for call in hashing.call_args_list)
    archive.pack(files, root, [text.decode() for text in texts if os.fsencode(root) in text], states)


def bring_about(case, root):
    """Make the call, up to the case's stop."""
    out, stop = case.out(root), case.stop
    (root / case.name).mkdir()
    if case.existing:
        shutil.copytree(root / "inputs" / case.existing, out)
    if not stop:
        case.run(root / "inputs", out)
        return
    if stop.kill:
        process = multiprocessing.get_context("spawn").Process(
            target=run_until_stopped, args=(case.name, root)
        )
        process.start()
        process.join()
        stopped = process.exitcode == -signal.SIGKILL
    else:
        stopped = run_until_stopped(case.name, root)
    assert stopped, f"{case.name} was not stopped"
    left = [path for path in out.rglob("*") if path.is_file() and re.search(stop.leaves, str(path))]
    assert left, f"{case.name} left nothing like {stop.leaves}"


def run_until_stopped(name, root):
    case, writes = CASES[name], []

    def write(path):
        writes.append(path)
        if len(writes) <= case.stop.after:
            time.sleep(2.1 * case.stop.slow)
        elif case.stop.kill:
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            raise OSError(errno.EROFS, "cut off")

    # The command line turns the error into an exit status, which the call asserts to be zero.
    with before_writes(case.stop.pattern, write), contextlib.suppress(dcgemm.DcgemmError, AssertionError):
        case.run(root / "inputs", case.out(root))
    return len(writes) > case.stop.after


def carry_on(case, root):
    """Repeat the call, and return what the release says of the stored state, and how much of it it keeps."""
    out = case.out(root)
    chunks = {name for name, file in archive.files_in(out).items() if file and is_chunk(name)}
    state = {"info": printed("info", out)} if case.name in OPERATIONS else {}
    result, written = case.call(root)
    state["kept"] = sorted(chunks - written)
    assert state["kept"], f"{case.name} has no work to keep"
    if case.stop and case.stop.slow:
        assert any(re.search(case.stop.leaves, str(out / name)) for name in state["kept"]), case.name
    if case.name in WORKFLOWS:
        state |= {"arrays": result.to_dict()["arrays"], "summary": result.summary}
        state["reports"] = {name: _work(report) for name, report in result.reports.items()}
    elif result:
        state["report"] = _work(result.report)
    return state


def _work(report):
    return {name: getattr(report, name) for name in ("flops_resumed", "bytes_written")}


if __name__ == "__main__":
    main()
