"""Routines of SciPy's OpenBLAS for which it has no wrapper."""

import ctypes
import functools
from typing import Any

import numpy as np
import scipy.linalg
import threadpoolctl


@functools.cache
def routine(name: str, dtype: Any) -> Any:
    """None if SciPy runs on another BLAS. Takes characters, integers and arrays in Fortran's order."""
    name = scipy.linalg.blas.find_best_blas_type(dtype=dtype)[0] + name
    libraries = (ctypes.CDLL(library["filepath"]) for library in threadpoolctl.threadpool_info())
    symbols = (
        getattr(library, f"{prefix}{name}_", None) for library in libraries for prefix in ("scipy_", "")
    )
    function = next(filter(None, symbols), None)

    def call(*arguments: Any) -> None:
        arrays = [np.asarray(x, np.int32 if isinstance(x, int) else None) for x in arguments]
        function(*(x.ctypes.data_as(ctypes.c_void_p) for x in arrays))

    return function and call
