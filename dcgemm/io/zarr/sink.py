"""A Zarr array as a sink. It writes under a lease, and records in the journal what it has written."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import BYTE, Array, Bytes, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, cells, index, shape_of, size_of, whole
from dcgemm.errors import StorageError
from dcgemm.io.checkpoint.journal import Journal, checksum, own_checksum
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial
from dcgemm.io.storage.location import ALL
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr import codec
from dcgemm.io.zarr.units import UnitFormat


@dataclass(frozen=True)
class ZarrSink:
    format: UnitFormat
    lease: Lease
    journal: Journal
    staging: bool  # results wait beside the journal, on disk for good, since they will replace an operand

    @property
    def layout(self) -> Layout:
        return self.format.layout

    def check(self) -> None:
        self.lease.check()

    def key(self, unit: Region, partial: Partial) -> str:
        if partial:
            return self.journal.partial_key(unit, partial)
        return f"{self.journal.staged}/{self.format.key(unit)}" if self.staging else self.format.key(unit)

    def filling(self, region: Region, partial: Partial, context: IOContext) -> Iterator[Piece]:
        checksums, durable = [], self.staging and not partial
        ends_in_crc = partial or (self.format.plain and self.format.plain.checksummed)
        for unit in cells(region, self.layout.unit):
            parts: list[Bytes]
            if partial:
                kind = self.format.sum_type or self.format.dtype
                yield unit, (buffer := context.buffer("unit", shape_of(unit), kind))
                parts = [(data := buffer.reshape(-1).view(BYTE)).data, codec.checksum(data)]
            else:
                yield unit, (buffer := self.format.blank(unit, context))[index(whole(shape_of(unit)))]
                parts = self.format.encode(unit, buffer)
                context.counts["bytes_written"] += math.prod(self.layout.unit) * self.layout.itemsize
            checksums.append(own_checksum(parts[-1]) if ends_in_crc else checksum(*parts))
            self.lease.put(self.key(unit, partial), *parts, durable=durable)
            del parts  # before the next is encoded
        record = self.journal.record(region, partial, checksums)
        self.lease.put(self.journal.record_key(region, partial), record, durable=durable)

    def read_partial(self, unit: Region, partial: range, context: IOContext) -> Array:
        data = self.fetch(key := self.key(unit, partial), context)
        # Its size tells its type, since an earlier run may have stored it in either.
        double = np.result_type(self.format.dtype, np.float64)
        kind = (
            double if data is not None and data.size > size_of(unit) * double.itemsize else self.format.dtype
        )
        try:
            stored = codec.ChunkFormat(shape_of(unit), kind, tuple(range(len(unit))), checksummed=True)
            return stored.decode(np.empty(0, BYTE) if data is None else data, context)
        except ValueError:
            self.check()
            raise StorageError(
                f"out: the partial sum {key} in {self.lease.location} is missing or damaged. "
                "Run again to compute it anew"
            ) from None

    def discard(self, regions: Sequence[Region], partials: Sequence[range]) -> None:
        keys = []
        for region, partial in itertools.product(regions, partials):
            keys.append(self.journal.record_key(region, partial))
            keys += (self.key(unit, partial) for unit in cells(region, self.layout.unit))
        self.lease.delete(keys)

    def fetch(self, key: str, context: IOContext) -> Array | None:
        with storage_errors(f"out: reading {self.lease.location}"):
            return self.lease.location.fetch([(key, ALL)], context)[0]
