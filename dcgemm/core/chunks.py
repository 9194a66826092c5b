"""Chooses the chunks of a new array."""

import math
from collections.abc import Iterator, Sequence

from dcgemm.core.region import Shape, ceil_div

_CHUNK_BYTES = 4 << 20  # stays in L3 between the combine's copy, its checksum and the write
_LARGE_CHUNK_BYTES = 32 << 20  # a GPU outruns the Python that each chunk costs
_LEAST_LARGE_CHUNKS = 64  # to share out among writers
CHUNK_BYTES_RANGE = 64 << 10, 128 << 20
_MOST_CHUNKS = 1 << 16  # beyond this, chunks grow: file systems dislike millions of files


def geometric(most: int) -> Iterator[int]:
    """Yield 1, 2, 3, 4, 6, 8, 12, … up to and including `most`."""
    power = 1
    while power < most:
        yield from (n for n in sorted({power, power * 3 // 2}) if n < most)
        power *= 2
    yield most


def choose_chunks(
    shape: Shape, itemsize: int, memory: int, nesting: Sequence[int], large: bool = False
) -> Shape:
    """Choose chunks of whole matrices if those are small, and otherwise squarish parts of one."""
    least, most = CHUNK_BYTES_RANGE
    nbytes = math.prod(shape) * itemsize
    wanted = max(
        _CHUNK_BYTES, nbytes // _MOST_CHUNKS, large * min(_LARGE_CHUNK_BYTES, nbytes // _LEAST_LARGE_CHUNKS)
    )
    target = max(least, min(wanted, most, memory // 48)) // itemsize
    return nested_chunks(shape, nesting, target)


def nested_chunks(shape: Sequence[int], nesting: Sequence[int], most: int) -> Shape:
    """Choose chunks of at most `most` elements that nest with `nesting`. Batch axes are cut first."""
    choices = [_nesting_extents(max(length, 1), unit) for length, unit in zip(shape, nesting, strict=True)]
    while math.prod(extents[-1] for extents in choices) > most:
        batch = [extents for extents in choices[:-2] if len(extents) > 1]
        (batch[0] if batch else max(choices[-2:], key=lambda extents: extents[-1])).pop()
    return tuple(extents[-1] for extents in choices)


def _nesting_extents(length: int, unit: int) -> list[int]:
    """List extents that rise from 1 to `length`: divisors of `unit`, and then its multiples."""
    extents = {length, *(unit << power for power in range((length // unit).bit_length()))}
    part = min(unit, length)
    while part > 1:
        part = next((part // factor for factor in (2, 3, 5, 7) if part % factor == 0), ceil_div(part, 2))
        extents.add(part)
    return sorted(extents)
