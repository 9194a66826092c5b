"""What a run has stored so far, and the checksum of each piece. See docs/formats.md.

A record is a claim, written after what it describes. Nothing is believed until it has been read back.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from dcgemm.core.arrays import Array, Bytes
from dcgemm.core.region import Region, Shape, ceil_div, cells, intersect, size_of
from dcgemm.io.checkpoint.lease import RUN_FOLDER, parse_document
from dcgemm.io.sink import Partial
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr import codec

# Of a record. Version 1 had no checksums of the kind that `own_checksum` gives, and neither it nor version 2
# described partial sums that are wider than the result.
_FORMAT = 3

Claim = tuple[Partial, str]
"""What was stored for a write unit, and its checksum."""


def checksum(*parts: Bytes) -> str:
    """Not a CRC32C: that of a chunk that ends in its own is the same whatever the chunk holds."""
    hashed = xxhash.xxh3_64()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()


def own_checksum(crc: Bytes) -> str:
    """Name a value by the CRC32C in which it ends, which spares a second pass over it."""
    return f"crc32c:{crc.hex()}"


def matches(data: Array, claimed: str) -> bool:
    """Tell whether a stored value has a checksum of either kind."""
    if claimed == own_checksum(crc := data[-4:].tobytes()):
        return codec.checksum(data[:-4]) == crc
    return claimed == checksum(data.data)


@dataclass(frozen=True)
class Journal:
    location: Location
    run: str

    @property
    def folder(self) -> str:
        return f"{RUN_FOLDER}/{self.run}"

    @property
    def staged(self) -> str:
        """The folder in which an update's chunks wait."""
        return f"{self.folder}/staged"

    def partial_key(self, unit: Region, partial: range) -> str:
        return f"{self.folder}/sums/{_name(unit, partial)}"

    def record_key(self, region: Region, partial: Partial) -> str:
        return f"{self.folder}/records/{_name(region, partial)}"

    def record(self, region: Region, partial: Partial, checksums: Sequence[str]) -> bytes:
        spans, depth = [(span.start, span.stop) for span in region], partial and (partial.start, partial.stop)
        return json.dumps(
            {"format": _FORMAT, "region": spans, "depth": depth, "checksums": checksums}
        ).encode()

    def begun(self) -> bool:
        return bool(self.location.child(self.folder).list_names())

    def claims(self, grid: Shape) -> dict[Region, set[Claim]]:
        """By write unit."""
        claims: dict[Region, set[Claim]] = defaultdict(set)
        for _, region, partial, checksums in self._records():
            counts = map(ceil_div, map(len, region), grid)
            if len(region) == len(grid) and math.prod(counts) == len(checksums):
                for unit, expected in zip(cells(region, grid), checksums, strict=False):
                    claims[unit].add((partial, expected))
        return claims

    def records_touching(self, regions: Sequence[Region]) -> list[str]:
        return [
            key
            for key, recorded, *_ in self._records()
            if any(size_of(intersect(recorded, region)) for region in regions)
        ]

    def _records(self) -> Iterable[tuple[str, Region, Partial, list[str]]]:
        folder = f"{self.folder}/records"
        with storage_errors(f"out: reading the journal of {self.location}"):
            keys = [f"{folder}/{name}" for name in self.location.child(folder).list_keys()]
            for key, text in zip(keys, self.location.get_many(keys), strict=True):
                # The work of one that is torn, or is not what its name says, is done again.
                if (record := _parse(text or b"")) and key == self.record_key(*record[:2]):
                    yield key, *record


def covering(claims: Iterable[Claim], holds: Callable[[Claim], bool]) -> tuple[Partial, ...]:
    """The unit's result, or else partial sums that do not overlap, of those claims that hold."""
    chosen, reached = list[Partial](), 0
    for claim in sorted(claims, key=lambda claim: (claim[0].start, -claim[0].stop) if claim[0] else (-1, 0)):
        partial = claim[0]
        if (partial is None or partial.start >= reached) and holds(claim):
            if partial is None:
                return (None,)
            chosen.append(partial)
            reached = partial.stop
    return tuple(chosen)


def _parse(text: bytes) -> tuple[Region, Partial, list[str]] | None:
    def span(ends: Any) -> range:
        start, stop = ends
        if not 0 <= start < stop < 2**63:
            raise ValueError
        return range(start, stop)

    record = parse_document(text)
    try:
        region, partial = (
            tuple(map(span, record["region"])),
            span(record["depth"]) if record["depth"] else None,
        )
        return region, partial, list(map(str, record["checksums"]))
    except (ValueError, KeyError, TypeError):
        return None


def _name(region: Region, partial: Partial) -> str:
    spans = "".join(f"_{span.start}-{span.stop}" for span in region)
    name = f"at{spans}" + (f"_k{partial.start}-{partial.stop}" if partial else "")
    return name if len(name) < 200 else checksum(name.encode())  # many axes would pass a file name's limit
