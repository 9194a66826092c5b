"""What each worker can give a job, and the resources that a plan is made for."""

import os
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dask.system import CPU_COUNT
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dcgemm.backends.cpu.peak import relative_speed
from dcgemm.backends.cuda.gpu import Gpu, NoGpuError, find_gpu
from dcgemm.backends.registry import Hardware, probe_hardware
from dcgemm.core.resources import Resources, budget_within
from dcgemm.errors import InputValueError
from dcgemm.runtime.stage import Needs
from dcgemm.runtime.workers.chunk_cache import cached_bytes
from dcgemm.runtime.workers.workspace import Terms, device_bytes, has_room, reserved_bytes
from dcgemm.version import __version__

THIS_PROCESS = "threads"
"""The address and the id of the worker that the caller's own threads make up."""

Inquiry = Literal["gpu", "speed"] | None
"""What a worker is asked about only where it matters, since it is slow to find out."""

_PROCESS = uuid.uuid4().hex
_GPU_SHARE = 0.75  # of all its memory, not of what is free, so that the same call gets the same plan
_GPU_HEADROOM = 256 << 20  # for cuBLAS's workspace and the kernels' code


def require_room(what: str, nbytes: int, remedy: str) -> None:
    """Refuse an array that could not fit in the caller's memory."""
    if nbytes > MEMORY_LIMIT:
        raise InputValueError(f"{what} takes {format_bytes(nbytes)}, more than this process has. {remedy}")


@dataclass(frozen=True)
class GpuInfo:
    """A worker's GPU. It is looked for only if a job may use it, since waking it is slow."""

    kind: Gpu
    uuid: bytes
    memory: int  # in all
    capacity: int  # bytes for all jobs together
    reserved: int  # by other jobs
    host: str
    cores: int  # that could read and write for it, were it the host's only one

    def budget(self, device_memory: int | None, sharers: int) -> int:
        wanted = device_memory or int(_GPU_SHARE * self.memory) // sharers
        return max(min(wanted, self.capacity // sharers), 1)


@dataclass(frozen=True)
class WorkerInfo:
    address: str
    worker_id: str
    version: str
    process: tuple[str, int]
    running: bool  # neither paused nor retiring
    slots: int
    memory_limit: int  # Dask's; 0 for none
    share: int  # its part of the machine's or the cgroup's memory
    reserved: int  # by other jobs
    cached: int  # bytes that operators may keep there between their products
    hardware: Hardware
    gpu: GpuInfo | None = None  # if it was looked for, and there is one
    no_gpu: str = ""  # or why not
    speed: float = 1  # of its slots over their nominal rate, if it was measured

    @property
    def local(self) -> bool:
        """Whether it shares the caller's memory."""
        return self.process == (_PROCESS, os.getpid())

    @property
    def name(self) -> str:
        return "this process" if self.local else f"worker {self.address}"

    @property
    def capacity(self) -> int:
        """The bytes that all jobs together may take."""
        whole = budget_within(self.memory_limit) if self.memory_limit else self.share // 2
        return max(whole - self.cached, whole // 16)

    def budget(self, memory: int | None) -> int:
        if memory is None:
            return self.capacity
        return min(memory, self.capacity) if self.memory_limit else memory

    def suits(self, needs: Needs) -> bool:
        """Say whether it could take part in a stage, once other jobs have left."""
        fits = not self.memory_limit or needs.memory.total <= self.capacity
        fits &= needs.memory.device <= (self.gpu.capacity if self.gpu else 0)
        return self.running and fits and (not needs.hardware or needs.hardware.is_met_by(self.hardware))

    def has_room(self, needs: Needs) -> bool:
        gpu = self.gpu if needs.space else None
        if gpu and not has_room(gpu.reserved, needs.memory.device, gpu.capacity):
            return False
        return has_room(self.reserved, needs.memory.total, self.capacity)

    def terms(self, token: str, needs: Needs) -> Terms:
        return Terms(token, self.worker_id, self.capacity, needs, self.gpu.capacity if self.gpu else 0)


def describe_worker(
    slots: int,
    about: Inquiry = None,
    address: str = THIS_PROCESS,
    worker_id: str = THIS_PROCESS,
    memory_limit: int = 0,
    running: bool = True,
) -> WorkerInfo:
    """Describe a worker of this process. By default it is the caller's own threads."""
    has_machine = address == THIS_PROCESS or address.startswith("inproc")
    gpu, no_gpu = None, ""
    try:
        # dask-cuda gives a worker one thread, whatever the machine has.
        gpu = _describe_gpu(worker_id, slots if has_machine else CPU_COUNT) if about == "gpu" else None
    except NoGpuError as error:
        no_gpu = str(error)
    return WorkerInfo(
        address,
        worker_id,
        __version__,
        (_PROCESS, os.getpid()),
        running,
        slots,
        memory_limit,
        MEMORY_LIMIT if has_machine else MEMORY_LIMIT * min(slots, CPU_COUNT) // CPU_COUNT,
        reserved_bytes(worker_id),
        cached_bytes(worker_id),
        probe_hardware(gpu.kind if gpu else None),
        gpu,
        no_gpu,
        relative_speed(slots) if about == "speed" else 1,
    )


def _describe_gpu(worker_id: str, cores: int) -> GpuInfo:
    found, (reserved, taken) = find_gpu(), device_bytes(worker_id)
    capacity = found.free + taken - _GPU_HEADROOM
    return GpuInfo(found.kind, found.uuid, found.total, capacity, reserved, socket.gethostname(), cores)


@dataclass(frozen=True)
class Workers:
    """The workers that an operation is planned for, and the budgets that the caller has set."""

    infos: Sequence[WorkerInfo]
    memory: int | None
    device_memory: int | None = None
    ask: Callable[[Inquiry], Sequence[WorkerInfo]] | None = None  # None if the plan will not be run

    @property
    def remote(self) -> bool:
        return not all(info.local for info in self.infos)

    @property
    def resources(self) -> Resources:
        """Their cores. One plan serves all workers, so it is made for the one with the least memory."""
        budgets = [info.budget(self.memory) for info in self.infos]
        if self.memory and (sharing := sum(info.local for info in self.infos)):
            budgets.append(self.memory // sharing)  # workers in the caller's process share one budget
        slots, threads = tuple(info.slots for info in self.infos), self.infos[0].address == THIS_PROCESS
        return Resources(slots, min(budgets), self.remote, threads=threads)

    @property
    def gpu_resources(self) -> Resources:
        """The GPUs of those that have one. Workers on one machine share its cores, and perhaps a GPU."""
        infos = [info for info in self.infos if info.gpu]
        gpus = [info.gpu for info in infos if info.gpu]
        per_host, per_gpu = Counter(gpu.host for gpu in gpus), Counter(gpu.uuid for gpu in gpus)
        cores = max(min(gpu.cores // per_host[gpu.host] for gpu in gpus), min(info.slots for info in infos))
        budget = min(gpu.budget(self.device_memory, per_gpu[gpu.uuid]) for gpu in gpus)
        return replace(replace(self, infos=infos).resources, slots=(cores,) * len(gpus), device_memory=budget)

    def with_gpus(self) -> "Workers":
        """Ask them again, now about their GPUs too."""
        return replace(self, infos=self.ask("gpu")) if self.ask else self

    def speed(self) -> float:
        """Measure their slots against the nominal rate."""
        infos = self.ask("speed") if self.ask else self.infos
        return sum(info.speed * info.slots for info in infos) / sum(info.slots for info in infos)

    def able_to_use(self, resident: bool) -> "Workers":
        """Give the caller's own threads instead, if the work needs its memory and these do not share it."""
        if resident and self.remote:
            return replace(self, infos=[describe_worker(CPU_COUNT)], ask=None)
        return self

    def given(self, memory: int) -> "Workers":
        """Suppose that each had this budget, whatever its memory limit."""

        def unlimited(infos: Sequence[WorkerInfo]) -> list[WorkerInfo]:
            return [replace(info, memory_limit=0) for info in infos]

        ask = self.ask
        return Workers(
            unlimited(self.infos), memory, self.device_memory, ask and (lambda about: unlimited(ask(about)))
        )
