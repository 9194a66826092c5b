"""A place on S3, with the conditional and multipart writes that a lease needs and Zarr does not offer."""

import contextlib
import errno
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dcgemm.core.arrays import BYTE, Array, Bytes
from dcgemm.io.storage import fsspec_internals
from dcgemm.io.storage.location import Stamps
from dcgemm.io.storage.remote import Remote
from dcgemm.io.storage.retry import request, request_all, retried


class S3(Remote):
    """A fenced write is a multipart upload, which has a note in the fence's folder while it is under way.

    Closing the fence aborts the uploads that have notes. It cannot ask the server for them instead, since
    MinIO lists the uploads of one key at a time.
    """

    fenced = True

    def is_absent(self) -> bool:
        try:
            with contextlib.suppress(PermissionError):  # credentials may be good for one prefix alone
                request(fsspec_internals.call_s3(self.store.fs, "head_bucket", Bucket=self._split("")[0]))
        except FileNotFoundError:
            return True
        return False

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps:
        return ((key, f"{facts['Size']} {facts['ETag']}") for key, facts in self._list("") if wanted(key))

    def keys(self) -> Iterator[str]:
        return (key for key, _ in self._list(""))

    def names(self) -> Iterator[str]:
        # A console makes a folder by storing an empty object that is named after it.
        return (key.removesuffix("/") for key, _ in self._list("/") if key)

    @retried
    def create(self, key: str, data: bytes) -> None:
        try:
            request(self._call("put_object", key, Body=data, IfNoneMatch="*"))
        except OSError as error:
            if error.errno == errno.ENOSYS:
                raise OSError(
                    errno.ENOSYS, "the server lacks conditional writes, which a lease needs"
                ) from None
            if _code(error) not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise

    @retried
    def set_fenced(
        self, key: str, parts: Sequence[Bytes], fence: str, check: Callable[[], None], durable: bool
    ) -> None:
        begun = request(self._call("create_multipart_upload", key))
        upload, note = begun["UploadId"], f"{fence}/{uuid.uuid4().hex}"
        try:
            part, _ = request_all(
                [
                    self._call("upload_part", key, UploadId=upload, PartNumber=1, Body=b"".join(parts)),
                    self._call("put_object", note, Body=json.dumps([key, upload]).encode()),
                ]
            )
            check()  # after the note is stored, so whoever takes the lease later will find that
            # An upload that was begun with a kind of checksum must be completed with it.
            fields = "ETag", f"Checksum{begun.get('ChecksumAlgorithm')}"
            listed = {"Parts": [{"PartNumber": 1} | {name: part[name] for name in fields if name in part}]}
            request(self._call("complete_multipart_upload", key, UploadId=upload, MultipartUpload=listed))
        except Exception as error:
            with contextlib.suppress(Exception):  # closing the fence will try again
                self._abort(key, upload)
                self.delete([note])
            if _code(error) != "NoSuchUpload":
                raise
            check()
            raise ConnectionAbortedError("the upload was aborted") from None
        self.delete([note])

    @retried
    def close_fence(self, fence: str) -> None:
        notes = [f"{fence}/{name}" for name in self.child(fence).list_keys()]
        for text in self.get_many(notes):
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # its writer has removed it
                self._abort(*map(str, json.loads(text or "")))
        self.delete(notes)

    def _abort(self, key: str, upload: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            request(self._call("abort_multipart_upload", key, UploadId=upload))

    async def _get(self, key: str, part: slice) -> Array | None:
        """Read in one request. s3fs makes two or three, and may trust an old listing."""
        span = f"bytes={part.start}" + ("" if part.stop is None else f"-{part.stop - 1}")
        try:
            found = await self._call("get_object", key, **{} if part.start is None else {"Range": span})
        except FileNotFoundError:
            return None
        except OSError as error:
            if _code(error) == "AccessDenied":
                hint = "Without the right to list, S3 says the same of an absent key"
                raise PermissionError(f"{key}: AccessDenied. {hint}") from None
            if _code(error) == "InvalidRange":  # it is cut short, which its reader will say
                return np.empty(0, BYTE)
            raise
        async with found["Body"] as body:
            return np.frombuffer(await body.read(), BYTE)

    def _list(self, delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each key with its details, a page at a time. s3fs would hold them all."""
        bucket, prefix = self._split("")
        arguments = {"Bucket": bucket, "Prefix": prefix, "Delimiter": delimiter}
        with contextlib.suppress(FileNotFoundError):
            while True:
                page = request(fsspec_internals.call_s3(self.store.fs, "list_objects_v2", **arguments))
                for facts in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
                    yield (facts.get("Key") or facts["Prefix"]).removeprefix(prefix), facts
                if not page.get("IsTruncated"):
                    return
                arguments["ContinuationToken"] = page["NextContinuationToken"]

    async def _call(self, method: str, key: str, **arguments: Any) -> Any:
        bucket, name = self._split(key)
        if method != "get_object":
            self.store.fs.invalidate_cache(f"{bucket}/{name}")  # for the caller's own use of the store
        return await fsspec_internals.call_s3(self.store.fs, method, Bucket=bucket, Key=name, **arguments)

    def _split(self, key: str) -> tuple[str, str]:
        bucket, root, _ = self.store.fs.split_path(self.root)
        return bucket, f"{root}/{key}" if root else key


def _code(error: Exception) -> str | None:
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code
