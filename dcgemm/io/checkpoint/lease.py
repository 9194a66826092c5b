"""The right to write to an output. Once it has passed to another run, the old one can change nothing."""

import contextlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from zarr.core.sync import sync

from dcgemm.core.arrays import Bytes
from dcgemm.errors import StorageError
from dcgemm.io.storage import files, s3
from dcgemm.io.storage.location import AT_ONCE, Location
from dcgemm.io.storage.retry import retried, storage_errors

RUN_FOLDER = ".dcgemm"
LEASES = f"{RUN_FOLDER}/lease"


@dataclass(frozen=True)
class Lease:
    """Holds for as long as its document is stored. A successor deletes that before anything else.

    Looking first leaves a gap, in which a writer may be frozen for any time. So each write passes through
    something that the successor destroys: the lease's own folder on a file system, and on S3 a multipart
    upload that was begun before the look.
    """

    root: Location  # the array or group that is leased
    number: int
    token: str
    member: str = ""  # the array of that group from which this handle's keys count

    @property
    def location(self) -> Location:
        return self.root.child(self.member) if self.member else self.root

    def within(self, member: str) -> "Lease":
        """The same lease, for the keys of one member of its group."""
        return replace(self, member=member)

    @property
    def key(self) -> str:
        return f"{LEASES}/{self.number}"

    @property
    def folder(self) -> str:
        return f"{LEASES}/run-{self.token}"

    def held(self) -> bool:
        with storage_errors(f"out: reading {self.location}"):
            return read_document(self.root, self.key).get("token") == self.token

    def check(self) -> None:
        if not self.held():
            raise StorageError(f"out: {self.location} is missing, or another run has taken it over")

    def put(self, key: str, *parts: Bytes, durable: bool = False) -> None:
        with storage_errors(f"out: writing {self.location}"):
            if s3.is_s3(self.location.store):
                self._upload(self.location.full(key), b"".join(parts))
                return
            self.check()
            try:
                self.root.set(self._from_root(key), *parts, via=self.folder, durable=durable)
            except FileNotFoundError:
                self.check()
                raise

    @retried
    def _upload(self, key: str, data: bytes) -> None:
        store = self.location.store
        upload = sync(s3.begin_upload(store, key))
        try:
            self.check()
        except StorageError:
            sync(s3.abort_upload(store, key, upload))
            raise
        if not sync(s3.finish_upload(store, key, upload, data)):
            self.check()
            raise ConnectionAbortedError("the upload was aborted")

    @retried
    def end_other_writes(self) -> None:
        """Of the leases before this one, whose documents have gone."""
        location, store = self.root, self.root.store
        for name in location.child(LEASES).list_names():
            if name.startswith("run-") and f"{LEASES}/{name}" != self.folder and self.held():
                location.child(f"{LEASES}/{name}").delete_all()

        async def under_way() -> list[tuple[str, str]]:
            return [upload async for upload in s3.uploads(store, location.full(""))]

        for upload in sync(under_way()) if s3.is_s3(store) else ():
            self.check()
            sync(s3.abort_upload(store, *upload))

    def put_json(self, key: str, document: Any, durable: bool = False) -> None:
        self.put(key, json.dumps(document, indent=2).encode(), durable=durable)

    def delete(self, keys: Sequence[str]) -> None:
        with storage_errors(f"out: tidying {self.location}"):
            for start in range(0, len(keys), AT_ONCE):
                self.check()
                self._delete(keys[start : start + AT_ONCE])

    @retried
    def _delete(self, keys: Sequence[str]) -> None:
        if not (root := self.root.folder):
            self.location.delete(keys)
            return
        for key in keys:
            try:
                (root / self._from_root(key)).rename(root / self.folder / uuid.uuid4().hex).unlink(
                    missing_ok=True
                )
            except FileNotFoundError:
                self.check()

    def move(self, key: str, source: str, data: Bytes) -> None:
        """Put in place, for good, the value `data` that the key `source` holds."""
        if root := self.location.folder:
            self.check()
            # The same task, on a worker that was given up for lost, may have just moved it.
            with storage_errors(f"out: writing {self.location}"), contextlib.suppress(FileNotFoundError):
                retried(files.move)(root / source, root / key, durable=True)
        else:
            self.put(key, data)

    def _from_root(self, key: str) -> str:
        return f"{self.member}/{key}" if self.member else key


def read_document(location: Location, key: str) -> dict[str, Any]:
    """Empty if it is absent, or torn by a power cut."""
    return parse_document(location.get(key) or b"")


def parse_document(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
