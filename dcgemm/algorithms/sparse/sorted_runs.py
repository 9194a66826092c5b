"""Runs of a sparse matrix's entries, each sorted by column, that wait to be merged. See docs/formats.md."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import BYTE, Array, DType
from dcgemm.core.region import ceil_div
from dcgemm.errors import StorageError
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.checkpoint.provenance import FORMAT
from dcgemm.io.context import IOContext
from dcgemm.io.storage.retry import AT_ONCE, storage_errors
from dcgemm.io.zarr.codec import checksum

FIELDS = "columns", "rows", "values"

Excerpt = tuple[range, range]
"""A run, named by the entries that it was made from, and some of its pages."""


@dataclass(frozen=True)
class SortedRuns:
    """Each is one value in the store, of pages that have their own checksums and so can be read apart."""

    lease: Lease
    folder: str
    types: tuple[DType, ...]  # of the fields
    page: int  # entries

    @functools.cached_property
    def _record(self) -> DType:
        fields = [
            (name, kind.newbyteorder("<"), self.page) for name, kind in zip(FIELDS, self.types, strict=True)
        ]
        return np.dtype([*fields, ("checksum", BYTE, 4)])

    def put(self, run: range, arrays: Sequence[Array], context: IOContext) -> None:
        """Whole pages."""
        pages = context.buffer("stored", (ceil_div(len(run), self.page),), self._record)
        for name, array in zip(FIELDS, arrays, strict=True):
            pages[name] = array.reshape(-1, self.page)
        for data in pages.view(BYTE).reshape(len(pages), -1):
            data[-4:] = np.frombuffer(checksum(data[:-4]), BYTE)
        self.lease.put(self._key(run), pages.view(BYTE).data)
        context.counts["bytes_written"] += pages.nbytes

    def find(self, run: range, context: IOContext) -> Array | None:
        """Its pages, if an earlier attempt has left them all sound."""
        return next(self._fetch([(run, range(ceil_div(len(run), self.page)))], context))

    def read(self, excerpts: Sequence[Excerpt], context: IOContext) -> Iterator[Array]:
        for (run, _), pages in zip(excerpts, self._fetch(excerpts, context), strict=True):
            if pages is None:
                self.lease.check()
                raise StorageError(
                    f"the sorted entries {self._key(run)} in {self.lease.location} are missing or damaged. "
                    "Run again to sort them anew"
                )
            context.counts["bytes_read"] += pages.nbytes
            yield pages

    def _key(self, run: range) -> str:
        return f"{self.folder}/sorted-{FORMAT}/{run.start}-{run.stop}_{self.page}"

    def _fetch(self, excerpts: Sequence[Excerpt], context: IOContext) -> Iterator[Array | None]:
        location, size = self.lease.location, self._record.itemsize
        at_once = 1 if location.folder else AT_ONCE
        for start in range(0, len(excerpts), at_once):
            batch = excerpts[start : start + at_once]
            requests = [
                (self._key(run), slice(pages.start * size, pages.stop * size)) for run, pages in batch
            ]
            with storage_errors(f"reading {location}"):
                fetched = location.fetch(requests, context)
            for (_, pages), data in zip(batch, fetched, strict=True):
                if data is None or data.size != len(pages) * size:
                    yield None
                else:
                    sound = all(checksum(page[:-4]) == page[-4:].tobytes() for page in data.reshape(-1, size))
                    yield data.view(self._record) if sound else None
