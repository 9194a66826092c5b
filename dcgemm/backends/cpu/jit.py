"""Compiles one variant of a kernel."""

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from dcgemm.backends.cpu.internals import enable_caching

Kernel = Callable[..., None]


def compile_variant(
    function: Kernel, variant: tuple[int, ...], *argument_types: Any, fuse: bool = False
) -> Kernel:
    """Compile a closure over the integers `variant`, or load it from Numba's cache.

    The cache notices changes to the closure's own file only, so its intrinsics must stand in that file,
    or `variant` must change with them. With `fuse`, a multiplication and an addition may round only once.
    """
    # Cached closures of one factory would otherwise share a symbol, and run each other's code.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant)])
    kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"} if fuse else False)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: compile in every process
        enable_caching(kernel)
    kernel.compile(numba.void(*argument_types))
    kernel.disable_compile()  # read-only and contiguous arrays then convert to the types given
    compiled: Kernel = kernel
    return compiled


def stamp(*modules: ModuleType) -> int:
    """Hash the modules from which a kernel takes intrinsics, as a part of its variant."""
    return zlib.crc32(b"".join(Path(str(module.__file__)).read_bytes() for module in modules))


def strided(dtype: Any, ndim: int, *, writable: bool = False) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), ndim, "A", readonly=not writable)
