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

_limited = threading.Lock()


@contextlib.contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Lower the number of threads in this process. Dask starts its worker processes with one.

    While one job has lowered it, others leave it alone: they would restore that job's number.
    """
    with contextlib.ExitStack() as stack:
        if _limited.acquire(blocking=False):
            stack.callback(_limited.release)
            libraries = _libraries(len(sys.modules))
            fewest = min([most, *(info["num_threads"] or most for info in libraries.info())])
            stack.enter_context(libraries.limit(limits=fewest))
        yield


@functools.lru_cache(1)
def _libraries(modules: int) -> Any:
    """The search takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController().select(user_api="blas")
