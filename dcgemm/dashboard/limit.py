"""Says what limits a job, from the sums of its workers' meters."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dcgemm.dashboard.workers import Worker

_FULL = 0.7  # of the slots' time in products, at which little else is left to gain
_ON_A_CORE = 0.7  # of a task's time, below which its waiting matters
_LONG_LOADING = 0.5e9  # nanoseconds; kernels load from their cache in less
_LEAST_WALL, _LEAST_TASKS = 0.02e9, 4  # of a worker, from which its pace can be told

_HELD_UP = {
    "workers": ("workers", "none is there and in working order", "start some, or see their logs"),
    "silence": ("workers", "none has been heard from for some seconds", "they may be frozen or overloaded"),
    "memory": ("another job", "it has the workers' memory", "this one starts when that is free"),
    "compiling": ("compiling", "the kernels are being built", "that happens once, and takes some seconds"),
}


class Limit(NamedTuple):
    cause: str  # "arithmetic", "storage", "scheduler", "compiling", "workers" or "another job"
    sentence: str


def streams(totals: Counter[str]) -> list[str]:
    return [key.removeprefix("running ") for key in totals if key.startswith("running ")]


def occupancy(totals: Counter[str]) -> float:
    """`slots` is their time, as `clock` is the workers'."""
    if totals["device"]:
        return min(1.0, totals["device"] / max(totals["clock"], 1))
    return min(1.0, sum(totals[stream] for stream in streams(totals)) / max(totals["slots"], 1))


def held_up(by: str) -> Limit:
    """Say why nothing is being computed."""
    return _limit(*_HELD_UP[by])


def slow_worker(workers: Sequence["Worker"]) -> Iterator[str]:
    """Name the slowest worker, if its tasks take over twice as long as those of the others."""
    paces = {x: x.totals["amount"] / wall for x in workers if (wall := _wall(x.totals)) > _LEAST_WALL}
    slowest = min(paces, key=paces.__getitem__, default=None)
    others = [pace for x, pace in paces.items() if x is not slowest and x.totals["advances"] >= _LEAST_TASKS]
    if slowest and others and (share := paces[slowest] / statistics.median(others)) < 0.5:
        yield (
            f"Worker {slowest.number} ({slowest.address}) works at {share:.0%} of the others' pace. "
            "See what else runs there, and how it reaches the store."
        )


def _wall(totals: Counter[str]) -> int:
    return sum(totals[f"running {stream}"] for stream in streams(totals))


def find_limit(totals: Counter[str]) -> Limit | None:
    if totals["loading"] > max(totals["clock"], _LONG_LOADING):
        return _limit(
            "compiling", "it took longer than the work", "later runs find the kernels in Numba's cache"
        )
    if not totals["clock"]:
        return None
    if 2 * totals["shared"] > totals["clock"] and occupancy(totals) < _ON_A_CORE:
        seen = f"it shares the workers {min(1, totals['shared'] / totals['clock']):.0%} of the time"
        return _limit("another job", seen, "run one after the other, or add workers")
    on_gpu = bool(totals["device"])
    # A slot without a product waits for storage if any task is at work on it, and else for a task.
    computing = occupancy(totals) if on_gpu else min(1.0, totals["computing"] / totals["slots"])
    moving = min(1 - computing, totals["moving"] / totals["clock"])
    idle = 1 - computing - moving

    multiplying = totals["product"] - totals["streaming"] if totals["computing"] else 0
    carrying = sum(totals[stream] for stream in streams(totals)) - multiplying
    carrying_wall = _wall(totals) - totals["computing"]

    if on_gpu and computing >= _FULL:
        return _limit("arithmetic", f"the GPUs are busy {computing:.0%} of the time", "add GPUs")
    if computing >= _FULL and multiplying >= carrying:
        if occupancy(totals) < _ON_A_CORE * computing:
            seen = f"each slot gets only {occupancy(totals):.0%} of a core"
            return _limit("arithmetic", seen, "stop what else runs there, or use fewer threads")
        seen = f"products fill the slots {computing:.0%} of the time"
        return _limit("arithmetic", seen, "only more cores, or a GPU, would make it much faster")
    if computing < _FULL and idle > moving:
        seen = f"slots wait for tasks {idle:.0%} of the time"
        return _limit("scheduler", seen, "give it more memory, for larger tasks, or fewer threads")
    if occupancy(totals) < _ON_A_CORE and carrying < _ON_A_CORE * carrying_wall:
        seen = f"tasks that read and write wait {1 - carrying / carrying_wall:.0%} of their time"
        return _limit("storage", seen, "use a faster store or larger chunks, or give it more memory")
    seen = f"reading, decoding and writing take {carrying / max(carrying + multiplying, 1):.0%} of the work"
    return _limit("storage", seen, "use a lighter codec or larger chunks, or more cores")


def _limit(cause: str, seen: str, remedy: str) -> Limit:
    return Limit(
        cause, f"Limited by {'the ' * (cause in ('scheduler', 'workers'))}{cause}: {seen}; {remedy}."
    )
