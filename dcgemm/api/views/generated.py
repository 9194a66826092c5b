"""Operands that are a function of their indices: made block by block, and never stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dcgemm.api.arguments.dtypes import complex_type, lengths
from dcgemm.api.arguments.operands import Opener
from dcgemm.api.views.view import View, view_of
from dcgemm.backends.cpu.phasors import phasors
from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.limits import check_shape
from dcgemm.core.options import checked, count
from dcgemm.core.region import Region, Shape, cells, leading, shape_of
from dcgemm.core.units import plain
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source

BLOCK = 1 << 16  # elements
SCRATCH = 8 * 16 * BLOCK  # a few temporaries of the widest type
_LONGEST_FOURIER = 2**31  # so that a product of two indices fits in 64 bits


def generated(
    function: Callable[..., ArrayLike],
    shape: int | Sequence[int],
    dtype: DTypeLike = "complex64",
    *,
    key: Any = None,
) -> View:
    """Make an operand that is a function of its indices, computed block by block and never stored.

        view[i, j, …] = function(i, j, …)

    Parameters
    ----------
    function
        It gets one array of indices for each axis, as from `numpy.ix_`, and must give the same values
        every time.
    shape
        The length of each axis.
    dtype
        A complex, floating or boolean type.
    key
        Text or numbers that change whenever the values would. Without it, a run does not resume.

    Returns
    -------
    View
        The operand.

    Examples
    --------
    >>> import dcgemm
    >>> hilbert = dcgemm.generated(lambda i, j: 1 / (i + j + 1), (2, 2), "float64", key="hilbert")
    >>> dcgemm.gemm(hilbert, [6.0, 6.0]).array
    array([9., 5.])
    """
    if not callable(function):
        raise InputTypeError(f"function={function!r:.60} cannot be called")
    shape, kind = checked("shape", shape, lengths), checked("dtype", dtype, np.dtype)
    if kind.kind not in "bfc":  # a cast to integers could wrap
        raise InputTypeError(f"dtype={dtype!r}: a generated operand is complex, floating or boolean")
    check_shape("a generated operand", shape)
    source = Generated(function, shape, kind, None if key is None else checked("key", key, digest))
    for _ in source.read(tuple(range(min(length, 2)) for length in shape), IOContext()):
        pass  # so that a mistake shows now, and not on a worker
    return view_of(partial(_made, source, ".generated()"))


def fourier(n: int, *, inverse: bool = False, centred: bool = False, dtype: DTypeLike = "complex64") -> View:
    """Make the unitary matrix of the discrete Fourier transform, as an operand that is never stored.

        view[j, k] = exp(−2πi·j·k/n)/√n

    Parameters
    ----------
    n
        The number of rows and of columns.
    inverse
        Whether the exponent has a plus sign instead.
    centred
        Whether j and k count from `n // 2`, as between `ifftshift` and `fftshift`.
    dtype
        Either complex64 or complex128.

    Returns
    -------
    View
        The operand.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> x = np.arange(4.0)
    >>> np.allclose(dcgemm.gemm(dcgemm.fourier(4), x).array, np.fft.fft(x, norm="ortho"))
    True
    """
    if (n := checked("n", n, count)) > _LONGEST_FOURIER:
        raise InputValueError(f"n={n:,} is past the limit of 2^31")
    kind, arguments = complex_type(dtype), (n, 1 if inverse else -1, n // 2 if centred else 0)
    source = Generated(partial(_fourier, *arguments, kind), (n, n), kind, digest(arguments))
    return view_of(partial(_made, source, f".fourier({','.join(map(str, arguments))})"))


@dataclass(frozen=True)
class Generated:
    function: Callable[..., Any]
    shape: Shape
    dtype: DType
    key: str | None

    unguarded = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (
            cloudpickle.dumps(self.function),
            self.shape,
            self.dtype,
            self.key,
        )  # a lambda too

    @property
    def layout(self) -> Layout:
        shape, ones = self.shape, (1,) * len(self.shape)
        return Layout(shape, self.dtype.itemsize, ones, 0, 8e-9, scratch=SCRATCH, exact=True, stored_ratio=0)

    def check(self) -> None:
        """There is no store."""

    def fingerprint(self) -> str | None:
        return self.key

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part in cells(region, leading(shape_of(region), BLOCK)):
            given = self.function(*np.ix_(*(np.arange(span.start, span.stop) for span in part)))
            values = plain("what the function of a generated operand gave", given)
            fits = values.ndim in (0, len(part)) and all(
                n in (1, len(span)) for n, span in zip(values.shape, part, strict=False)
            )
            if not fits or not np.can_cast(values.dtype, self.dtype, "same_kind"):
                raise InputValueError(
                    f"the function of a generated operand gave {values.dtype} of shape {values.shape} "
                    f"for a block of {self.dtype} of shape {shape_of(part)}"
                )
            yield part, np.broadcast_to(values.astype(self.dtype, copy=False), shape_of(part))


def _made(source: Source, step: str, opener: Opener) -> Operand:
    return Operand.of(opener.name, source, steps=step)


def _fourier(n: int, sign: int, centre: int, dtype: DType, j: Array, k: Array) -> Array:
    turns = sign * (j - centre) * (k - centre) % n / n
    return phasors(turns, np.empty(turns.shape, dtype), 1 / math.sqrt(n))


def _unpickled(function: bytes, *others: Any) -> Generated:
    return Generated(cloudpickle.loads(function), *others)
