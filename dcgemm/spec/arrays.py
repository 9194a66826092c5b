"""Names for the arrays that pass between layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcgemm.spec.region import Region, Shape

Array = NDArray[Any]
DType = np.dtype[Any]
Bytes = bytes | memoryview

Piece = tuple[Region, Array]
"""A region and its values. The array may be reused as soon as the next piece is asked for."""

Allocate = Callable[[Shape, DType], Array]
"""Like `numpy.empty`, aligned to 16 bytes. Large buffers come from one, so that they can be bounded."""

BYTE = np.dtype(np.uint8)
COMPUTE_TYPES = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128")))


def flops_per_term(dtype: DType) -> int:
    """The flops that one multiply-add counts as."""
    return 8 if dtype.kind == "c" else 2
