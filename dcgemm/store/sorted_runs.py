"""Runs of a sparse matrix's entries, each sorted by column, that wait to be merged. See docs/formats.md."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.errors import StorageError
from dcgemm.spec.arrays import BYTE, Array, DType
from dcgemm.spec.region import ceil_div
from dcgemm.store.codec import checksum
from dcgemm.store.faults import storage_errors
from dcgemm.store.lease import Lease
from dcgemm.store.location import AT_ONCE
from dcgemm.store.provenance import FORMAT
from dcgemm.store.source import Porter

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

    def put(self, run: range, arrays: Sequence[Array], porter: Porter) -> None:
        """Whole pages."""
        pages = porter.buffer("stored", (ceil_div(len(run), self.page),), self._record)
        for name, array in zip(FIELDS, arrays, strict=True):
            pages[name] = array.reshape(-1, self.page)
        for data in pages.view(BYTE).reshape(len(pages), -1):
            data[-4:] = np.frombuffer(checksum(data[:-4]), BYTE)
        self.lease.put(self._key(run), pages.view(BYTE).data)
        porter.counts["bytes_written"] += pages.nbytes

    def find(self, run: range, porter: Porter) -> Array | None:
        """Its pages, if an earlier attempt has left them all sound."""
        return next(self._fetch([(run, range(ceil_div(len(run), self.page)))], porter))

    def read(self, excerpts: Sequence[Excerpt], porter: Porter) -> Iterator[Array]:
        for (run, _), pages in zip(excerpts, self._fetch(excerpts, porter), strict=True):
            if pages is None:
                self.lease.check()
                raise StorageError(
                    f"the sorted entries {self._key(run)} in {self.lease.location} are missing or damaged. "
                    "Run again to sort them anew"
                )
            porter.counts["bytes_read"] += pages.nbytes
            yield pages

    def _key(self, run: range) -> str:
        return f"{self.folder}/sorted-{FORMAT}/{run.start}-{run.stop}_{self.page}"

    def _fetch(self, excerpts: Sequence[Excerpt], porter: Porter) -> Iterator[Array | None]:
        location, size = self.lease.location, self._record.itemsize
        at_once = 1 if location.folder else AT_ONCE
        for start in range(0, len(excerpts), at_once):
            batch = excerpts[start : start + at_once]
            requests = [
                (self._key(run), slice(pages.start * size, pages.stop * size)) for run, pages in batch
            ]
            with storage_errors(f"reading {location}"):
                fetched = location.fetch(requests, porter)
            for (_, pages), data in zip(batch, fetched, strict=True):
                if data is None or data.size != len(pages) * size:
                    yield None
                else:
                    sound = all(checksum(page[:-4]) == page[-4:].tobytes() for page in data.reshape(-1, size))
                    yield data.view(self._record) if sound else None
