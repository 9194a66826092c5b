"""What a lease needs of S3, and Zarr's stores do not offer. Keys count from the store's root."""

import contextlib
import errno
from collections.abc import AsyncIterator
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore


def is_s3(store: Store) -> bool:
    return isinstance(store, FsspecStore) and "s3" in store.fs.protocol


async def get(store: Any, key: str, part: slice) -> bytes | None:
    """In one request. s3fs makes two or three, and may take a key for absent because of an old listing."""
    span = f"bytes={part.start}" + ("" if part.stop is None else f"-{part.stop - 1}")
    try:
        found = await _call(store, "get_object", key, **{} if part.start is None else {"Range": span})
    except FileNotFoundError:
        return None
    except OSError as error:
        if _code(error) == "InvalidRange":  # it is cut short, which its reader will say
            return b""
        raise
    async with found["Body"] as body:
        return bytes(await body.read())


async def create(store: Any, key: str, data: bytes) -> None:
    """Unless the key exists."""
    try:
        await _call(store, "put_object", key, Body=data, IfNoneMatch="*")
    except OSError as error:
        if error.errno == errno.ENOSYS:
            raise OSError(errno.ENOSYS, "the server lacks conditional writes, which a lease needs") from None
        if _code(error) not in ("PreconditionFailed", "ConditionalRequestConflict"):
            raise


async def begin_upload(store: Any, key: str) -> str:
    return str((await _call(store, "create_multipart_upload", key))["UploadId"])


async def finish_upload(store: Any, key: str, upload: str, data: bytes) -> bool:
    """False if the upload has been aborted."""
    try:
        part = await _call(store, "upload_part", key, UploadId=upload, PartNumber=1, Body=data)
        parts = {"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
        await _call(store, "complete_multipart_upload", key, UploadId=upload, MultipartUpload=parts)
    except FileNotFoundError:
        return False
    return True


async def abort_upload(store: Any, key: str, upload: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        await _call(store, "abort_multipart_upload", key, UploadId=upload)


async def uploads(store: Any, prefix: str) -> AsyncIterator[tuple[str, str]]:
    """The key and name of each that is under way."""
    bucket, root = _split(store, "")
    client = await store.fs.get_s3(bucket)
    async for page in client.get_paginator("list_multipart_uploads").paginate(
        Bucket=bucket, Prefix=root + prefix
    ):
        for upload in page.get("Uploads", ()):
            yield upload["Key"].removeprefix(root), upload["UploadId"]


async def _call(store: Any, method: str, key: str, **arguments: Any) -> Any:
    bucket, name = _split(store, key)
    if method != "get_object":
        store.fs.invalidate_cache(f"{bucket}/{name}")  # for the caller's own use of the store
    return await store.fs._call_s3(method, Bucket=bucket, Key=name, **store.fs.req_kw, **arguments)


def _split(store: Any, key: str) -> tuple[str, str]:
    bucket, _, name = f"{store.path.strip('/')}/{key}".partition("/")
    return bucket, name


def _code(error: OSError) -> str | None:
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code
