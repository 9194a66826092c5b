"""The one account of a worker's memory, which every planner and stage uses."""

import math
from dataclasses import dataclass

from dask.utils import format_bytes

from dcgemm.core.region import ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError

# What no buffer accounts for: Python objects, thread stacks, Dask's logs, the ends of pages.
_RESERVE, _RESERVE_SHARE = 6 << 20, 0.02


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    window: int  # pads and partial sums of the tasks that may be submitted at once
    running: int  # new partial sums, which running products write beside the old
    scratch: int  # of readers and writers, and of a scheduler in the same process
    device: int = 0  # all that is taken on a GPU, where the buffers then lie

    @property
    def buffers(self) -> int:
        return self.window + self.running

    @property
    def total(self) -> int:
        """On the host."""
        counted = self.scratch + (0 if self.device else self.buffers)
        return _RESERVE + math.ceil(counted * (1 + _RESERVE_SHARE))

    def fits(self, resources: Resources) -> bool:
        return self.total <= resources.memory and self.device <= resources.device_memory


def budget_error(budget: int, least: int, cause: str, option: str = "memory") -> InputValueError:
    return InputValueError(
        f"a {option.replace('_', ' ')} budget of {format_bytes(budget)} is too small: {cause}. The least "
        f'that works is {option}="{ceil_div(least, 1 << 20)}MiB", if each worker has that much to give'
    )
