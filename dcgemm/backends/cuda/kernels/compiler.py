"""Compiles this folder's CUDA C++ with NVRTC, in about a second and with no toolkit or headers but our own.

`cupy.RawModule` will not do: it cannot target sm_90a, and it flushes subnormal numbers to zero.
"""

from importlib import resources
from typing import Any

import numpy as np

from dcgemm.backends.cuda.library import cupy
from dcgemm.core.arrays import DType

_HEADERS = "hopper.cuh", "int8.cuh", "layout.cuh", "number.cuh", "sample.cuh"


def cubin(file: str, capability: str, **constants: int | str) -> bytes:
    """Compile a file for a compute capability such as "90". This needs no GPU."""
    nvrtc, folder = cupy.cuda.nvrtc, resources.files(__package__)
    source, *headers = (folder.joinpath(name).read_bytes() for name in (file, *_HEADERS))
    architecture = "sm_90a" if capability == "90" else f"sm_{capability}"
    definitions = (
        f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in constants.items()
    )
    program = nvrtc.createProgram(source.decode(), file, headers, [name.encode() for name in _HEADERS])
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "-std=c++17", *definitions])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile {file}: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def load(file: str, **constants: int | str) -> Any:
    module = cupy.cuda.Module()
    module.load(cubin(file, cupy.cuda.Device().compute_capability, **constants))
    return module


def with_shared_memory(kernel: Any, nbytes: int) -> Any:
    """Allow a kernel more shared memory than the 48 KiB that it gets unasked."""
    driver = cupy.cuda.driver
    driver.funcSetAttribute(kernel.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)
    return kernel


def number(dtype: DType) -> dict[str, int | str]:
    """Give the compile-time constants that make number.cuh's `Number` this type."""
    return {"REAL": "float" if np.finfo(dtype).bits == 32 else "double", "PARTS": 1 + (dtype.kind == "c")}
