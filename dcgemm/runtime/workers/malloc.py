"""Keeps glibc's malloc from hoarding while a job runs.

Once a large block has been freed, glibc serves the next ones from per-thread heaps that it does not shrink.
Compressors and stores allocate a chunk at a time from many threads, so those heaps would break the budget.
"""

import ctypes
import os
import platform
import threading

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEAN = 128 << 10  # where glibc starts
_RELAXED = 32 << 20  # where it ends up in any program that uses large arrays; there is no way to ask

# Dask's nanny sets this variable for its workers, to the same end.
_OURS_TO_TUNE = platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ

_lock = threading.RLock()
_jobs = 0


def job_began() -> None:
    _count(+1)


def job_ended() -> None:
    _count(-1)


def _count(change: int) -> None:
    global _jobs
    if not _OURS_TO_TUNE:
        return
    with _lock:
        _jobs += change
        threshold, libc = _LEAN if _jobs else _RELAXED, ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, threshold)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)
