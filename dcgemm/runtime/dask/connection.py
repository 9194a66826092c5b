"""Connects to a scheduler by its address or its file, with Dask's own security settings."""

import os
import ssl
from typing import Any

from distributed import Client
from distributed.comm.addressing import get_address_host, parse_address
from distributed.comm.core import CommClosedError
from distributed.deploy.cluster import Cluster
from distributed.utils import json_load_robust

from dcgemm.errors import ClusterError, InputNotFoundError, InputValueError

_CONNECT_SECONDS = 10.0
_SETTINGS = "ca-file, client.cert and client.key in Dask's distributed.comm.tls"


class _Impatient(Client):
    """Dask's timeout leaves out the handshake, for which a frozen scheduler would keep it waiting."""

    def __init__(self, address: str | Cluster, timeout: float) -> None:
        Client.__init__(self, address, timeout=timeout, set_as_default=False)

    def start(self, **keywords: Any) -> None:
        try:
            Client.start(self, callback_timeout=keywords["timeout"] + 1, **keywords)
        except Exception:
            Client.close(self)  # or it is closed as Python exits, with a delay and a traceback
            raise


def client_of(scheduler: str | Cluster, timeout: float) -> Client:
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
    """Its scheduler may be starting. Dask's own client would wait for the file for ever."""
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
    """Dask reports most failures of TLS as a closed stream."""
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
