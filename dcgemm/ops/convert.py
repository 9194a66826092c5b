"""Copies a `.npy` or raw binary file to Zarr, one chunk at a time."""

import itertools
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.errors import InputNotFoundError, InputTypeError, InputValueError
from dcgemm.ops.dtypes import require_numbers
from dcgemm.ops.labels import AxisLabel, name_axes
from dcgemm.ops.operands import Input
from dcgemm.ops.witness import Witness
from dcgemm.plan.extents import choose_chunks
from dcgemm.plan.memory import Footprint, budget_error
from dcgemm.runtime.pool import mapped
from dcgemm.runtime.progress import bar
from dcgemm.spec.options import Options
from dcgemm.spec.region import Shape, cells, index, size_of, whole, within
from dcgemm.store.destination import open_output, refuse_overlap
from dcgemm.store.faults import storage_errors
from dcgemm.store.file_source import open_npy, open_raw
from dcgemm.store.location import local_path
from dcgemm.store.opening import is_npy
from dcgemm.store.output import Contents
from dcgemm.store.source import Porter, Source

_DEFAULT_MEMORY = 1 << 30


@dataclass(frozen=True)
class RawFormat:
    """What a file without a header holds. One length may be -1, to be taken from the file's size."""

    dtype: str | None = None
    shape: Shape | None = None
    offset: int = 0
    order: str = "C"


def convert(path: str, out: str, raw: RawFormat, options: Options) -> Any:
    file = local_path(path)
    if not os.path.isfile(file):
        raise InputNotFoundError(f"there is no file at {file}")
    with storage_errors(f"opening {file}"):
        source = _open(file, raw)
    require_numbers(file, source.dtype)
    shape, dtype = source.layout.shape, source.dtype.newbyteorder("=")

    output = open_output(out, options)
    refuse_overlap(output.location, [("the source", file)])
    unnamed = [f"{output.axis_prefix}axis_{axis}" for axis in range(len(shape))]
    dims = name_axes((AxisLabel(),) * len(shape), unnamed, options.dims)
    operand = Input("source", source, file, (AxisLabel(),) * len(shape), tuple(range(len(shape))))
    witness = Witness([operand], [operand], {"operation": "convert"})
    contents = Contents(shape, dtype, dims if options.dims or output.axis_prefix else None, {}, witness.call)
    if output.check(contents):
        return output.array()

    memory = options.memory or _DEFAULT_MEMORY
    chunks = choose_chunks(shape, dtype.itemsize, memory, (1,) * len(shape))
    layout = output.layout(contents, chunks)
    if (needed := Footprint(0, 0, layout.scratch + source.layout.scratch).total) > memory:
        raise budget_error(memory, needed, f"out is stored in units of {layout.unit}")
    porter, nbytes = Porter(mapped), math.prod(shape) * dtype.itemsize

    def each(errand: Any, items: Iterable[Any], deliver: Callable[[Any, Any], object]) -> None:
        for item in items:
            deliver(item, errand(item, porter, lambda: None))

    with output.writing(contents, chunks) as run:
        kept = run.kept(each)
        with bar(nbytes, "B", options.progress, sum(map(size_of, kept)) * dtype.itemsize) as advance:
            for unit in itertools.filterfalse(kept.__contains__, cells(whole(shape), layout.unit)):
                for _, target in run.sink.filling(unit, None, porter):
                    for part, values in source.read(unit, porter):
                        target[index(within(part, unit))] = values
                advance(size_of(unit) * dtype.itemsize)
        witness.confirm(run, shape)
        run.seal(each, None)
    return output.array()


def _open(file: str, raw: RawFormat) -> Source:
    if is_npy(file):
        if raw != RawFormat():
            raise InputValueError(f"{file} is a .npy file, which states its own type, shape and order")
        return open_npy("the source", file)
    if raw.dtype is None or raw.shape is None:
        raise InputValueError(f"{file} is not a .npy file. For raw binary, give --dtype and --shape")
    try:
        dtype = np.dtype(raw.dtype)
    except (TypeError, ValueError, SyntaxError):
        raise InputTypeError(
            f"--dtype {raw.dtype} is not a NumPy type, such as complex64 or '>c16'"
        ) from None
    if raw.offset < 0 or raw.shape.count(-1) > 1 or min(raw.shape, default=0) < -1:
        raise InputValueError("--offset and --shape cannot be negative, but for one length of -1")
    available = os.path.getsize(file) - raw.offset
    known = abs(math.prod(raw.shape)) * dtype.itemsize
    shape = tuple(max(available, 0) // max(known, 1) if length == -1 else length for length in raw.shape)
    if (wanted := math.prod(shape) * dtype.itemsize) != available:
        raise InputValueError(
            f"{file} has {available:,} bytes after offset {raw.offset}, but {shape} of {dtype} takes "
            f"{wanted:,}. Check --dtype, --shape and --offset"
        )
    return open_raw("the source", file, dtype, shape, raw.offset, raw.order == "F")
