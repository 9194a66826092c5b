"""The cores and memory that a plan is made for."""

import math
from dataclasses import dataclass

# Dask spills once its values reach 60% of a worker's limit, or the whole process 70%.
_VALUES_SHARE, _PROCESS_SHARE = 0.55, 0.68
_IDLE_WORKER = 200 << 20  # with Numba and Zarr loaded


def budget_within(limit: int) -> int:
    """Count the bytes that a worker with this memory limit can give to jobs without spilling."""
    return int(max(min(_VALUES_SHARE * limit, _PROCESS_SHARE * limit - _IDLE_WORKER), 0.15 * limit))


def limit_for(budget: int) -> int:
    """Find a memory limit with which a worker can give a job this budget."""
    return math.ceil(max(budget / _VALUES_SHARE, (budget + _IDLE_WORKER) / _PROCESS_SHARE)) + 1


@dataclass(frozen=True)
class Resources:
    """The workers that a plan is made for."""

    slots: tuple[int, ...]  # of each worker; beside a GPU, the cores that read and write for it
    memory: int  # bytes that the job may use on every one of them
    remote: bool = False  # other processes than the caller's, which may come and go
    device_memory: int = 0  # likewise on each one's GPU; 0 if the job runs on their cores
    threads: bool = False  # the one worker is the caller's own threads, which need no scheduler

    @property
    def buffer_memory(self) -> int:
        """The budget of the memory in which pads and partial sums lie."""
        return self.device_memory or self.memory
