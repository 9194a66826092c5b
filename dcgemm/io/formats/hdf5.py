"""Opens a dataset of an HDF5 or netCDF-4 file through h5py, with its names, coordinates and attributes."""

import contextlib
import math
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcgemm.core.arrays import DType
from dcgemm.core.limits import check_shape
from dcgemm.core.options import Options
from dcgemm.core.region import Shape, ceil_div
from dcgemm.errors import DcgemmError, InputNotFoundError, InputTypeError, InputValueError
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.hdf5_chunks import ENTRY, FILTERS, Hdf5Source
from dcgemm.io.formats.sliceable import SliceableSource
from dcgemm.io.labels import AxisLabel, Labels, labels_of
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.storage.location import local_path

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_NAMED_AS_A_DIMENSION = "_nc4_non_coord_"  # netCDF's prefix for such a variable that is not the coordinate
_INTERNAL = "CLASS NAME DIMENSION_LIST DIMENSION_LABELS REFERENCE_LIST _Netcdf4Dimid _Netcdf4Coordinates"
_MOST_LISTED = 20


def is_hdf5(file: InputFile) -> bool:
    """Look for its signature, which may follow a block of the user's, as in MATLAB's files."""
    return any(file.head(8, offset) == _SIGNATURE for offset in (0, *(512 << power for power in range(8))))


def open_hdf5(file: InputFile, path: str, options: Options, labelled: bool = True) -> Operand:
    """Open a dataset by its path in a file. Its attributes are not yet applied."""
    try:
        import h5py
    except ImportError:
        raise InputValueError(f"{file} is HDF5 or netCDF-4, which needs dcgemm's extra `hdf5`") from None
    with _errors(str(file)), h5py.File(file.path, "r") as opened:
        if _is_only_a_dimension(found := opened.get(path or "/")):
            found = found.parent.get(_NAMED_AS_A_DIMENSION + posixpath.basename(found.name))
        if isinstance(found, h5py.Dataset):
            return open_dataset(file.name, found, options, labelled)
        names: list[str] = []

        def note(key: str, node: Any) -> bool | None:
            if isinstance(node, h5py.Dataset) and not _is_only_a_dimension(node):
                names.append(key.replace(_NAMED_AS_A_DIMENSION, ""))
            return len(names) > _MOST_LISTED or None

        opened.visititems(note)
    listed = (
        f"Name one of its datasets, as {file.path}/NAME: {', '.join(names[:_MOST_LISTED]) or 'it has none'}"
    )
    if found is None:
        raise InputNotFoundError(f"{file} has no {path!r}. {listed}")
    raise InputTypeError(f"{file}/{path} is an HDF5 group. {listed}")


def open_dataset(name: str, dataset: Any, options: Options, labelled: bool = True) -> Operand:
    """Open an `h5py.Dataset`. One in a plain file may be closed afterwards, since the file is then read."""
    if not dataset:
        raise InputValueError(f"{name} is a dataset of an HDF5 file that is closed")
    with _errors(f"{name}: {dataset.file.filename}"):
        if dataset.shape is None or dataset.dtype.hasobject or dataset.dtype.subdtype:
            raise InputTypeError(
                f"{name}: {dataset.name} holds {dataset.dtype if dataset.shape else 'nothing'}, not numbers"
            )
        if _is_only_a_dimension(dataset):
            raise InputTypeError(f"{name}: {dataset.name} is a dimension of a netCDF file, and has no values")
        check_shape(name, dataset.shape)
        labels = _labels(dataset) if labelled else (AxisLabel(),) * dataset.ndim
        if dataset.file.driver != "sec2" or not dataset.name:
            operand = Operand.of(name, SliceableSource.of(name, dataset))
        else:
            dataset.file.flush()
            files = tuple(InputFile.at(name, path) for path in dict.fromkeys(_files(dataset)))
            operand = Operand.of(name, _source(files, dataset, options), files[0].path + dataset.name)
            operand = replace(operand, other_places=tuple(file.path for file in files[1:]))
        return replace(operand, stored_labels=labels, attrs=_attributes(dataset), format="HDF5")


def _is_only_a_dimension(node: Any) -> bool:
    """netCDF stores an axis without a coordinate as a dataset that reads as zeros."""
    return node is not None and str(_plain(node.attrs.get("NAME", ""))).startswith(_ONLY_A_DIMENSION)


@contextlib.contextmanager
def _errors(where: str) -> Iterator[None]:
    try:
        yield
    except DcgemmError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:  # h5py's, for HDF5's
        raise InputValueError(f"{where} cannot be read as HDF5: {error}") from error


def _files(dataset: Any) -> Iterator[str]:
    """Yield its own file, and those in which its values lie. HDF5 would read a lost one as fill values."""
    yield (own := local_path(dataset.file.filename))
    yield from (local_path(name) for name, *_ in dataset.external or ())
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if source.file_name != ".":
            yield local_path(os.path.join(os.path.dirname(own), source.file_name))


def _source(files: tuple[InputFile, ...], dataset: Any, options: Options) -> Source:
    import h5py

    properties, file = dataset.id.get_create_plist(), files[0]
    filters = tuple(properties.get_filter(at)[0] for at in range(properties.get_nfilters()))
    as_numpy = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if as_numpy and dataset.size and not dataset.is_virtual and not dataset.external:
        if not dataset.chunks and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()):
            return FileSource(file, dataset.dtype, dataset.shape, offset)
        # Releases of HDF5 differ in whether a chunk's offset counts the user's block.
        if dataset.chunks and set(filters) <= set(FILTERS) and not dataset.file.userblock_size:
            described = dataset.name, dataset.dtype, dataset.shape, dataset.chunks, filters
            return Hdf5Source(file, *described, _entries(dataset), dataset.fillvalue, options.missing)
    for unknown in (number for number in filters if not h5py.h5z.filter_avail(number)):
        raise InputValueError(
            f"{file}{dataset.name} needs the HDF5 filter {unknown}. Install it, as hdf5plugin does, and name "
            "its folder in HDF5_PLUGIN_PATH"
        )
    # HDF5 locks other processes out of a file that is open for writing.
    reopened = _Reopened(file.path, dataset.name, dataset.shape, dataset.dtype, dataset.chunks)
    return SliceableSource.of(file.name, reopened if dataset.file.mode == "r" else dataset, files)


def _entries(dataset: Any) -> Any:
    grid = [*map(ceil_div, dataset.shape, dataset.chunks)]
    steps = [(extent, math.prod(grid[axis + 1 :])) for axis, extent in enumerate(dataset.chunks)]
    entries, count = np.empty(dataset.id.get_num_chunks(), ENTRY), 0

    def note(chunk: Any) -> None:
        nonlocal count
        number = sum(
            at // extent * step for at, (extent, step) in zip(chunk.chunk_offset, steps, strict=True)
        )
        entries[count], count = (number, chunk.byte_offset, chunk.size, chunk.filter_mask), count + 1

    dataset.id.chunk_iter(note)
    return entries[np.argsort(entries["number"])]


@dataclass(frozen=True)
class _Reopened:
    """A dataset that only HDF5 can decode. No file stays open, and so it can be sent to a worker."""

    path: str
    name: str
    shape: Shape
    dtype: DType
    chunks: Shape | None

    def __getitem__(self, key: Any) -> Any:
        import h5py

        with h5py.File(self.path, "r") as file:
            return file[self.name][key]


def _attributes(node: Any) -> dict[str, Any]:
    """Read attributes as netCDF's libraries give them: text as text, and a lone number as a number."""
    found = {key: node.attrs[key] for key in node.attrs if key not in _INTERNAL.split()}
    return {key: _plain(value) for key, value in found.items()}


def _plain(value: Any) -> Any:
    value = value.flat[0] if isinstance(value, np.ndarray) and value.size == 1 else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _labels(dataset: Any) -> Labels:
    scales = [
        next(iter(dim.values()), dataset if dataset.is_scale and dataset.ndim == 1 else None)
        for dim in dataset.dims
    ]
    names = [
        _plain(dim.label) or (None if scale is None else posixpath.basename(scale.name))
        for dim, scale in zip(dataset.dims, scales, strict=True)
    ]
    found = {
        name: ((name,), scale)
        for name, scale in zip(names, scales, strict=True)
        if scale is not None and not _is_only_a_dimension(scale)
    }
    for name in str(_plain(dataset.attrs.get("coordinates", ""))).split():
        if hasattr(other := dataset.parent.get(name), "dims") and other.ndim and all(other.dims):
            found[name] = tuple(posixpath.basename(dim[0].name) for dim in other.dims), other
    if not found:
        return tuple(map(AxisLabel, names))
    return _with_coordinates(names, dataset.shape, found)


def _with_coordinates(names: list[str | None], shape: Shape, found: dict[Any, Any]) -> Labels:
    """Have xarray decode the coordinates, such as times, as it would on opening the file."""
    import h5py
    import xarray

    sizes, variables = {name: n for name, n in zip(names, shape, strict=True) if name}, {}
    for name, (dims, stored) in found.items():
        if set(dims) <= sizes.keys() and stored.ndim == len(dims):
            text = h5py.check_string_dtype(stored.dtype)
            # Along an unlimited dimension, a variable may be shorter than its coordinate.
            values = (stored.asstr(errors="replace") if text else stored)[
                tuple(slice(sizes[dim]) for dim in dims)
            ]
            variables[name] = dims, values, _attributes(stored)
    coordinates = xarray.decode_cf(xarray.Dataset(coords=variables)).coords
    array = xarray.DataArray(np.broadcast_to(0, [*sizes.values()]), coordinates, [*sizes])
    labels = dict(zip(sizes, labels_of(array), strict=True))
    return tuple(labels[name] if name else AxisLabel() for name in names)
