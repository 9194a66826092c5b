"""A CSR matrix as an operand: SciPy's, or a Zarr group in AnnData's layout."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import zarr

from dcgemm.core.arrays import COMPUTE_TYPES, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.limits import check_chunks, check_shape
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.source import Source
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.views.decoded import decoded
from dcgemm.io.zarr.metadata import stored_attributes
from dcgemm.io.zarr.opening import find_array, locate_input
from dcgemm.io.zarr.source import ZarrSource

T = TypeVar("T")

ENCODING = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}


class Members(NamedTuple, Generic[T]):
    """Something for each of a CSR matrix's arrays."""

    data: T
    indices: T
    indptr: T


@dataclass(frozen=True)
class Csr:
    """A source in all but `read`: tasks read its members."""

    name: str
    shape: Shape
    members: Members[Source]
    place: str | None = None

    @property
    def entries(self) -> int:
        return self.members.data.layout.shape[0]

    @property
    def dtype(self) -> DType:
        return self.members.data.dtype.newbyteorder("=")

    @property
    def index_type(self) -> DType:
        """That SciPy can hold it and its transpose in: int32, unless it is stored wider or must be."""
        narrow = max(self.members.indices.dtype.itemsize, self.members.indptr.dtype.itemsize) <= 4
        return np.dtype(np.int32 if narrow and max(*self.shape, self.entries) < 2**31 else np.int64)

    @property
    def layout(self) -> Layout:
        layouts = [member.layout for member in self.members]
        scratch, resident = sum(x.scratch for x in layouts), any(x.resident for x in layouts)
        return Layout(self.shape, self.dtype.itemsize, (1, 1), 0, scratch=scratch, resident=resident)

    @property
    def unguarded(self) -> bool:
        return any(member.unguarded for member in self.members)

    def check(self) -> None:
        for member in self.members:
            member.check()

    def fingerprint(self) -> str | None:
        each = [member.fingerprint() for member in self.members]
        return digest([self.shape, each]) if all(each) else None

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        raise InputTypeError(f"{self.name} is sparse, and cannot be read as a dense array")

    def malformed(self, cause: str) -> InputValueError:
        place = f" ({self.place})" if self.place else ""
        return InputValueError(f"{self.name}{place} is not valid CSR: {cause}")


def is_sparse(name: str, given: Any, options: Options) -> bool:
    """In any of SciPy's or AnnData's formats."""
    if location := _location(name, given, options):
        with storage_errors(f"{name}: opening {location}"):
            return stored_attributes(location).get("encoding-type") in ("csr_matrix", "csc_matrix")
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(given)


def open_csr(name: str, given: Any, options: Options) -> Csr:
    """Of what `is_sparse`. The indices themselves are checked as they are read."""
    if location := _location(name, given, options):
        return open_group(name, location, options)
    if given.format != "csr":
        raise InputTypeError(f"{name} is sparse in the {given.format} format. Pass {name}.tocsr()")
    arrays = (ArraySource(np.asarray(getattr(given, member))) for member in Members._fields)
    return checked(Csr(name, tuple(map(int, given.shape)), Members(*arrays)))


def open_group(name: str, location: Location, options: Options) -> Csr:
    with storage_errors(f"{name}: opening {location}"):
        attributes = stored_attributes(location)
    for key, known in ENCODING.items():
        if (found := attributes.get(key)) != known:
            raise InputTypeError(f"{name}: the {key} of {location} is {found!r}, and only {known!r} is read")
    shape = attributes.get("shape")
    if not isinstance(shape, list) or not all(type(length) is int and length >= 0 for length in shape):
        raise InputValueError(f"{name}: the shape attribute of {location} is {shape!r:.60}, not two lengths")
    places = map(location.child, Members._fields)
    arrays = [ZarrSource.at(name, find_array(name, place), place, options) for place in places]
    if decoded(name, arrays[0], arrays[0].array.attrs):
        raise InputValueError(
            f"{name}: the data of {location} has a _FillValue, missing_value, scale_factor or add_offset, "
            "which a sparse operand cannot have. Store its values themselves"
        )
    return checked(Csr(name, tuple(shape), Members(*arrays), location.place))


def _location(name: str, given: Any, options: Options) -> Location | None:
    if isinstance(given, str | os.PathLike):
        return locate_input(name, os.fspath(given), options)
    return Location.of(given) if isinstance(given, zarr.Group) else None


def checked(matrix: Csr) -> Csr:
    if len(matrix.shape) != 2:
        raise matrix.malformed(f"its shape is {matrix.shape}, and it must have two axes")
    for length in matrix.shape:
        check_shape(f"an axis of {matrix.name}", (length,))
    data, indices, indptr = (member.layout.shape for member in matrix.members)
    if len(data) != 1 or data != indices:
        raise matrix.malformed(f"data has shape {data}, and indices {indices}")
    if indptr != (matrix.shape[0] + 1,):
        raise matrix.malformed(f"it has {matrix.shape[0]} rows, but indptr has shape {indptr}")
    for name, member in matrix.members._asdict().items():
        check_chunks(f"{name} of {matrix.name}", member.layout)
        if name != "data" and member.dtype.kind not in "iu":
            raise matrix.malformed(f"{name} holds {member.dtype}, not integers")
    if matrix.dtype.kind not in "biu" and matrix.dtype not in COMPUTE_TYPES:
        known = ", ".join(dtype.name for dtype in COMPUTE_TYPES)
        raise InputTypeError(f"{matrix.name} holds {matrix.dtype}. Convert it to integers, or to {known}")
    return matrix
