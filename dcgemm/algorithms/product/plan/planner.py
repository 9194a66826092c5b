"""A product's plan, and the function that makes one."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from dask.utils import format_bytes, format_time

from dcgemm.algorithms.product.plan.advice import alternatives
from dcgemm.algorithms.product.plan.assignment import Assignment, assign
from dcgemm.algorithms.product.plan.cost import Cost, cost
from dcgemm.algorithms.product.plan.memory import PRODUCTS_QUEUED, STEPS_IN_FLIGHT, chains
from dcgemm.algorithms.product.plan.search import Search
from dcgemm.algorithms.product.plan.tiling import Tiling, count, divide, pieces
from dcgemm.algorithms.product.plan.traffic import least_read, result_writes
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import DeviceModel, KernelModel, Side
from dcgemm.backends.protocol import Backend
from dcgemm.backends.registry import Requirement
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError, OverBudgetError
from dcgemm.runtime.memory import NOTHING_FITS, Footprint, largest_need
from dcgemm.runtime.plan import BlockGrid, Plan, by
from dcgemm.runtime.stage import Needs

_WORTH_SAYING = 1.15
_STREAMED_GROWTH = 8  # of a thin result's chunks: more would leave a cluster too few to share out
_MOST_SIMULATED = 20_000  # shares; with more, the last wave hardly matters and the closed form stands in


@dataclass(frozen=True, repr=False)
class ProductPlan(Plan):
    """How a dense product will run."""

    problem: Problem
    out: Layout
    backend: Backend[Any, Any]
    resources: Resources
    tiling: Tiling
    memory: Footprint
    cost: Cost
    held: int  # bytes of a result that is kept in the worker's own process
    chunks: Shape
    strip: int  # the columns of a patch that are computed together
    chains: int  # the partial sums of such a strip
    hardware: Requirement | None = field(default=None, kw_only=True)
    speed: float = field(default=1, kw_only=True)  # of the workers' cores over the nominal one

    @property
    def kernel(self) -> KernelModel:
        return self.backend.model

    @property
    def kernel_name(self) -> str:
        return self.kernel.name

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
        """Yield what each of a patch's combines writes."""
        for region in itertools.product(*map(divide, patch, self.tiling.combine_extent(self.out.unit))):
            yield from self.problem.structure.filled(region, patch)

    @property
    def needs(self) -> Needs:
        """What its stage takes of each worker."""
        space, contexts = self.backend.space, {"pad": self.tiling.readers, "combine": self.tiling.writers}
        if space or self.kernel.streamed is not None:
            contexts["product"] = PRODUCTS_QUEUED if space else max(self.resources.slots)
        return Needs(
            self.memory,
            contexts,
            in_hand=2 * STEPS_IN_FLIGHT,
            products=STEPS_IN_FLIGHT * self.chains,
            # Dask asks for no more threads than tasks.
            demand=math.ceil(2 * self.cost.work) + self.cost.shares if self.resources.remote else 0,
            hardware=self.hardware,
            space=space,
        )

    def grid(self) -> BlockGrid:
        problem, tiling = self.problem, self.tiling

        def blocks(axis: int) -> Iterator[range]:
            for side in divide(range(problem.shape[axis]), tiling.patch[axis]):
                yield from (block for _, block in tiling.blocks_along(axis, side, problem.shape[axis]))

        counts = tuple(map(pieces, problem.shape, tiling.patch, tiling.pad, tiling.block))
        return BlockGrid(
            problem.shape, counts, blocks, problem.depth, problem.structure.filled, problem.computed
        )

    def advice(self) -> list[str]:
        sentences = []
        for change, problem, resources in alternatives(self.problem, self.resources):
            with contextlib.suppress(InputValueError):  # the budget is too small for it
                other = _plan(problem, self.out, self.chunks, self.backend, resources, 0).cost
                gains = {
                    "read {:.1f}× less": self.cost.bytes_read / max(other.bytes_read, 1),
                    "run {:.1f}× as fast": self.cost.seconds() / (other.seconds() or 1),
                }
                if said := [text.format(gain) for text, gain in gains.items() if gain > _WORTH_SAYING]:
                    sentences.append(f"With {change} it would {' and '.join(said)}, by the plan.")
        return sentences

    @property
    def amount(self) -> tuple[int, str]:
        return (self.flops, "FLOP") if self.problem.depth else (math.prod(self.problem.shape), "element")

    @property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def blocks(self) -> int:
        return self.cost.blocks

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
        fitted = self.cost.at_speed(self.speed)
        if fitted.shares > _MOST_SIMULATED:
            return fitted.seconds()
        return fitted.seconds(max((turn.stop for turn in self.assignments()), default=0))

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
            "occupancy": min(1.0, self.cost.at_speed(self.speed).work / (self.slots * seconds))
            if seconds
            else 0.0,
            "seconds": seconds,
        }

    def _rows(self) -> dict[str, object]:
        d = self.to_dict()
        axes = "batch × " * len(d["batch"]) + "M × N × K"
        split = f", K split {d['splits']} ways" if d["splits"] > 1 else ""
        bound = d["bytes_read_bound"]
        excess = f", {d['bytes_read'] / bound:.2f}× the lower bound of {format_bytes(bound)}" if bound else ""
        rate = f"{self.speed * self.kernel.flop_rate / 1e9:.0f} GFLOP/s"
        return {
            "product": f"{by(*self.problem.shape, d['k'])} ({axes}), {d['dtype']}",
            "kernel": f"{d['kernel']}, tiles of {by(*d['tile'])}",
            "workers": f"{d['workers']:,}, with {d['slots']:,} slots in all",
            "patches": f"{d['patches']:,} of {by(*d['patch'])}",
            "blocks": f"{d['blocks']:,} of {by(*d['block'])}, {d['block_depth']:,} deep{split}",
            "tasks": f"{d['tasks']:,}",
            "peak memory": f"{format_bytes(d['peak_memory'])} per worker, of {format_bytes(d['memory'])}",
            "on the GPU": self.resources.device_memory
            and f"{format_bytes(d['peak_device_memory'])}, of {format_bytes(d['device_memory'])}",
            "read": format_bytes(d["bytes_read"]) + excess,
            "written": format_bytes(d["bytes_written"]),
            "occupancy": f"{d['occupancy']:.0%} (simulated)",
            "time": f"{format_time(d['seconds'])} (simulated, at {rate} a slot)",
        }


def plan_product(
    problem: Problem,
    out: Callable[[Shape], Layout],
    backend: Backend[Any, Any],
    resources: Resources,
    held: int = 0,
) -> ProductPlan:
    """Plan within both budgets of `resources`. The result takes `held` bytes of the first.

    `out` gives the output's layout if these chunks are proposed for it.
    """

    to_chunk = problem
    if (side := backend.model.streamed) is not None:
        # Chunks are sized for their pads. With none, tiny ones would only make many files to write.
        steps = min(problem.operand(side).unit[-1], problem.depth)
        to_chunk = replace(problem, depth=ceil_div(steps, _STREAMED_GROWTH))

    def planned(room: int, large: bool) -> ProductPlan:
        chunks = problem.epilogue.chunks(to_chunk, room, large)
        return _plan(problem, problem.epilogue.product_layout(out(chunks)), chunks, backend, resources, held)

    try:
        return planned(
            min(resources.memory - held, resources.buffer_memory), isinstance(backend.model, DeviceModel)
        )
    except InputValueError:
        return planned(0, False)  # the smallest chunks, so that a refusal names the true least budget


def _plan(
    problem: Problem, out: Layout, chunks: Shape, backend: Backend[Any, Any], resources: Resources, held: int
) -> ProductPlan:
    budget, resources = resources.memory, replace(resources, memory=max(resources.memory - held, 1))
    if not math.prod(problem.shape):
        ones = (1,) * len(problem.shape)
        nothing = Tiling(ones, ones, ones, 1, 1, 1, Side.A, 1, 1), Footprint(0, 0, 0), Cost()
        return ProductPlan(problem, out, backend, resources, *nothing, held, chunks, 1, 1)

    factors = {
        problem.names[side]: problem.operand(side) for side in problem.structure.sides if problem.depth
    }
    cause = largest_need(factors | {"c": problem.c, "out": out}, held)
    unit = problem.structure.granule(out.unit)  # what whole units fill must be whole units
    if unit[-1] > 4 * max(out.unit[-2:]):
        cause = f"out's oblong chunks are mirrored in squares of {unit[-1]:,} (use square chunks)"
    out = replace(out, unit=unit)
    best, memory = _searched(problem, out, backend.model, resources)
    if memory.total > resources.memory:
        raise OverBudgetError(budget, memory.total + held, cause)
    if memory.device > resources.device_memory:
        raise OverBudgetError(resources.device_memory, memory.device, NOTHING_FITS, "device_memory")

    # The search's patch may be a strip of a write unit. A share takes the whole unit, which has one writer.
    *outer, strip = best.patch
    columns = max(strip, min(unit[-1], problem.shape[-1]))
    assert out.exact or columns % unit[-1] == 0 or columns >= problem.shape[-1]
    tiling = replace(best, patch=(*outer, columns))
    costs = replace(
        cost(problem, out, backend.model, resources, best, memory.total),
        bytes_written=round(result_writes(problem, out, tiling).nbytes),
    )
    strip = strip if columns == strip else strip - strip % best.pad[-1]
    return ProductPlan(
        problem, out, backend, resources, tiling, memory, costs, held, chunks, strip, chains(best)
    )


@functools.lru_cache(256)  # a job plans each step before it runs any, and again when it comes to it
def _searched(
    problem: Problem, out: Layout, kernel: KernelModel, resources: Resources
) -> tuple[Tiling, Footprint]:
    """Give the best tiling with its footprint, or the smallest if even that does not fit."""
    search = Search(problem, out, kernel, resources)
    tiling = search.smallest()
    if search.footprint(tiling).fits(resources):
        tiling = search.best()
    return tiling, search.footprint(tiling)
