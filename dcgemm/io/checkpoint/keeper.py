"""Takes, keeps and gives up the lease on an output."""

import contextlib
import functools
import json
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from dcgemm.errors import OutputExistsError, StorageError
from dcgemm.io.checkpoint.lease import LEASES, RUN_FOLDER, Lease, read_document
from dcgemm.io.storage.deletion import delete_if_empty
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors

BEAT, SILENCE = 1.0, 20.0  # seconds. Only changes count, so hosts need not agree on the time.
_LAST_WORDS = 1.5  # seconds that an interrupted run waits for a store

_held_here: set[str] = set()


class LeaseKeeper:
    def __init__(self, location: Location) -> None:
        if not location.fenced and not location.resident:
            warnings.warn(
                f"out: {location} is in a store that cannot fence its writers, as a folder or S3 can. A run "
                "that is taken for dead, and wakes, may still write to it. Let only one run use it at a time",
                stacklevel=1,
            )
        self._ended = threading.Event()
        self._beating = threading.Lock()  # or on an object store, a slow beat could outlast its lease
        with storage_errors(f"out: opening {location}"):
            lapsed = _leases(location)
            if lapsed and not _lapses(location, max(lapsed)):
                lapsed = {}
            self.lease = _claim(location, lapsed)
        self._heart = threading.Thread(target=self._beat, name="dcgemm-lease", daemon=True)
        self._heart.start()

    def renew(self) -> None:
        """Shut out our own tasks, which may still be running on a worker that was given up for lost."""
        old = self.lease
        with self._beating, storage_errors(f"out: writing {old.location}"):
            ours_and_losers = {n: token for n, token in _leases(old.location).items() if n <= old.number}
            old.check()
            self.lease = _claim(old.location, ours_and_losers)
        _held_here.discard(old.token)

    def end(self, patience: float | None) -> None:
        self._ended.set()
        self._heart.join(patience)
        _held_here.discard(self.lease.token)

    def _beat(self) -> None:
        while not self._ended.wait(BEAT):
            # If the store fails, the run's own writes will say so.
            with self._beating, contextlib.suppress(StorageError), storage_errors("renewing the lease"):
                if (lease := self.lease).held():
                    lease.location.set(f"{lease.key}.beat", uuid.uuid4().hex.encode(), via=lease.fence)
        with contextlib.suppress(StorageError), storage_errors("giving up the lease"):  # it will lapse
            _give_up(self.lease)


@contextlib.contextmanager
def held(location: Location) -> Iterator[LeaseKeeper]:
    keeper, patience = LeaseKeeper(location), _LAST_WORDS
    try:
        yield keeper
        patience = SILENCE
    finally:
        keeper.end(patience)


def owner(location: Location) -> str | None:
    """Who holds the lease, unless they are known to be dead."""
    leases = _leases(location)
    document = read_document(location, f"{LEASES}/{max(leases)}") if leases else {}
    return _name(document) if document and not _is_dead(document) else None


def _leases(location: Location) -> dict[int, str | None]:
    """The token of each, by number. Numbers alone would not do: they start again whenever none is left."""
    names = filter(str.isdecimal, location.child(LEASES).list_names())
    return {int(name): read_document(location, f"{LEASES}/{name}").get("token") for name in names}


def _lapses(location: Location, number: int) -> bool:
    """Wait until the holder is known to be dead, or has been silent for long. False if it leaves first."""
    key = f"{LEASES}/{number}"
    beat, deadline = location.get(f"{key}.beat"), time.monotonic() + SILENCE
    while time.monotonic() < deadline:
        if not location.exists(key):
            return False
        if _is_dead(document := read_document(location, key)):
            break
        if location.get(f"{key}.beat") not in (beat, None):
            raise _busy(location, _name(document))
        time.sleep(BEAT / 5)
    return True


def _claim(location: Location, lapsed: dict[int, str | None]) -> Lease:
    """Succeed these leases. Whoever finds any other gives way, so of two at once, one wins or neither."""
    lease = Lease(location, max(lapsed, default=-1) + 1, uuid.uuid4().hex)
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
            location.open_fence(lease.fence)
        except (FileExistsError, FileNotFoundError):
            if location.folder and location.folder.is_dir():  # a run that ended took the empty folders along
                raise _busy(location) from None
            raise
        others = _leases(location)
        if others.pop(lease.number, None) != lease.token or not others.items() <= lapsed.items():
            raise _busy(location)
        location.delete([f"{LEASES}/{number}{suffix}" for number in others for suffix in (".beat", "")])
        lease.close_other_fences()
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
    location.close_fence(lease.fence)
    if location.folder:
        delete_if_empty(location.folder / folder for folder in (LEASES, RUN_FOLDER))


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
