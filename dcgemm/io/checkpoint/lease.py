"""The right to write to an output. Once it has passed to another run, the old one can change nothing."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dcgemm.core.arrays import Bytes
from dcgemm.errors import StorageError
from dcgemm.io.storage.deletion import OURS
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import AT_ONCE, storage_errors

RUN_FOLDER = OURS
LEASES = f"{RUN_FOLDER}/lease"


@dataclass(frozen=True)
class Lease:
    """A lease holds for as long as its document is stored. A successor deletes that before anything else.

    Looking at the document leaves a gap, in which a writer may be frozen for any time. So each write also
    passes through the lease's fence, which the successor closes next. See `Location.set_fenced`.
    """

    root: Location  # the array or group that is leased
    number: int
    token: str
    member: str = ""  # the array of that group from which this handle's keys count

    @functools.cached_property
    def location(self) -> Location:
        return self.root.child(self.member) if self.member else self.root

    def within(self, member: str) -> "Lease":
        """Return the same lease, for the keys of one member of its group."""
        return replace(self, member=member)

    @property
    def key(self) -> str:
        return f"{LEASES}/{self.number}"

    @property
    def fence(self) -> str:
        return f"{LEASES}/run-{self.token}"

    def held(self) -> bool:
        with storage_errors(f"out: reading {self.location}"):
            return read_document(self.root, self.key).get("token") == self.token

    def check(self) -> None:
        if not self.held():
            raise StorageError(f"out: {self.location} is missing, or another run has taken it over")

    def put(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        with self._changing("writing"):
            self.root.set_fenced(self._from_root(key), parts, self.fence, self.check, durable)

    def put_json(self, key: str, document: Any, durable: bool = False) -> None:
        self.put(key, json.dumps(document, indent=2).encode(), durable=durable)

    def move(self, key: str, source: str, data: Bytes) -> None:
        """Put in place, for good, the value `data` that the key `source` holds."""
        with self._changing("writing"):
            if self.root.folder:
                self.check()
            if not self.location.move(key, source):
                self.put(key, data)

    def delete(self, keys: Sequence[str]) -> None:
        with self._changing("tidying"):
            for start in range(0, len(keys), AT_ONCE):
                self.check()
                self.root.delete([self._from_root(key) for key in keys[start : start + AT_ONCE]], self.fence)

    def delete_all(self, folder: str) -> None:
        """Delete one of dcgemm's own folders with all that is in it."""
        with self._changing("tidying"):
            self.check()
            self.location.child(folder).delete_all(self.root.child(self.fence).folder)

    def close_other_fences(self) -> None:
        """End the writes of the leases before this one, whose documents have gone."""
        for name in self.root.child(LEASES).list_names():
            if name.startswith("run-") and f"{LEASES}/{name}" != self.fence and self.held():
                self.root.close_fence(f"{LEASES}/{name}")

    @contextlib.contextmanager
    def _changing(self, doing: str) -> Iterator[None]:
        with storage_errors(f"out: {doing} {self.location}"):
            try:
                yield
            except FileNotFoundError:
                self.check()  # for the clearer error, if it is the fence that has gone
                raise

    def _from_root(self, key: str) -> str:
        return f"{self.member}/{key}" if self.member else key


def read_document(location: Location, key: str) -> dict[str, Any]:
    """Read a JSON object, which is empty if the key is absent or was torn by a power cut."""
    return parse_document(location.get(key) or b"")


def parse_document(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
