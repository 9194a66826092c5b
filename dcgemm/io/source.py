"""The contract of a source, which is an operand that can be read in pieces."""

from collections.abc import Iterator
from typing import Protocol

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, index, shape_of, within
from dcgemm.io.context import IOContext


class Source(Protocol):
    """An array that can be read in pieces. Unless it is resident, it pickles as a description."""

    @property
    def dtype(self) -> DType: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def unguarded(self) -> bool:
        """Whether it is stored without checksums, so that damage could pass for data."""

    def check(self) -> None:
        """Raise unless this process sees the same array that the caller opened."""

    def fingerprint(self) -> str | None:
        """Changes when the values do. None if there is no way to tell."""

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        """Yield pieces that cover the region once, within `layout.scratch` bytes, and count `bytes_read`.

        Their byte order may differ from that of `dtype`.
        """


def read_whole(source: Source, region: Region, context: IOContext) -> Array:
    return read_into(context.buffer("whole", shape_of(region), source.dtype), source, region, context)


def read_into(target: Array, source: Source, region: Region, context: IOContext) -> Array:
    for part, piece in source.read(region, context) if target.size else ():
        target[index(within(part, region))] = piece
    return target
