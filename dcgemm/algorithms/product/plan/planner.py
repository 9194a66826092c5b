"""The one planner, and the plan that it makes."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from dask.utils import format_bytes, format_time

from dcgemm.algorithms.product.plan.assignment import Assignment, assign
from dcgemm.algorithms.product.plan.cost import Cost, cost
from dcgemm.algorithms.product.plan.extents import output_chunks
from dcgemm.algorithms.product.plan.search import Search
from dcgemm.algorithms.product.plan.tiling import Tiling, count, divide
from dcgemm.algorithms.product.plan.traffic import least_read
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import DeviceModel, KernelModel, Side
from dcgemm.core.diagonal import on_diagonal, transposed
from dcgemm.core.display import PrintedPlan
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError
from dcgemm.runtime.memory import Footprint, budget_error

_MOST_SIMULATED = 20_000  # shares; with more, the last wave hardly matters and the closed form stands in
_NOTHING_FITS = "even the smallest blocks do not fit"


@dataclass(frozen=True, repr=False)
class ProductPlan(PrintedPlan):
    """How a job will run. It prints for people, and `to_dict()` is JSON. The fields are not public."""

    problem: Problem
    out: Layout
    kernel: KernelModel
    resources: Resources
    tiling: Tiling
    memory: Footprint
    cost: Cost
    held: int  # bytes of a result that is kept in the worker's own process

    def assignments(self) -> Iterator[Assignment]:
        problem = self.problem
        return assign(
            problem.shape,
            problem.depth,
            self.tiling,
            self.cost.share_steps,
            self.resources.slots,
            problem.computed,
        )

    def combine_regions(self, patch: Region) -> Iterator[Region]:
        """What a patch writes, which for a Hermitian product includes its mirror image."""
        for region in itertools.product(*map(divide, patch, self.tiling.combine_extent(self.out.unit))):
            yield region
            if self.problem.hermitian and not on_diagonal(patch):
                yield transposed(region)

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def blocks(self) -> int:
        return self.cost.blocks

    @property
    def sums(self) -> str:
        """What a partial sum's range stands for. Those of two kinds do not add up."""
        return "K"

    def portion(self, span: range) -> Fraction:
        """How much of an element's work a partial sum with this range holds."""
        return Fraction(max(len(span), 1), max(self.problem.depth, 1))

    @property
    def device(self) -> str:
        return "cuda" if isinstance(self.kernel, DeviceModel) else "cpu"

    @property
    def slots(self) -> int:
        return sum(self.resources.slots) if self.device == "cpu" else len(self.resources.slots)

    @property
    def patches(self) -> int:
        return count(self.problem, self.tiling.patch)

    @property
    def seconds(self) -> float:
        """Simulated: the assignment, played out at the cost model's pace."""
        if self.cost.shares > _MOST_SIMULATED:
            return self.cost.seconds()
        return self.cost.seconds(max((turn.stop for turn in self.assignments()), default=0))

    def to_dict(self) -> dict[str, Any]:
        *batch, m, n = self.problem.shape
        seconds = self.seconds
        return {
            "batch": batch,
            "m": m,
            "n": n,
            "k": self.problem.depth,
            "dtype": self.problem.dtype.name,
            "flops": self.problem.flops,
            "device": self.device,
            "kernel": self.kernel.name,
            "tile": list(self.kernel.tile),
            "workers": len(self.resources.slots),
            "slots": self.slots,
            "patch": list(self.tiling.patch),
            "patches": self.patches,
            "block": list(map(min, self.tiling.block, self.tiling.patch)),
            "blocks": self.cost.blocks,
            "block_depth": self.tiling.depth,
            "splits": self.tiling.splits,
            "tasks": self.cost.tasks,
            "memory": self.resources.memory + self.held,
            "peak_memory": self.memory.total + self.held,
            "device_memory": self.resources.device_memory,
            "peak_device_memory": self.memory.device,
            "bytes_read": self.cost.bytes_read,
            "bytes_read_bound": least_read(self.problem, self.resources.buffer_memory),
            "bytes_written": self.cost.bytes_written,
            "occupancy": min(1.0, self.cost.work / (self.slots * seconds)) if seconds else 0.0,
            "seconds": seconds,
        }

    def _rows(self) -> dict[str, object]:
        d = self.to_dict()
        axes = "batch × " * len(d["batch"]) + "M × N × K"
        split = f", K split {d['splits']} ways" if d["splits"] > 1 else ""
        bound = d["bytes_read_bound"]
        excess = f", {d['bytes_read'] / bound:.2f}× the lower bound of {format_bytes(bound)}" if bound else ""
        rate = f"{self.kernel.flop_rate / 1e9:.0f} GFLOP/s"
        return {
            "product": f"{_by(*self.problem.shape, d['k'])} ({axes}), {d['dtype']}",
            "kernel": f"{d['kernel']}, tiles of {_by(*d['tile'])}",
            "workers": f"{d['workers']:,}, with {d['slots']:,} slots in all",
            "patches": f"{d['patches']:,} of {_by(*d['patch'])}",
            "blocks": f"{d['blocks']:,} of {_by(*d['block'])}, {d['block_depth']:,} deep{split}",
            "tasks": f"{d['tasks']:,}",
            "peak memory": f"{format_bytes(d['peak_memory'])} per worker, of {format_bytes(d['memory'])}",
            "on the GPU": self.resources.device_memory
            and f"{format_bytes(d['peak_device_memory'])}, of {format_bytes(d['device_memory'])}",
            "read": format_bytes(d["bytes_read"]) + excess,
            "written": format_bytes(d["bytes_written"]),
            "occupancy": f"{d['occupancy']:.0%} (simulated)",
            "time": f"{format_time(d['seconds'])} (simulated, at {rate} a slot)",
        }


def _by(*extents: int) -> str:
    return " × ".join(f"{extent:,}" for extent in extents)


def make_plan(
    problem: Problem, out: Layout, kernel: KernelModel, resources: Resources, held: int = 0
) -> ProductPlan:
    """Plan within both budgets of `resources`. The result takes `held` bytes of the first."""
    budget, resources = resources.memory, replace(resources, memory=max(resources.memory - held, 1))
    if not math.prod(problem.shape):
        ones = (1,) * len(problem.shape)
        nothing = (
            Tiling(ones, ones, ones, 1, 1, 1, Side.A, 1, 1),
            Footprint(0, 0, 0),
            Cost(),
        )
        return ProductPlan(problem, out, kernel, resources, *nothing, held)
    cause = _largest_need(problem, out, held)
    if problem.hermitian:  # the mirror image of whole units must be whole units
        side = math.lcm(*out.unit[-2:])
        if side > 4 * max(out.unit[-2:]):
            cause = f"out's oblong chunks are mirrored in squares of {side:,} (use square chunks)"
        out = replace(out, unit=(*out.unit[:-2], side, side))
    search = Search(problem, out, kernel, resources)
    least = search.footprint(search.smallest())
    if least.total > resources.memory:
        raise budget_error(budget, least.total + held, cause)
    if least.device > resources.device_memory:
        raise budget_error(resources.device_memory, least.device, _NOTHING_FITS, "device_memory")
    tiling = search.best()
    memory = search.footprint(tiling)
    return ProductPlan(
        problem,
        out,
        kernel,
        resources,
        tiling,
        memory,
        cost(problem, out, kernel, resources, tiling, memory.total),
        held,
    )


def plan_with_chunks(
    problem: Problem, out: Callable[[Shape], Layout], kernel: KernelModel, resources: Resources, held: int = 0
) -> tuple[ProductPlan, Shape]:
    """A plan, and the chunks that it proposes for the output. `out` says what would come of a proposal."""
    room = min(resources.memory - held, resources.buffer_memory)
    chunks = output_chunks(problem, room, large=isinstance(kernel, DeviceModel))
    try:
        return make_plan(problem, out(chunks), kernel, resources, held), chunks
    except InputValueError:
        chunks = output_chunks(problem, 0)  # the smallest, so that a refusal names the true least budget
    return make_plan(problem, out(chunks), kernel, resources, held), chunks


def _largest_need(problem: Problem, out: Layout, held: int) -> str:
    layouts = {"a": problem.a, "b": problem.b} if problem.depth else {}
    needs = [(held, f"the result takes {format_bytes(held)} in memory (give `out` to store it instead)")]
    for name, layout in (layouts | {"c": problem.c, "out": out}).items():
        if layout:
            chunk = format_bytes(layout.unit_bytes)
            needs.append((layout.scratch, f"{name} is stored in units of {chunk}, which are handled whole"))
    size, cause = max(needs)
    return cause if size > 1 << 20 else _NOTHING_FITS
