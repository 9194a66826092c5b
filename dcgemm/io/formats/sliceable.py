"""Any object with a shape, a type and slicing as a source."""

import math
import numbers
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, cells, leading, shape_of
from dcgemm.core.units import plain
from dcgemm.errors import DcgemmError, InputTypeError, InputValueError, StorageError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.files import InputFile

_PIECE_BYTES = 1 << 20
_COPIES = 4  # of a piece, that its library may hold
_MOST_PICKLED = 1 << 20  # bytes: a larger object holds its values, and does not merely describe them

# Nothing says that such an object is safe in threads, and those of netCDF4 are not.
_slicing = threading.RLock()


@dataclass(frozen=True, eq=False)
class SliceableSource:
    name: str
    array: Any
    dtype: DType
    layout: Layout
    files: tuple[InputFile, ...] = ()  # all that it reads, if that is known

    unguarded = False

    @classmethod
    def of(cls, name: str, array: Any, files: tuple[InputFile, ...] = ()) -> "SliceableSource":
        """Describe an object, and try it on its first element."""
        try:
            dtype, shape = np.dtype(array.dtype), tuple(map(int, array.shape))
        except (TypeError, ValueError):
            raise InputTypeError(
                f"{name} is a {type(array).__name__}, whose type and shape are not NumPy's"
            ) from None
        chunks = getattr(array, "chunks", None)
        regular = isinstance(chunks, tuple) and len(chunks) == len(shape)
        regular = regular and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in chunks or ())
        unit = (
            tuple(map(int, chunks or ()))
            if regular
            else leading(shape, _PIECE_BYTES // max(dtype.itemsize, 1))
        )
        scratch, resident = _COPIES * math.prod(unit) * dtype.itemsize, not _is_description(array)
        layout = Layout(
            shape, dtype.itemsize, unit, 2e-9, 2e-4, scratch=scratch, exact=not regular, resident=resident
        )
        source = cls(name, array, dtype, layout, files)
        if all(shape):
            source._slice((range(1),) * len(shape))
        return source

    def check(self) -> None:
        for file in self.files:
            file.check()

    def fingerprint(self) -> str | None:
        return digest([file.stamp() for file in self.files]) if self.files else None

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part in cells(region, self.layout.unit):
            try:
                values = self._slice(part)
            except (DcgemmError, MemoryError):
                raise
            except Exception as error:  # its library has errors of its own
                raise StorageError(f"{self.name}: slicing it failed: {error!r}") from error
            context.counts["bytes_read"] += values.nbytes
            yield part, values

    def _slice(self, part: Region) -> Array:
        with _slicing:
            block = self.array[tuple(slice(span.start, span.stop) for span in part)]
            return as_declared(self.name, block, shape_of(part), self.dtype)


def as_declared(name: str, block: Any, shape: Shape, dtype: DType) -> Array:
    """Check a block against the shape and type that its array declares."""
    values = plain(f"a block of {name}", block)
    if values.shape != shape:
        raise InputValueError(f"{name} declares a block of shape {shape}, but gave {values.shape}")
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = (values if dtype.kind == "c" else values.real).astype(dtype, copy=False)
    rounded = dtype.kind in "fc" and np.can_cast(values.dtype, dtype, "same_kind")
    if not rounded and not np.array_equal(cast, values, equal_nan=True):
        raise InputTypeError(
            f"{name} declares the type {dtype}, which cannot hold the {values.dtype} that it gave. "
            "Correct the dtype or meta that it was made with"
        )
    return cast


class _Counter:
    """A file that only counts, and refuses more than a description takes."""

    written = 0

    def write(self, data: Any) -> None:
        self.written += memoryview(data).nbytes
        if self.written > _MOST_PICKLED:
            raise OverflowError


def _is_description(array: Any) -> bool:
    """Say whether an object can be sent to the workers without its values."""
    try:
        cloudpickle.dump(array, _Counter())
    except Exception:  # each class refuses in its own way
        return False
    return True
