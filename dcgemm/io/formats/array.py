"""A NumPy array or memmap as a source."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash
from numpy.lib.array_utils import byte_bounds

from dcgemm.core.arrays import BYTE, Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, cells, index, leading, whole
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView

_MAPPED_SPAN = 2 << 20  # bytes of a file that one piece may reach across
_MOST_CARRIED = 16 << 20  # bytes
_HASHED_STRIP = 1 << 16  # elements
_HUGE_PAGE = 2 << 20  # the system may map this much around each address that is touched


@dataclass(frozen=True)
class ArraySource:
    values: Array
    carried: bool = False  # each worker gets a copy

    unguarded = False

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def layout(self) -> Layout:
        scratch = _MAPPED_SPAN + 2 * _HUGE_PAGE if self._mapping() else 0
        scratch += self.values.nbytes * self.carried
        shape, unit = self.values.shape, (1,) * self.values.ndim
        return Layout(
            shape, self.dtype.itemsize, unit, 0, scratch=scratch, exact=True, resident=not self.carried
        )

    def check(self) -> None:
        """The array is at hand."""

    def fingerprint(self) -> str:
        """A hash of the values, in the order in which they lie in memory."""
        order = sorted(range(self.values.ndim), key=lambda axis: -abs(self.values.strides[axis]))
        once = tuple(slice(None) if stride else slice(1) for stride in self.values.strides)  # if broadcast
        values, mapping = self.values[(*once, ...)].transpose(order), self._mapping()
        hashed = new_hash(self.dtype, self.values.shape, order, values.shape)
        for strip in cells(whole(values.shape), leading(values.shape, _HASHED_STRIP)):
            hashed.update(np.ascontiguousarray(piece := values[index(strip)]).reshape(-1).view(BYTE).data)
            if mapping:
                _unmap(mapping, piece)
        return hashed.hexdigest()

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        mapping = self._mapping()
        for part in cells(region, self._mapped_piece()) if mapping else [region]:
            values = np.asarray(self.values[index(part)])
            context.counts["bytes_read"] += values.nbytes
            yield part, values
            if mapping:
                _unmap(mapping, values)

    def _mapping(self) -> mmap.mmap | None:
        """The file mapping behind the array, if its pages can be dropped and read again."""
        owner = self.values
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        shared = isinstance(owner, np.memmap) and owner.mode != "c" and hasattr(mmap, "MADV_DONTNEED")
        return owner.base if shared and isinstance(owner.base, mmap.mmap) else None

    def _mapped_piece(self) -> list[int]:
        share = _MAPPED_SPAN // 2  # for the outermost axis that is cut, and as much for those within it
        return [max(1, share // max(abs(stride), 1)) for stride in self.values.strides]


def new_hash(dtype: DType, shape: Shape, order: list[int], hashed: Shape) -> xxhash.xxh3_128:
    """Begin the fingerprint of an array, to which its bytes are added with its axes in this order."""
    return xxhash.xxh3_128(repr((dtype.str, shape, order, hashed)).encode())


def _unmap(mapping: mmap.mmap, values: Array) -> None:
    """Pages of a memmap count as resident memory from the moment they are read."""
    origin = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = byte_bounds(values)
    start = max(0, low - _HUGE_PAGE - origin) // mmap.PAGESIZE * mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start, high + _HUGE_PAGE - origin - start)


def carried(source: Source) -> Source:
    """Let a small array go along to the workers, so that tasks which read it need not run in the caller."""
    if isinstance(source, ArraySource):
        return replace(source, carried=source.values.nbytes <= _MOST_CARRIED)
    return replace(source, source=carried(source.source)) if isinstance(source, SourceView) else source
