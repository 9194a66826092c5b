"""Takes, keeps and gives up the lease on an output."""

import contextlib
import functools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from dcgemm.errors import OutputExistsError, StorageError
from dcgemm.store.faults import storage_errors
from dcgemm.store.lease import LEASES, RUN_FOLDER, Lease, read_document
from dcgemm.store.location import Location

BEAT, SILENCE = 1.0, 20.0  # seconds. Only changes count, so hosts need not agree on the time.
_LAST_WORDS = 1.5  # seconds that an interrupted run waits for a store

_held_here: set[str] = set()


class Tenure:
    def __init__(self, location: Location) -> None:
        self._ended = threading.Event()
        with storage_errors(f"out: opening {location}"):
            number = _latest(location)
            if number is not None:
                _outwait(location, number)
            self.lease = _claim(location, 0 if number is None else number + 1)
        self._heart = threading.Thread(target=self._beat, name="dcgemm-lease", daemon=True)
        self._heart.start()

    def renew(self) -> None:
        """Shut out our own tasks, which may still be running on a worker that was given up for lost."""
        old = self.lease
        old.check()
        with storage_errors(f"out: writing {old.location}"):
            self.lease = _claim(old.location, old.number + 1)
        _held_here.discard(old.token)

    def end(self, patience: float | None) -> None:
        self._ended.set()
        self._heart.join(patience)
        _held_here.discard(self.lease.token)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT):
            # If the store fails, the run's own writes will say so.
            with contextlib.suppress(StorageError), storage_errors("renewing the lease"):
                if (lease := self.lease).held():
                    lease.location.set(f"{lease.key}.beat", uuid.uuid4().hex.encode(), via=lease.folder)
        with contextlib.suppress(StorageError), storage_errors("giving up the lease"):  # it will lapse
            _give_up(self.lease)


@contextlib.contextmanager
def held(location: Location) -> Iterator[Tenure]:
    tenure, patience = Tenure(location), _LAST_WORDS
    try:
        yield tenure
        patience = SILENCE
    finally:
        tenure.end(patience)


def owner(location: Location) -> str | None:
    """Who holds the lease, unless they are known to be dead."""
    number = _latest(location)
    document = {} if number is None else read_document(location, f"{LEASES}/{number}")
    return _name(document) if document and not _is_dead(document) else None


def _latest(location: Location) -> int | None:
    return max((int(name) for name in location.child(LEASES).list_names() if name.isdecimal()), default=None)


def _outwait(location: Location, number: int) -> None:
    """Return once the holder has gone, or has been silent for too long."""
    key = f"{LEASES}/{number}"
    beat, deadline = location.get(f"{key}.beat"), time.monotonic() + SILENCE
    while time.monotonic() < deadline and location.exists(key):
        if _is_dead(document := read_document(location, key)):
            return
        if location.get(f"{key}.beat") not in (beat, None):
            raise _busy(location, _name(document))
        time.sleep(BEAT / 5)
    if _latest(location) not in (number, None):
        raise _busy(location)


def _claim(location: Location, number: int) -> Lease:
    lease, leases = Lease(location, number, uuid.uuid4().hex), location.child(LEASES)
    _held_here.add(lease.token)
    try:
        holder = {
            "token": lease.token,
            "host": socket.gethostname(),
            "pids": _pid_space(),
            "pid": os.getpid(),
        }
        try:
            location.create(lease.key, json.dumps(holder).encode())
            if location.folder:
                (location.folder / lease.folder).mkdir()
        except (FileExistsError, FileNotFoundError):
            if location.folder and location.folder.is_dir():  # a run that ended took the empty folders along
                raise _busy(location) from None
            raise
        others = set(leases.list_names()) - {str(number), f"run-{lease.token}"}
        if not lease.held() or any(name.isdecimal() and int(name) > number for name in others):
            raise _busy(location)
        leases.delete([name for name in others if not name.startswith("run-")])
        lease.end_other_writes()
    except BaseException:
        _held_here.discard(lease.token)
        with contextlib.suppress(OSError):
            _give_up(lease)
        raise
    return lease


def _give_up(lease: Lease) -> None:
    """Only deletes, so that it works on a full disk."""
    location = lease.location
    if lease.held():
        location.delete([f"{lease.key}.beat", lease.key])
    if location.folder:
        location.child(lease.folder).delete_all()
        for folder in (LEASES, RUN_FOLDER):
            with contextlib.suppress(OSError):  # unless they are empty
                (location.folder / folder).rmdir()


def _is_dead(holder: dict[str, Any]) -> bool:
    if (holder.get("host"), holder.get("pids")) != (socket.gethostname(), _pid_space()):
        return False
    if holder["pid"] == os.getpid():
        return holder["token"] not in _held_here
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


@functools.cache
def _pid_space() -> str:
    """Containers may share a host's name, and number their processes apart."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _name(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid')} on {holder.get('host')}"


def _busy(location: Location, holder: str = "") -> OutputExistsError:
    who = f" ({holder})" if holder else ""
    return OutputExistsError(f"out: another run{who} is writing {location}. Wait for it, or stop it")
