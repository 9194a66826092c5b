"""Copies any operand, raw binary, or a Matrix Market or `.npz` file to Zarr."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

from dcgemm.algorithms.rechunk.operation import Copy
from dcgemm.algorithms.sparse.copy import CsrCopy
from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions
from dcgemm.api.views.files import raw
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.errors import InputValueError
from dcgemm.io.formats.csr import Csr
from dcgemm.io.formats.files import InputFile, local_files
from dcgemm.io.formats.sparse_files import is_matrix_file, open_matrix
from dcgemm.io.labels import as_json
from dcgemm.io.opening import is_npy
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.storage.location import local_path
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.opening import locate_input
from dcgemm.runtime.operation import Operation

_OF_THE_SOURCE = "dcgemm", "frame_axes", "coordinates"  # attributes that would be untrue of a copy


@dataclass(frozen=True)
class RawFormat:
    """What a file without a header holds. One length may be -1, to be taken from the file's size."""

    dtype: str | None = None
    shape: Shape | None = None
    offset: int = 0
    order: str = "C"


def convert(given: Any, out: str, raw_format: RawFormat, **options: Unpack[CallOptions]) -> Result:
    return perform("convert", partial(_state, given, raw_format, options.get("missing")), out, options)


def _state(given: Any, raw_format: RawFormat, missing: str | None, call: Call) -> Operation[Any]:
    parameters, options = {"operation": "convert"}, call.options
    if raw_format != RawFormat():
        operand = _raw(given, raw_format, call)
    elif isinstance(given, str) and os.path.isfile(file := local_path(given)) and _is_sparse(file, options):
        with storage_errors(f"opening {file}"):
            operand = Operand.of("source", open_matrix(file, options), file)
        require_numbers(file, operand.stored.dtype)
    else:
        operand = call.dense("source", given)
    if isinstance(operand.stored, Csr):
        return CsrCopy(operand, parameters, call.out, options)
    if "frame_axes" in operand.attrs and not missing:  # the copy would not show which frames were missing
        operand = replace(call, options=replace(options, missing="error")).dense("source", given)
    if kept := {name: value for name, value in as_json(operand.attrs).items() if name not in _OF_THE_SOURCE}:
        options = replace(options, attrs=kept | (options.attrs or {}))
    named = any(label.name for label in operand.labels)
    return Copy(operand, False, parameters, open_output(call.out, options), options, named)


def _is_sparse(file: str, options: Options) -> bool:
    with storage_errors(f"opening {file}"):
        return is_matrix_file(file) and bool(
            locate_input("source", file, options).folder
        )  # and no zipped Zarr


def _raw(given: Any, described: RawFormat, call: Call) -> Operand:
    if not isinstance(given, str):
        raise InputValueError("give --dtype and --shape, or --source-raw with the other flags of a view")
    if is_npy(file := InputFile.at("source", local_files(given)[0])):
        raise InputValueError(f"{file.path} is a .npy file, which states its own type, shape and order")
    if described.dtype is None or described.shape is None:
        raise InputValueError(f"for {given} as raw binary, give --dtype and --shape")
    by_columns = described.order == "F"
    view = raw(given, described.dtype, described.shape[:: -1 if by_columns else 1], offset=described.offset)
    return replace(call.dense("source", view.transpose() if by_columns else view), steps="")
