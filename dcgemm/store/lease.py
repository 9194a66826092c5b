"""The right to write to an output. Once it has passed to another run, the old one can change nothing."""

import contextlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dcgemm.errors import StorageError
from dcgemm.spec.arrays import Bytes
from dcgemm.store import files, s3
from dcgemm.store.faults import retried, storage_errors
from dcgemm.store.location import AT_ONCE, Location

RUN_FOLDER = ".dcgemm"
LEASES = f"{RUN_FOLDER}/lease"


@dataclass(frozen=True)
class Lease:
    """Holds for as long as its document is stored. A successor deletes that before anything else.

    Looking first leaves a gap, in which a writer may be frozen for any time. So on a file system each change
    passes through the lease's own folder, which goes with it. On S3 a write is conditional on the ETag from
    before the look.
    """

    location: Location
    number: int
    token: str

    @property
    def key(self) -> str:
        return f"{LEASES}/{self.number}"

    @property
    def folder(self) -> str:
        return f"{LEASES}/run-{self.token}"

    def held(self) -> bool:
        with storage_errors(f"out: reading {self.location}"):
            return read_document(self.location, self.key).get("token") == self.token

    def check(self) -> None:
        if not self.held():
            raise StorageError(f"out: {self.location} is missing, or another run has taken it over")

    def put(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        location = self.location
        with storage_errors(f"out: writing {location}"):
            while s3.is_s3(location.store):
                etag = location.etag(key)
                self.check()
                if location.set_if_unchanged(key, b"".join(parts), etag):
                    return
            self.check()
            try:
                location.set(key, *parts, via=self.folder, durable=durable)
            except FileNotFoundError:
                self.check()
                raise

    def put_json(self, key: str, document: Any, durable: bool = False) -> None:
        self.put(key, json.dumps(document, indent=2).encode(), durable=durable)

    def delete(self, keys: Sequence[str]) -> None:
        with storage_errors(f"out: tidying {self.location}"):
            for start in range(0, len(keys), AT_ONCE):
                self.check()
                self._delete(keys[start : start + AT_ONCE])

    @retried
    def _delete(self, keys: Sequence[str]) -> None:
        if not (root := self.location.folder):
            self.location.delete(keys)
            return
        for key in keys:
            try:
                (root / key).rename(root / self.folder / uuid.uuid4().hex).unlink(missing_ok=True)
            except FileNotFoundError:
                self.check()

    def replace(self, key: str, source: str, data: Bytes) -> None:
        """Put in place, for good, the value `data` that the key `source` holds."""
        if root := self.location.folder:
            self.check()
            # The same task, on a worker that was given up for lost, may have just moved it.
            with storage_errors(f"out: writing {self.location}"), contextlib.suppress(FileNotFoundError):
                retried(files.move)(root / source, root / key, durable=True)
        else:
            self.put(key, data)


def read_document(location: Location, key: str) -> dict[str, Any]:
    """Empty if it is absent, or torn by a power cut."""
    try:
        document = location.get_json(key)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
