"""Requests to a store. Failures that may pass are tried again, and the rest become our errors."""

import asyncio
import contextlib
import errno
import functools
import logging
import re
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import tenacity

from dcgemm.errors import DcgemmError, StorageError
from dcgemm.io.zarr import internals

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 15  # seconds
AT_ONCE = 64  # small requests
retries = ContextVar("retries", default=0)  # that this thread has made

_LASTING_ERRORS = FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError
_LASTING_CODES = "ENOSPC EDQUOT EFBIG EROFS ENAMETOOLONG ELOOP EINVAL ENOSYS EXDEV"
# fsspec lets the errors of these through, and they are optional, so they go by name.
_NETWORK_LIBRARIES = "aiobotocore", "aiohttp", "botocore"
_NETWORK_FAILURES = (
    "ClientConnectionError ClientPayloadError ConnectionError HTTPClientError IncompleteReadError"
)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, (DcgemmError, *_LASTING_ERRORS)):
        return False
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0) not in _LASTING_CODES.split()
    busy = getattr(error, "status", None) in (429, 500, 502, 503, 504)
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return busy or not kinds.isdisjoint(_NETWORK_FAILURES.split())


def _note_retry(error: BaseException | None) -> None:
    retries.set(retries.get() + 1)
    logging.getLogger(__name__).info("trying the store again after %s", type(error).__name__)


# One instance serves all calls. tenacity's decorator would copy it for each.
_retrying = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_random_exponential(0.05, max=2),
    stop=tenacity.stop_after_delay(PATIENCE),
    before_sleep=lambda attempt: _note_retry(attempt.outcome.exception() if attempt.outcome else None),
    reraise=True,
)


def request(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for a store's answer. Whatever it raises, as obstore and zipfile do, becomes an `OSError`."""
    try:
        return internals.run(coroutine)
    except (OSError, MemoryError, DcgemmError):
        raise
    except Exception as error:
        if type(error).__module__.startswith(_NETWORK_LIBRARIES):
            raise
        raise OSError(errno.EINVAL, f"{type(error).__name__}: {error}") from error


def request_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Send requests at once. If one fails, it is raised when none is under way any more."""

    async def gather() -> list[Any]:
        answers = await asyncio.gather(*coroutines, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers

    return request(gather())


def retried(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function, so that it is called again for a while after a failure that may pass."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:  # without tenacity, whose bookkeeping takes longer than reading a small chunk
            return function(*arguments, **keywords)
        except Exception as error:
            if not _may_pass(error):
                raise
            _note_retry(error)
        return _retrying(function, *arguments, **keywords)

    return call


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Turn a store's failure in this block into a `StorageError` that says what was being done."""
    try:
        yield
    except DcgemmError:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and not type(error).__module__.startswith(_NETWORK_LIBRARIES):
            raise
        # Without the original, whose text a traceback would show.
        raise StorageError(f"{doing} failed: {without_credentials(str(error) or repr(error))}") from None


def without_credentials(text: str) -> str:
    """Take the user and the query out of every URL."""
    return re.sub(r"(://[^\s'\"?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^\s'\"/]*@", "://", text))
