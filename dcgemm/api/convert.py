"""Copies a `.npy`, raw binary, Matrix Market or `.npz` file to Zarr, one chunk at a time."""

import math
import os
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcgemm.algorithms.sparse.entries import Entries, outline
from dcgemm.algorithms.sparse.plan import block_length
from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, cells, index, size_of, whole, within
from dcgemm.errors import InputNotFoundError, InputTypeError, InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.binary import open_npy, open_raw
from dcgemm.io.formats.csr import Csr
from dcgemm.io.formats.sparse_files import is_matrix_file, open_matrix
from dcgemm.io.labels import AxisLabel, name_axes
from dcgemm.io.opening import is_npy
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.csr import CsrForm, open_csr_output
from dcgemm.io.outputs.destination import open_output, refuse_overlap
from dcgemm.io.outputs.protocol import Contents, Output
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source
from dcgemm.io.storage.location import local_path
from dcgemm.io.storage.retry import storage_errors
from dcgemm.runtime.fingerprints import Witness
from dcgemm.runtime.memory import Footprint, budget_error
from dcgemm.runtime.pool import mapped
from dcgemm.runtime.progress import bar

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
        source = _open(file, raw, options)
    require_numbers(file, source.dtype)
    refuse_overlap(open_output(out, options).location, [("the source", file)])
    ndim = len(source.layout.shape)
    operand = Operand("source", source, file, (AxisLabel(),) * ndim, tuple(range(ndim)))
    witness = Witness([operand], [operand], {"operation": "convert"})
    if isinstance(source, Csr):
        return _copy_csr(source, out, witness, options).array()
    return _copy_array(source, out, witness, options).array()


def _copy_array(source: Source, out: str, witness: Witness, options: Options) -> Output:
    shape, dtype, output = source.layout.shape, source.dtype.newbyteorder("="), open_output(out, options)
    unnamed = [f"{output.axis_prefix}axis_{axis}" for axis in range(len(shape))]
    dims = name_axes((AxisLabel(),) * len(shape), unnamed, options.dims)
    contents = Contents(shape, dtype, dims if options.dims or output.axis_prefix else None, {}, witness.call)
    if output.check(contents):
        return output
    with output.writing(contents, _chunks(source, contents, output, options)) as run:
        _copy([source], [run.sink], [run.kept(_each)], options)
        witness.confirm(run, shape)
        run.seal(_each, None)
    return output


def _copy_csr(matrix: Csr, out: str, witness: Witness, options: Options) -> Output:
    output = open_csr_output(
        out, CsrForm(matrix.shape, matrix.entries, matrix.dtype, matrix.index_type), options
    )
    contents = replace(output.form.contents, call=witness.call)
    if output.check(contents):
        return output
    entries = Entries(matrix, outline(matrix), block_length(_DEFAULT_MEMORY))
    for _ in entries.columns(range(matrix.entries), IOContext()):
        pass  # reading them checks them
    longest = replace(contents, shape=(max(matrix.entries, matrix.shape[0] + 1),))
    with output.writing(contents, _chunks(matrix, longest, output, options)) as run:
        _copy(matrix.members, *output.sinks(run, _each), options)
        run.seal(_each, None)
    return output


def _chunks(source: Source, contents: Contents, output: Output, options: Options) -> Shape:
    memory = options.memory or _DEFAULT_MEMORY
    chunks = choose_chunks(contents.shape, contents.dtype.itemsize, memory, (1,) * len(contents.shape))
    layout = output.layout(contents, chunks)
    if (needed := Footprint(0, 0, layout.scratch + source.layout.scratch).total) > memory:
        raise budget_error(memory, needed, f"out is stored in units of {layout.unit}")
    return chunks


def _copy(
    sources: Sequence[Source], sinks: Sequence[Sink], kept: Sequence[Container[Region]], options: Options
) -> None:
    context, nbytes = IOContext(mapped), sum(math.prod(s.layout.shape) * s.layout.itemsize for s in sinks)
    with bar(nbytes, "B", options.progress) as advance:
        for source, sink, units in zip(sources, sinks, kept, strict=True):
            for unit in cells(whole(sink.layout.shape), sink.layout.unit):
                for _, target in sink.filling(unit, None, context) if unit not in units else ():
                    for part, values in source.read(unit, context):
                        target[index(within(part, unit))] = values
                advance(size_of(unit) * sink.layout.itemsize)


def _each(errand: Any, items: Iterable[Any], deliver: Callable[[Any, Any], object]) -> None:
    context = IOContext(mapped)
    for item in items:
        deliver(item, errand(item, context, lambda: None))


def _open(file: str, raw: RawFormat, options: Options) -> Source:
    if is_npy(file):
        if raw != RawFormat():
            raise InputValueError(f"{file} is a .npy file, which states its own type, shape and order")
        return open_npy("the source", file)
    if raw == RawFormat() and is_matrix_file(file):
        return open_matrix(file, options)
    if raw.dtype is None or raw.shape is None:
        raise InputValueError(
            f"{file} is not a .npy, .npz or Matrix Market file. For raw binary, give --dtype and --shape"
        )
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
