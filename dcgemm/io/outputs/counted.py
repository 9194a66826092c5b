"""A step whose progress a group's record gives as a number of chunks, in C order. See docs/formats.md."""

import itertools
import secrets
from collections.abc import Callable

import numpy as np

from dcgemm.core.arrays import BYTE
from dcgemm.core.region import Shape, cells, leading, whole
from dcgemm.io.checkpoint.journal import Journal, checksum
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.checkpoint.marker import Marker
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.zarr import codec
from dcgemm.io.zarr.metadata import Json, metadata_document
from dcgemm.io.zarr.units import UnitFormat


def journal_counted_chunks(
    lease: Lease, count: int, contents: Contents, call: Json, format_of: Callable[[Shape], UnitFormat]
) -> None:
    """Give the step a marker and a journal, so that it resumes like any other."""
    # No metadata was stored. The chunks are raw, with a CRC32C, and contiguous in the array.
    first = lease.location.get("/".join("c" + "0" * len(contents.shape))) or b""
    units = format_of(leading(contents.shape, (len(first) - 4) // contents.dtype.itemsize))
    if not units.plain or units.plain.nbytes + 4 != len(first):
        return
    marker = Marker(secrets.token_hex(8), call, metadata_document(units.array), contents.depth)
    marker.write(lease)
    journal = Journal(lease.location, marker.run)
    for unit in itertools.islice(cells(whole(contents.shape), units.layout.unit), count):
        data = lease.location.get(units.key(unit)) or b""
        if len(data) == len(first) and codec.checksum(np.frombuffer(data[:-4], BYTE)) == data[-4:]:
            lease.put(journal.record_key(unit, None), journal.record(unit, None, [checksum(data)]))
