"""The extents worth trying along an axis, and the chunks of a new output."""

import math

from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import Side
from dcgemm.core.chunks import CHUNK_BYTES_RANGE, choose_chunks, geometric, nested_chunks
from dcgemm.core.region import Shape, ceil_div, round_up

_FAR_LARGER = 256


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


def shallow_depths(problem: Problem) -> list[int]:
    """Steps along K that follow a large factor's chunks, and decode those of a far smaller one again."""
    small, large = sorted((problem.a, problem.b), key=lambda x: math.prod(x.shape[:-1]))
    if large.exact or math.prod(large.shape[:-1]) < _FAR_LARGER * math.prod(small.shape[:-1]):
        return []
    depths = (round_up(steps, large.unit[-1]) for steps in (32, 64, 128))
    return [depth for depth in depths if depth < min(small.unit[-1], problem.depth)]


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
    # A patch is whole chunks. With too many rows or matrices in one, its pads could not span an input chunk.
    *batch, m, n = chunks
    spans = [min(x.unit[-1], problem.depth) * x.itemsize for x in (problem.a, problem.b)]
    least = CHUNK_BYTES_RANGE[0] // problem.dtype.itemsize
    m, n = (
        nested_chunks([rows], [unit], max(memory // (16 * span + 1), unit, least // other))[0]
        if rows > 4 * other
        else rows
        for rows, other, unit, span in zip((m, n), (n, m), along[-2:], spans, strict=True)
    )
    most = max(1, memory // (8 * (m * spans[0] + n * spans[1]) + 1), least // (m * n))
    chunks = *batch, m, n
    return problem.structure.chunks(nested_chunks(chunks, along, most * m * n))
