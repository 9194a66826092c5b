"""Says what limits a job, from the sums of its workers' meters."""

from collections import Counter
from typing import NamedTuple

_FULL = 0.7  # of the slots' time in products, at which little else is left to gain
_ON_A_CORE = 0.7  # of a task's time, below which its waiting matters


class Limit(NamedTuple):
    cause: str  # "arithmetic", "storage" or "scheduler"
    sentence: str


def streams(totals: Counter[str]) -> list[str]:
    return [key.removeprefix("running ") for key in totals if key.startswith("running ")]


def occupancy(totals: Counter[str]) -> float:
    """`slots` is their time, as `clock` is the workers'."""
    if totals["device"]:
        return min(1.0, totals["device"] / max(totals["clock"], 1))
    return min(1.0, sum(totals[stream] for stream in streams(totals)) / max(totals["slots"], 1))


def find_limit(totals: Counter[str]) -> Limit | None:
    if not totals["clock"]:
        return None
    on_gpu = bool(totals["device"])
    # A slot without a product waits for storage if any task is at work on it, and else for a task.
    computing = occupancy(totals) if on_gpu else min(1.0, totals["computing"] / totals["slots"])
    moving = min(1 - computing, totals["moving"] / totals["clock"])
    idle = 1 - computing - moving

    multiplying = totals["product"] if totals["computing"] else 0
    carrying = sum(totals[stream] for stream in streams(totals)) - multiplying
    carrying_wall = sum(totals[f"running {stream}"] for stream in streams(totals)) - totals["computing"]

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
    return Limit(cause, f"Limited by {'the ' * (cause == 'scheduler')}{cause}: {seen}; {remedy}.")
