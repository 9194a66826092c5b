"""Keeps Dask's profiler from deadlocking a worker, on Python before 3.11.9.

It calls `sys._current_frames`, which locks the list of threads and then allocates. If that starts the garbage
collector, Dask's callback for it may hand the GIL to a task that secedes. That task starts a thread, and so
waits for the list while it holds the GIL. Later Pythons keep the collector out of the call, as we do here.
"""

import gc
import sys
import threading
from types import FrameType

_current_frames, _lock = sys._current_frames, threading.Lock()


def make_safe() -> None:
    if sys.version_info < (3, 11, 9):
        sys._current_frames = _without_collecting


def _without_collecting() -> dict[int, FrameType]:
    with _lock:
        enabled = gc.isenabled()
        gc.disable()
        try:
            return _current_frames()
        finally:
            if enabled:
                gc.enable()
