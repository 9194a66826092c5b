"""Turns the caller's `out` into an output, and keeps it clear of the operands."""

import os
import warnings
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import zarr

from dcgemm.core.options import Options
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.outputs.existing_array import ExistingArray, UpdatedArray
from dcgemm.io.outputs.group import Member
from dcgemm.io.outputs.new_array import NewArray
from dcgemm.io.outputs.overlap import Written
from dcgemm.io.outputs.protocol import InMemory, Output
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors

_OTHER_FORMATS = "bin cdf csv dat fits grib h5 hdf hdf5 mat ms mtx nc nc4 npz raw tif tiff txt uvh5 zip"


def open_output(out: Any, options: Options) -> Output:
    if isinstance(out, Member):
        return out.placed(NewArray(out.location, out.restricted(options)))
    if isinstance(out, str | os.PathLike):
        if not os.fspath(out).strip():
            raise InputValueError("out is an empty path")
        if os.fspath(out).endswith(".npy"):
            raise InputValueError(f"out ({out}) would be a Zarr folder, not a .npy file. Name it *.zarr")
        location = Location.parse(os.fspath(out), options.storage_options)
        if (suffix := PurePosixPath(location.name).suffix)[1:].lower() in _OTHER_FORMATS.split():
            warnings.warn(
                f"out ({location}) will be a Zarr folder, not a {suffix} file. Name it *.zarr", stacklevel=1
            )
        return NewArray(location, options)
    if out is not None and not isinstance(out, zarr.Array):
        raise InputTypeError(f"out must be a path, a URL or a zarr.Array, not {type(out).__name__}")
    _refuse_new_format(options, "it needs a path as out")
    return InMemory() if out is None else ExistingArray(out, options)


def in_place(output: Output, reads_c: bool, options: Options) -> Output:
    """For an output that is also `c`."""
    _refuse_new_format(options, "out cannot be c")
    return (UpdatedArray if reads_c else ExistingArray)(output.array(), options)


def refuse_overlap(out: Location | None, operands: Sequence[tuple[str, str]]) -> None:
    """Raise unless the output is known to be apart from the place of each named operand."""
    if out is None:
        return
    written = Written(out)
    for name, place in operands:
        with storage_errors(f"out: comparing {out} with {name}"):
            relation = written.overlap(place)
        if relation:
            remedy = (
                "Update in place only with the same Zarr array as c and out"
                if name == "c"
                else "Choose another"
            )
            raise InputValueError(f"out ({out}) {relation} {name} ({place}), and would destroy it. {remedy}")


def _refuse_new_format(options: Options, consequence: str) -> None:
    for name in ("chunks", "shards", "compressors", "attrs"):
        if getattr(options, name) is not None:
            raise InputValueError(f"{name} describes a new Zarr array, so {consequence}")
