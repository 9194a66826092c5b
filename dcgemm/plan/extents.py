"""The extents worth trying along an axis, and the chunks of a new output."""

import math
from collections.abc import Iterator, Sequence

from dcgemm.spec.problem import Problem
from dcgemm.spec.region import Shape, ceil_div, round_up
from dcgemm.spec.resources import Side

_CHUNK_BYTES = 4 << 20  # stays in L3 between the combine's copy, its checksum and the write
_LARGE_CHUNK_BYTES = 32 << 20  # a GPU outruns the Python that each chunk costs
_LEAST_LARGE_CHUNKS = 64  # to share out among writers
_CHUNK_BYTES_RANGE = 64 << 10, 128 << 20
_MOST_CHUNKS = 1 << 16  # beyond this, chunks grow: file systems dislike millions of files


def geometric(most: int) -> Iterator[int]:
    """1, 2, 3, 4, 6, 8, 12, … up to and including `most`."""
    power = 1
    while power < most:
        yield from (n for n in sorted({power, power * 3 // 2}) if n < most)
        power *= 2
    yield most


def ladder(length: int, chunk: int, granule: int) -> list[int]:
    """Rising multiples of `granule` that cut `length` evenly, on the edges of chunks where they can."""
    common = math.lcm(chunk, granule)
    stride = common if common <= 4 * max(chunk, granule) else round_up(chunk, granule)
    strides = ceil_div(length, stride)
    counts = {*geometric(strides), *(ceil_div(strides, n) for n in geometric(min(strides, 8)))}
    rungs = {stride * ceil_div(strides, ceil_div(strides, count)) for count in counts}
    # Parts of a chunk decode all of it, again and again. Without a floor the least budget would take years.
    part = top = min(stride, length)
    while part > granule and part // 2 >= min(top // 8, 2048):
        part = ceil_div(part, 2)
        rungs.add(round_up(part, granule))
    return sorted({min(rung, length) for rung in rungs})


def input_chunk(problem: Problem, axis: int) -> int:
    """The longest chunk of an operand along an axis of the output."""
    units = [problem.read_unit(side, axis) for side in Side if problem.depth]
    if problem.c and not problem.c.exact:
        units.append(problem.c.unit[axis])
    return max(units, default=1)


def output_chunks(problem: Problem, memory: int, large: bool = False) -> Shape:
    """Chunks that nest with the operands', so that patches can follow both."""
    readers = [layout.scratch for layout in (problem.a, problem.b, problem.c) if layout]
    along = [input_chunk(problem, axis) for axis in range(len(problem.shape))]
    chunks = choose_chunks(problem.shape, problem.dtype.itemsize, memory - max(readers), along, large)
    # A patch is whole chunks. With too many matrices in one, its pads could not span an input chunk.
    m, n = chunks[-2:]
    pads = sum(
        rows * min(x.unit[-1], problem.depth) * x.itemsize for rows, x in ((m, problem.a), (n, problem.b))
    )
    most = max(1, memory // (8 * pads + 1), _CHUNK_BYTES_RANGE[0] // (m * n * problem.dtype.itemsize))
    chunks = _nested(chunks, along, most * m * n)
    return (*chunks[:-2], *[min(chunks[-2:])] * 2) if problem.hermitian else chunks


def choose_chunks(
    shape: Shape, itemsize: int, memory: int, nesting: Sequence[int], large: bool = False
) -> Shape:
    """Whole matrices if they are small, else squarish parts of one."""
    least, most = _CHUNK_BYTES_RANGE
    nbytes = math.prod(shape) * itemsize
    wanted = max(
        _CHUNK_BYTES, nbytes // _MOST_CHUNKS, large * min(_LARGE_CHUNK_BYTES, nbytes // _LEAST_LARGE_CHUNKS)
    )
    target = max(least, min(wanted, most, memory // 48)) // itemsize
    return _nested(shape, nesting, target)


def _nested(shape: Sequence[int], nesting: Sequence[int], most: int) -> Shape:
    """A box of at most `most` elements. Batch axes are cut first."""
    choices = [_nesting_extents(max(length, 1), unit) for length, unit in zip(shape, nesting, strict=True)]
    while math.prod(rungs[-1] for rungs in choices) > most:
        batch = [rungs for rungs in choices[:-2] if len(rungs) > 1]
        (batch[0] if batch else max(choices[-2:], key=lambda rungs: rungs[-1])).pop()
    return tuple(rungs[-1] for rungs in choices)


def _nesting_extents(length: int, unit: int) -> list[int]:
    """Rising from 1 to `length`: divisors of `unit`, then its multiples."""
    rungs = {length, *(unit << power for power in range((length // unit).bit_length()))}
    part = min(unit, length)
    while part > 1:
        part = next((part // factor for factor in (2, 3, 5, 7) if part % factor == 0), ceil_div(part, 2))
        rungs.add(part)
    return sorted(rungs)
