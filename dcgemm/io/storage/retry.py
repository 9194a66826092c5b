"""A store's failures: those that may pass are tried again, and the rest become our errors."""

import contextlib
import errno
import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import tenacity

from dcgemm.errors import DcgemmError, StorageError

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE = 15  # seconds
retries = ContextVar("retries", default=0)  # that this thread has made

_LASTING_ERRORS = FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError
_LASTING_CODES = "ENOSPC EDQUOT EFBIG EROFS ENAMETOOLONG ELOOP EINVAL ENOSYS EXDEV"
# fsspec lets the errors of these through, and they are optional, so they go by name.
_NETWORK_LIBRARIES = "aiobotocore", "aiohttp", "botocore"
_NETWORK_FAILURES = {"ClientConnectionError", "ClientPayloadError", "ConnectionError", "HTTPClientError"}


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, (DcgemmError, *_LASTING_ERRORS)):
        return False
    if isinstance(error, OSError):
        return errno.errorcode.get(error.errno or 0) not in _LASTING_CODES.split()
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & _NETWORK_FAILURES) or getattr(error, "status", None) in (429, 500, 502, 503, 504)


def _note_retry(attempt: tenacity.RetryCallState) -> None:
    retries.set(retries.get() + 1)
    error = attempt.outcome and attempt.outcome.exception()
    logging.getLogger(__name__).info("trying the store again after %s", type(error).__name__)


# One instance serves all calls. tenacity's decorator would copy it for each.
_retrying = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_random_exponential(0.05, max=2),
    stop=tenacity.stop_after_delay(PATIENCE) & tenacity.stop_after_attempt(2),
    before_sleep=_note_retry,
    reraise=True,
)


def retried(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return _retrying(function, *arguments, **keywords)

    return call


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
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
    """Takes the user and the query out of every URL."""
    return re.sub(r"(://[^\s'\"?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^\s'\"/]*@", "://", text))
