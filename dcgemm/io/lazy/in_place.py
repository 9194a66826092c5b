"""Opens the stored array behind a Dask or xarray array, so that it is neither copied nor computed."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dcgemm.core.options import Options
from dcgemm.errors import InputError
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.hdf5 import is_hdf5, open_dataset, open_hdf5
from dcgemm.io.formats.sliceable import SliceableSource
from dcgemm.io.lazy.selection import OpaqueError, Selection
from dcgemm.io.lazy.xarray_internals import netcdf_variable
from dcgemm.io.operand import Operand
from dcgemm.io.storage.location import local_path
from dcgemm.io.zarr.opening import ZarrArray, open_zarr


def open_in_place(
    name: str, array: Any, look_into: Callable[[Any], Selection], options: Options
) -> Operand | None:
    """Give an operand without labels that has the array's values, or None if they must be computed."""
    try:
        selection = look_into(array)
        base = _opened(name, selection.base, options)
    except (OpaqueError, InputError):  # its own library may read what we cannot
        return None
    if base.shape != selection.base.shape:
        return None
    source = selection.applied(base.stored)
    if source.dtype.newbyteorder("=") != array.dtype.newbyteorder("="):
        return None
    return replace(Operand.of(name, source, base.place, str(selection)), other_places=base.other_places)


def _opened(name: str, base: Any, options: Options) -> Operand:
    """Open it as it is stored: the selection has any decoding."""
    if isinstance(base, ZarrArray):
        return Operand.of(name, source := open_zarr(name, base, options, None), source.location.place)
    if "h5py" in sys.modules and isinstance(base, sys.modules["h5py"].Dataset):
        return open_dataset(name, base, options, labelled=False)
    if not type(base).__module__.startswith("xarray"):
        raise OpaqueError
    path, inside, sliceable = netcdf_variable(base)
    if not os.path.isabs(path):  # a URL, or relative to a directory that may have been left
        raise OpaqueError
    if is_hdf5(file := InputFile.at(name, local_path(path))):
        return open_hdf5(file, inside, options, labelled=False)
    return Operand.of(name, SliceableSource.of(name, sliceable, (file,)), file.path + inside)
