"""Gets a client of the caller's Dask cluster, with Dask's own security settings."""

import contextlib
import os
import ssl
import warnings
from collections.abc import Iterator
from typing import Any

from distributed import Client, get_client, rejoin, secede
from distributed.comm.addressing import get_address_host, parse_address
from distributed.comm.core import CommClosedError
from distributed.deploy.cluster import Cluster
from distributed.utils import json_load_robust

from dcgemm.errors import ClusterError, InputNotFoundError, InputTypeError, InputValueError
from dcgemm.runtime.dask.internals import holds_slot, in_task

_CONNECT_SECONDS = 10.0
_SETTINGS = "ca-file, client.cert and client.key in Dask's distributed.comm.tls"


class _Impatient(Client):
    """A client whose timeout covers the handshake, for which a frozen scheduler would keep it waiting."""

    def __init__(self, address: str | Cluster, timeout: float) -> None:
        Client.__init__(self, address, timeout=timeout, set_as_default=False)

    def start(self, **keywords: Any) -> None:
        try:
            Client.start(self, callback_timeout=keywords["timeout"] + 1, **keywords)
        except Exception:
            Client.close(self)  # or it is closed as Python exits, with a delay and a traceback
            raise


def current_client() -> Client | None:
    """Find the caller's default client, or in a task that of its worker."""
    try:
        client: Client = get_client() if in_task() else Client.current()
    except ValueError:
        return None
    if client.asynchronous:
        warnings.warn(
            "the current Dask client is asynchronous, so dcgemm runs in this process and not on its cluster. "
            "Pass the scheduler's address as client",
            stacklevel=1,
        )
    return client if client.status == "running" and not client.asynchronous else None


@contextlib.contextmanager
def outside_slot() -> Iterator[None]:
    """If the caller is a task, give up its slot for this block, since the job may need it."""
    with contextlib.ExitStack() as stack:
        if holds_slot():
            secede()
            stack.callback(rejoin)
        yield


def client_for(given: Any, timeout: float) -> contextlib.AbstractContextManager[Client]:
    """Use the caller's client, or make one that lasts for the block."""
    if isinstance(given, Client):
        if given.asynchronous or given.status != "running":
            raise InputValueError("client is closed or asynchronous; pass a running, synchronous Client")
        return contextlib.nullcontext(given)
    if not isinstance(given, str | Cluster):
        raise InputTypeError(
            f"client must be a distributed.Client or a scheduler's address, not {type(given).__name__}"
        )
    return _connected(given, timeout)


def _connected(scheduler: str | Cluster, timeout: float) -> Client:
    address = scheduler if isinstance(scheduler, str) else scheduler.scheduler_address
    try:
        if isinstance(scheduler, str):
            get_address_host(address)
    except ValueError as error:
        raise InputValueError(f"client={address!r} is not a scheduler's address: {error}") from None
    try:
        return _Impatient(scheduler, _patience(timeout))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ClusterError(f"cannot reach the scheduler at {address}: {_cause(address, error)}") from error


def address_in(file: str, timeout: float) -> str:
    """Read a scheduler's address from its file, which may be late. Dask would wait for ever."""
    file = os.path.expanduser(file)
    try:
        return str(json_load_robust(file, timeout=_patience(timeout))["address"])
    except (OSError, KeyError, TypeError) as error:
        if not os.path.exists(file):
            raise InputNotFoundError(f"scheduler_file: no scheduler has written {file}") from None
        cause = error.strerror if isinstance(error, OSError) else None
        raise InputValueError(f"scheduler_file: {file}: {cause or 'it names no scheduler'}") from None


def _patience(timeout: float) -> float:
    return max(1, min(timeout, _CONNECT_SECONDS))


def _cause(address: str, error: Exception) -> str:
    """Explain a failure to connect. Dask reports most failures of TLS as a closed stream."""
    if isinstance(error, ssl.SSLError | FileNotFoundError | PermissionError):
        return f"the certificate or key cannot be loaded ({error}). Check {_SETTINGS}"
    if parse_address(address)[0] != "tls":
        if isinstance(error, CommClosedError):
            return "it closed the connection. If it requires TLS, its address begins with tls://"
    elif isinstance(error, TypeError):
        return f"TLS needs a certificate, and this client has none. Set {_SETTINGS}"
    elif isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.__cause__.verify_message}). Check {_SETTINGS}"
    elif isinstance(error, CommClosedError | ValueError):
        return f"it refused this client's certificate, or does not use TLS. Check {_SETTINGS}"
    return str(error) or "it does not answer"
