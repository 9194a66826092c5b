"""The GPU of this process: the first that CUDA_VISIBLE_DEVICES leaves it."""

from dataclasses import dataclass

from dcgemm.backends.cuda.library import cupy

HOPPER = (9, 0)


@dataclass(frozen=True, order=True)
class Gpu:
    """A kind of GPU, weakest first."""

    has_kernels: bool  # ours use instructions that only Hopper has
    processors: int
    double_slowdown: int  # of float64 beside float32
    name: str


H100 = Gpu(True, 132, 2, "NVIDIA H100 80GB HBM3")


@dataclass(frozen=True)
class FoundGpu:
    kind: Gpu
    uuid: bytes  # tells whether two workers share one
    free: int  # bytes
    total: int


class NoGpuError(Exception):
    """There is no usable GPU. The message gives the cause and the remedy."""


def find_gpu() -> FoundGpu:
    """Describe this process's GPU, or raise `NoGpuError`. The first call takes about a second."""
    try:
        runtime = cupy.cuda.runtime
    except ImportError as error:
        raise NoGpuError(f'CuPy cannot be imported ({error}). Install "dcgemm[cuda]"') from None
    try:
        device = cupy.cuda.Device(0)
        facts, attributes, memory = runtime.getDeviceProperties(0), device.attributes, device.mem_info
    except runtime.CUDARuntimeError as error:
        raise NoGpuError(f"CUDA finds no GPU ({error}). Check the driver and CUDA_VISIBLE_DEVICES") from None
    try:
        _, oldest = cupy.cuda.cublas, min(cupy.cuda.nvrtc.getSupportedArchs())  # CuPy loads them on first use
    except (ImportError, RuntimeError) as error:
        raise NoGpuError(f'cuBLAS or NVRTC cannot be loaded ({error}). Install "dcgemm[cuda]"') from None
    if 10 * facts["major"] + facts["minor"] < oldest:
        raise NoGpuError(
            f"{facts['name'].decode()} has compute capability {facts['major']}.{facts['minor']}, "
            f"and this CUDA needs {oldest / 10} or more"
        )
    kind = Gpu(
        (facts["major"], facts["minor"]) == HOPPER,
        facts["multiProcessorCount"],
        attributes["SingleToDoublePrecisionPerfRatio"],
        facts["name"].decode(),
    )
    return FoundGpu(kind, facts["uuid"], *memory)
