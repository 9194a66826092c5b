"""Shares a worker's cores among the tasks that may call the BLAS.

Left alone, each call would start a thread on every core, and those go on spinning when it has returned.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

_lock, _limits = threading.Lock(), contextlib.ExitStack()
_tasks = 0


@contextlib.contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Lower the number of threads for the whole process, until the last task that asked has ended."""
    global _tasks
    with _lock:
        _tasks += 1
    try:
        with _lock:
            for library in _libraries(len(sys.modules)):
                if (threads := library.num_threads or 0) > most:
                    library.set_num_threads(most)
                    _limits.callback(library.set_num_threads, threads)
        yield
    finally:
        with _lock:
            _tasks -= 1
            if not _tasks:
                _limits.close()


@functools.lru_cache(1)
def _libraries(modules: int) -> list[Any]:
    """The search takes milliseconds, so it is repeated only after an import."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
