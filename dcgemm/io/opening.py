"""Turns a path into an operand, whichever format it leads to."""

import os
from dataclasses import replace
from pathlib import Path

from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.io.formats.binary import open_npy
from dcgemm.io.formats.files import InputFile, is_pattern, local_files
from dcgemm.io.formats.hdf5 import is_hdf5, open_hdf5
from dcgemm.io.labels import labels_from
from dcgemm.io.operand import Operand
from dcgemm.io.recordings.opening import format_of, open_recording
from dcgemm.io.recordings.timeline import Reading
from dcgemm.io.storage.location import Location, is_url, local_path
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.coordinates import stored_coordinates
from dcgemm.io.zarr.opening import locate_input, open_at
from dcgemm.io.zarr.source import ZarrSource


def open_path(
    name: str, path: str, options: Options, out: Location | None = None, coordinates: bool = False
) -> Operand:
    """Open what a path or URL leads to. It may be unfinished only if it is `out`, which has the last word."""
    if (found := open_file(name, path, options)) is not None:
        return found
    return of_zarr(open_at(name, locate_input(name, path, options), options, out), coordinates).decoded()


def of_zarr(source: ZarrSource, coordinates: bool = False) -> Operand:
    with storage_errors(f"{source.name}: reading the coordinates of {source.location}"):
        labels = labels_from(source.dimension_names, stored_coordinates(source) if coordinates else {})
    operand = Operand.of(source.name, source, source.location.place)
    return replace(operand, stored_labels=labels, attrs=source.attributes)


def open_file(name: str, path: str, options: Options) -> Operand | None:
    """Open a path that is, or reaches into, a local file of another format than Zarr."""
    if is_url(path):
        return None
    if is_pattern(path):
        found = local_files(path)
        if not os.path.isfile(found[0]) or not format_of(InputFile.at(name, found[0])):
            raise InputValueError(
                f"{name}: only a recording's files join by themselves. For those that match {path}, name an "
                "axis with dcgemm.concatenate, dcgemm.stack or the flag --*-join"
            )
        return open_recording([InputFile.at(name, file) for file in found], Reading(options.missing))
    whole = Path(local_path(path))
    outer = next((part for part in (whole, *whole.parents) if os.path.isfile(part)), None)
    if outer is None:
        return None
    file, inside = InputFile.at(name, str(outer)), "/".join(whole.relative_to(outer).parts)
    with storage_errors(f"{name}: opening {outer}"):
        if is_npy(file) and not inside:
            return replace(Operand.of(name, open_npy(file), file.path), format="npy")
        if is_hdf5(file):
            return open_hdf5(file, inside, options).decoded()
        if format_of(file) and not inside:
            return open_recording([file], Reading(options.missing))
    if file.head(3) == b"CDF":
        raise InputValueError(f"{file} is netCDF-3. Open it with xarray, or rewrite it with `nccopy -k nc4`")
    if inside or not locate_input(name, path, options).folder:
        return None
    raise InputValueError(
        f"{file} is neither a Zarr array nor a .npy file, HDF5 or a recording. "
        "For raw binary, use dcgemm.raw or the flag --*-raw, or give --dtype and --shape to `dcgemm convert`"
    )


def is_npy(file: InputFile) -> bool:
    return file.head(6) == b"\x93NUMPY"
