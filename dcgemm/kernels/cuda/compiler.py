"""Compiles this folder's CUDA C++ with NVRTC, in about a second and with no headers or toolkit.

`cupy.RawModule` will not do: it cannot target sm_90a, and it flushes subnormal numbers to zero.
"""

from importlib import resources
from typing import Any

from dcgemm.kernels.cuda.library import cupy


def cubin(file: str, **constants: int) -> bytes:
    """Needs no GPU."""
    nvrtc, folder = cupy.cuda.nvrtc, resources.files(__package__)
    source = "\n".join(folder.joinpath(name).read_text("utf-8") for name in ("layout.cuh", file))
    definitions = (f"-D{name}={value:d}" for name, value in constants.items())
    program = nvrtc.createProgram(source, file, (), ())
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90a", "-std=c++17", *definitions])
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC cannot compile {file}: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def load(file: str, **constants: int) -> Any:
    module = cupy.cuda.Module()
    module.load(cubin(file, **constants))
    return module
