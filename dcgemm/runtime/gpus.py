"""What a worker's GPU has to offer. It is asked only if a job may use it, since waking it is slow."""

import socket
from dataclasses import dataclass

from dask.system import CPU_COUNT
from distributed import Worker

from dcgemm.backends.cuda.gpu import Gpu, find_gpu
from dcgemm.runtime.stage import Needs
from dcgemm.runtime.workspace import device_bytes

_DEFAULT_SHARE = 0.75  # of all its memory, not of what is free, so that the same call gets the same plan
_HEADROOM = 256 << 20  # for cuBLAS's workspace and the kernels' code


@dataclass(frozen=True)
class GpuInfo:
    kind: Gpu
    uuid: bytes
    memory: int  # in all
    capacity: int  # bytes for all jobs together
    reserved: int  # by other jobs
    host: str
    cores: int  # that could read and write for it, were it the host's only one

    def budget(self, device_memory: int | None, sharers: int) -> int:
        wanted = device_memory or int(_DEFAULT_SHARE * self.memory) // sharers
        return max(min(wanted, self.capacity // sharers), 1)

    def suits(self, needs: Needs) -> bool:
        capable = needs.gpu is not None and self.kind.has_kernels >= needs.gpu.has_kernels
        return capable and needs.memory.device <= self.capacity


def offer_gpu(worker: Worker) -> GpuInfo:
    """Raises `NoGpuError`."""
    found, (reserved, taken) = find_gpu(), device_bytes(worker.id)
    # dask-cuda gives a worker one thread, whatever the machine has.
    cores = worker.state.nthreads if worker.address.startswith("inproc") else CPU_COUNT
    capacity = found.free + taken - _HEADROOM
    return GpuInfo(found.kind, found.uuid, found.total, capacity, reserved, socket.gethostname(), cores)
