"""What happened in a run."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes, format_time

from dcgemm.core.display import html_table
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.events import (
    Counted,
    Event,
    Resumed,
    StageBegan,
    StageEnded,
    TaskEnded,
    WorkerJoined,
    WorkerLeft,
)

_ADDED = (
    "flops bytes_read bytes_written blocks blocks_resumed tasks absent_chunks pad_seconds product_seconds "
    "combine_seconds flops_resumed device_seconds fallback_blocks"
)


@dataclass(frozen=True)
class Report:
    """See docs/reference.md for each field."""

    seconds: float
    flops: int
    bytes_read: int
    bytes_written: int
    blocks: int
    blocks_resumed: int
    tasks: int
    absent_chunks: int
    workers: int
    occupancy: float
    pad_seconds: float
    product_seconds: float
    combine_seconds: float
    flops_resumed: int
    without_checksums: tuple[str, ...]
    verification: dict[str, Any] | None
    device: str | None
    device_seconds: float
    fallback_blocks: int
    kernel: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"without_checksums": list(self.without_checksums)}

    def __str__(self) -> str:
        pace = f"{format_time(self.seconds)}, {self._speed()}, occupancy {self._occupancy()}"
        moved = f"read {format_bytes(self.bytes_read)}, wrote {format_bytes(self.bytes_written)}"
        return "; ".join([pace, moved, *self._remarks()])

    def _repr_html_(self) -> str:
        streams = {"pad": self.pad_seconds, "product": self.product_seconds, "combine": self.combine_seconds}
        rows = {
            "time": format_time(self.seconds),
            "speed": self._speed(),
            "occupancy": self._occupancy(),
            "on cores": ", ".join(f"{name} {format_time(spent)}" for name, spent in streams.items() if spent),
            "read": format_bytes(self.bytes_read),
            "written": format_bytes(self.bytes_written),
            "work": f"blocks {self.blocks:,}, tasks {self.tasks:,}, workers {self.workers:,}",
            "remarks": "; ".join(self._remarks()),
        }
        return html_table("dcgemm report", rows)

    def _speed(self) -> str:
        if self.flops:
            return f"{(self.flops - self.flops_resumed) / self.seconds / 1e9:,.1f} GFLOP/s"
        return f"{self.bytes_written / self.seconds / 1e9:,.2f} GB/s"

    def _occupancy(self) -> str:
        return f"{self.occupancy:.0%}{' on the GPU' * (self.device == 'cuda')}"

    def _remarks(self) -> list[str]:
        parts = [self.kernel] if self.kernel else []
        if self.fallback_blocks:
            parts.append(f"{self.fallback_blocks:,} products of blocks fell back to a slower kernel")
        if self.blocks_resumed:
            done = self.flops_resumed / self.flops if self.flops else self.blocks_resumed / self.blocks
            parts.append(f"{done:.0%} was done already")
        if self.absent_chunks:
            parts.append(f"{self.absent_chunks:,} absent chunks read as fill values")
        if self.without_checksums:
            parts.append(f"no checksums in {', '.join(self.without_checksums)}")
        if self.verification:
            parts.append("verified")
        return parts


def combined(reports: Sequence[Report], seconds: float) -> Report:
    """Add up the reports of a job's steps. What cannot be added is that of the largest."""
    main = max(reports, key=lambda report: report.flops, default=None)
    found: dict[str, Any] = {
        name: sum(getattr(report, name) for report in reports) for name in _ADDED.split()
    }
    found |= {name: getattr(main, name, None) for name in ("verification", "device", "kernel")}
    busy = sum(report.occupancy * report.seconds for report in reports)
    return Report(
        **found,
        seconds=seconds,
        workers=max((report.workers for report in reports), default=0),
        occupancy=busy / seconds,
        without_checksums=tuple({name: 0 for report in reports for name in report.without_checksums}),
    )


class Tally:
    """Listens to one operation, and sums it up."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._counts: Counter[str] = Counter()
        self._slots: dict[str, int] = {}
        self._resumed = Resumed(0, 0)
        self._present: set[str] = set()
        self._planned = False
        self._slot_seconds, self._worker_seconds, self._counted_until = 0.0, 0.0, started

    def __call__(self, event: Event) -> None:
        match event:
            case Resumed():
                self._resumed = event
            case TaskEnded():
                self._counts["tasks"] += 1
            case Counted(counts):
                self._counts.update(counts)
            case StageBegan(planned=planned):
                self._planned = planned
            case StageEnded():
                self._count_slots()
                self._present.clear()
            case WorkerJoined(worker, slots):
                self._count_slots()
                self._slots[worker] = slots
                self._present |= {worker} if self._planned else set()  # checks are not counted
            case WorkerLeft(worker):
                self._count_slots()
                self._present.discard(worker)

    def report(
        self, plan: Plan, without_checksums: tuple[str, ...], verification: dict[str, Any] | None
    ) -> Report:
        self._count_slots()
        counts = self._counts
        pad, product, combine, device = (
            counts[name] / 1e9 for name in ("pad", "product", "combine", "device")
        )
        busy, offered = pad + product + combine, self._slot_seconds
        if plan.device == "cuda":
            busy, offered = device, self._worker_seconds
        return Report(
            time.perf_counter() - self._started,
            plan.flops,
            counts["bytes_read"],
            counts["bytes_written"],
            plan.blocks,
            math.ceil(plan.blocks * self._resumed.share),
            counts["tasks"],
            counts["absent_chunks"],
            len(self._slots),
            # Pads and combines may find cores beside the slots.
            min(1.0, busy / offered) if offered else 0.0,
            pad,
            product,
            combine,
            self._resumed.flops,
            without_checksums,
            verification,
            plan.device if self._slots else None,
            device,
            counts["fallbacks"],
            plan.kernel_name if self._slots else None,
        )

    def _count_slots(self) -> None:
        now = time.perf_counter()
        self._slot_seconds += (now - self._counted_until) * sum(
            self._slots[worker] for worker in self._present
        )
        self._worker_seconds += (now - self._counted_until) * len(self._present)
        self._counted_until = now
