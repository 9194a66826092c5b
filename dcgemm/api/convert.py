"""Copies a `.npy`, raw binary, Matrix Market or `.npz` file to Zarr."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np

from dcgemm.algorithms.rechunk.operation import Copy
from dcgemm.algorithms.sparse.copy import CsrCopy
from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.errors import InputNotFoundError, InputTypeError, InputValueError
from dcgemm.io.formats.binary import open_npy, open_raw
from dcgemm.io.formats.csr import Csr
from dcgemm.io.formats.sparse_files import is_matrix_file, open_matrix
from dcgemm.io.opening import is_npy
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.storage.location import local_path
from dcgemm.io.storage.retry import storage_errors
from dcgemm.runtime.operation import Operation


@dataclass(frozen=True)
class RawFormat:
    """What a file without a header holds. One length may be -1, to be taken from the file's size."""

    dtype: str | None = None
    shape: Shape | None = None
    offset: int = 0
    order: str = "C"


def convert(path: str, out: str, raw: RawFormat, **options: Unpack[CallOptions]) -> Result:
    return perform("convert", partial(_state, local_path(path), raw), out, options)


def _state(file: str, raw: RawFormat, call: Call) -> Operation[Any]:
    if not os.path.isfile(file):
        raise InputNotFoundError(f"there is no file at {file}")
    with storage_errors(f"opening {file}"):
        source = _open(file, raw, call.options)
    require_numbers(file, source.dtype)
    operand, parameters = Operand.of("source", source, file), {"operation": "convert"}
    if isinstance(source, Csr):
        return CsrCopy(operand, parameters, call.out, call.options)
    return Copy(operand, False, parameters, call.output, call.options, named=False)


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
