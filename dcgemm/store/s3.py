"""Conditional writes to S3, which Zarr's stores do not offer."""

import errno
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore


def is_s3(store: Store) -> bool:
    return isinstance(store, FsspecStore) and "s3" in store.fs.protocol


async def etag(store: Any, key: str) -> str | None:
    try:
        found: dict[str, str] = await _call(store, "head_object", key)
    except FileNotFoundError:
        return None
    return found["ETag"]


async def put_if_unchanged(store: Any, key: str, data: bytes, known: str | None) -> bool:
    """Whether the object still had the ETag `known`, or was still absent, and so was written."""
    try:
        await _call(
            store, "put_object", key, Body=data, **{"IfMatch": known} if known else {"IfNoneMatch": "*"}
        )
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
            return False
        if error.errno == errno.ENOSYS:
            raise OSError(errno.ENOSYS, "the server lacks conditional writes, which outputs need") from None
        raise
    return True


async def _call(store: Any, method: str, key: str, **arguments: Any) -> Any:
    path = f"{store.path}/{key}"
    bucket, name, _ = store.fs.split_path(path)
    store.fs.invalidate_cache(path)
    return await store.fs._call_s3(method, Bucket=bucket, Key=name, **arguments)
