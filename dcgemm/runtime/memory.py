"""The one account of a worker's memory, which every planner and stage uses."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from dask.utils import format_bytes

from dcgemm.core.layout import Layout
from dcgemm.core.region import ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError, OverBudgetError

# What no buffer accounts for: Python objects, thread stacks, Dask's logs, the ends of pages.
_RESERVE, _RESERVE_SHARE = 6 << 20, 0.02


_MIB = 1 << 20
_HINTS_FOLLOWED, _MOST_TRIES = 6, 36  # in the search for the least budget, which then doubles
NOTHING_FITS = "even the smallest blocks do not fit"


@dataclass(frozen=True)
class Footprint:
    """The bytes that a stage takes on one worker."""

    window: int  # pads and partial sums of the tasks that may be submitted at once
    running: int  # new partial sums, which running products write beside the old
    scratch: int  # of readers and writers, and of a scheduler in the same process
    device: int = 0  # all that is taken on a GPU, where the buffers then lie

    @property
    def buffers(self) -> int:
        return self.window + self.running

    @property
    def total(self) -> int:
        """The bytes of host memory."""
        counted = self.scratch + (0 if self.device else self.buffers)
        return _RESERVE + math.ceil(counted * (1 + _RESERVE_SHARE))

    def fits(self, resources: Resources) -> bool:
        return self.total <= resources.memory and self.device <= resources.device_memory


def peak_memory(tasks: int, scratch: int, held: int = 0) -> int:
    """Count the bytes that `tasks` take at once with `scratch` bytes each, beside `held` bytes."""
    return Footprint(0, 0, tasks * scratch).total + held


def scratch_allowed(memory: int, tasks: int) -> int:
    """Find the most scratch that each of `tasks` can have in `memory` bytes. It may be negative."""
    return math.floor((memory - _RESERVE - 1) / (1 + _RESERVE_SHARE)) // tasks


def tasks_allowed(memory: int, scratch: int, slots: int) -> int:
    """Find how many tasks, of `scratch` bytes each, fit in `memory` bytes and in the slots."""
    return bisect.bisect(range(1, slots + 1), memory, key=lambda tasks: peak_memory(tasks, scratch))


def largest_need(layouts: Mapping[str, Layout | None], held: int) -> str:
    """Say what takes most of a budget that is too small: an array's chunks, or a result in memory."""
    needs = [(held, f"the result takes {format_bytes(held)} in memory (give `out` to store it instead)")]
    for name, layout in layouts.items():
        if layout and not layout.exact and all(layout.shape):
            unit = format_bytes(layout.unit_bytes)
            needs.append((layout.scratch, f"{name} is stored in units of {unit}, which are handled whole"))
    size, cause = max(needs)
    return cause if size > _MIB else NOTHING_FITS


@contextlib.contextmanager
def naming_least_budget(attempt: Callable[[int], object]) -> Iterator[None]:
    """See to it that a refusal in this block names a budget with which `attempt` succeeds.

    A planner knows only its own needs, and those may themselves depend on the budget.
    """
    try:
        yield
    except OverBudgetError as error:
        if error.option != "memory":
            raise
        raise OverBudgetError(error.budget, _least_budget(error, attempt), error.cause) from None


def _least_budget(error: OverBudgetError, attempt: Callable[[int], object]) -> int:
    def refusal(mib: int) -> OverBudgetError | None:
        try:
            attempt(mib * _MIB)
        except OverBudgetError as again:
            if again.option == "memory":
                return again
        return None

    failed, latest = error.budget // _MIB, error
    for tries in range(_MOST_TRIES):
        hint = ceil_div(latest.least, _MIB) if tries < _HINTS_FOLLOWED else 0
        trial = hint if hint > failed else 2 * failed + 1
        if again := refusal(trial):
            failed, latest = trial, again
            continue
        between = range(trial if trial == hint else failed + 1, trial)
        return (between.start + bisect.bisect(between, False, key=lambda mib: not refusal(mib))) * _MIB
    raise InputValueError(f"no memory budget is enough: {error.cause}") from None
