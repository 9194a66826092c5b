"""What holds for every plan. The builder's instructions are replayed on regions, with no cluster or data."""

import functools
import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dcgemm.algorithms.product.epilogues.scale import Scale
from dcgemm.algorithms.product.folds import Fold, Folds
from dcgemm.algorithms.product.graph import ProductBuilder
from dcgemm.algorithms.product.plan.assignment import assign
from dcgemm.algorithms.product.plan.extents import output_chunks
from dcgemm.algorithms.product.plan.tiling import Tiling
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.spec import Factor, ProductSpec
from dcgemm.backends.cuda.gpu import H100
from dcgemm.backends.cuda.model import CudaModel
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.layout import Layout
from dcgemm.core.region import cells, intersect, size_of, whole
from dcgemm.core.resources import Resources
from dcgemm.io.sink import memory_layout
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Release, Send
from tests.algorithms.product.models import make_plan
from tests.oracle import TYPES, raises

MiB = 1 << 20
SEEDS, ON_A_GPU = range(110), range(80, 110)


def chunked(shape, dtype, unit):
    unit = tuple(map(min, unit, (max(length, 1) for length in shape)))
    scratch = 2 * math.prod(unit) * dtype.itemsize
    return Layout(shape, dtype.itemsize, unit, 1e-9, 1e-4, scratch=scratch)


def kernel_model(dtype, tile=(6, 32)):
    return KernelModel("model", tile, dtype.itemsize, 80e9, 6e9, depth_panel=256, scratch=256 << 10)


def random_request(seed):
    """The arguments of `make_plan`, without regard to whether the budget is enough."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def layout(shape):
        unit = (*(pick(1, 2, 5) for _ in shape[:-2]), *(pick(100, 128, 256, 333, 512) for _ in range(2)))
        return memory_layout(shape, dtype) if rng.random() < 0.2 else chunked(shape, dtype, unit)

    dtype = np.dtype(pick(*TYPES))
    batch, (m, n, k) = pick(
        ((), rng.integers(500, 4000, 3).tolist()),
        ((), (pick(1, 64, 300), pick(7, 256), pick(30_000, 200_001))),
        ((), (pick(1, 40, 3000), pick(9000, 20_000), pick(0, 1, 48, 700))),
        (pick((7,), (3, 4), (40,)), rng.integers(1, 700, 3).tolist()),
    )
    a_batch, b_batch = (tuple(pick(length, length, 1) for length in batch) for _ in Side)
    shape = (*np.broadcast_shapes(a_batch, b_batch), m, n)
    a, b = layout((*a_batch, m, k)), layout((*b_batch, n, k))
    problem = Problem(dtype, shape, k, a, b, Scale(), pick(None, None, layout(shape)))
    slots = pick((1,), (2,), (8,), (2, 2), (4, 1), (3, 2, 1), (4,) * 5)
    resources = Resources(slots, pick(24, 48, 128, 1024) * MiB, remote=len(slots) > 1 or pick(True, False))
    out = pick(layout(shape), chunked(shape, dtype, output_chunks(problem, resources.memory)))
    if seed in ON_A_GPU:
        kernel = CudaModel.of(dtype, H100, pick(*Route) if dtype == np.complex64 else Route.CUBLAS)
        resources = replace(resources, slots=slots[:1] * len(slots), device_memory=pick(96, 256, 4096) * MiB)
        return problem, out, kernel, resources
    return problem, out, kernel_model(dtype, pick((6, 32), (6, 8), (32, 1), (1, 1))), resources


def least_budget(problem, out, kernel, resources, held=0):
    """In bytes, as a refusal names it."""
    with raises(ValueError, match="too small") as refusal:
        make_plan(problem, out, kernel, replace(resources, memory=1), held)
    return int(re.search(r'memory="(\d+)MiB"', str(refusal.value))[1]) * MiB


def assert_tiled(regions, outer):
    """Each element of `outer` lies in exactly one of the regions."""
    edges = [
        sorted({end for span in axis for end in (span.start, span.stop)})
        for axis in zip(outer, *regions, strict=True)
    ]
    assert [range(axis[0], axis[-1]) for axis in edges] == list(outer)
    covered = np.zeros([len(axis) - 1 for axis in edges], int)
    for region in regions:
        covered[
            tuple(slice(e.index(r.start), e.index(r.stop)) for e, r in zip(edges, region, strict=True))
        ] += 1
    assert (covered == 1).all()


def after(folds, work):
    return folds.after_fold(work) if isinstance(work, Fold) else folds.after_share(work.patch, work.depth)


class Replay:
    """Runs each share on the worker it is planned for. A value is the regions that have gone into it."""

    def __init__(self, plan):
        self.plan, problem = plan, plan.problem
        self.pads, self.combines, self.flops, self.peak = [], [], 0, 0
        self.writes = Counter()  # by (region, partial)
        self.values, self.live = {}, defaultdict(dict)
        a, b, c = (
            layout and Factor(SimpleNamespace(layout=layout, dtype=problem.dtype))
            for layout in (problem.a, problem.b, problem.c)
        )
        spec = ProductSpec(problem.dtype, None, (a, b), c, None)
        builders = [ProductBuilder(plan, spec, not plan.resources.remote) for _ in plan.resources.slots]
        folds = Folds(problem.depth)
        for turn in plan.assignments():
            work, builder = turn.share, builders[turn.worker]
            while work:
                for instruction in builder.instructions(work):
                    self.follow(instruction, self.live[builder])
                work = after(folds, work)

    def follow(self, instruction, live):
        if isinstance(instruction, Release):
            del live[instruction.key]
        elif isinstance(instruction, Send):
            live[instruction.key] = instruction.nbytes
        else:
            task = instruction.task
            workspace, *arguments = task.args
            assert task.dependencies - {workspace.key} <= live.keys(), "used after its release"
            live[task.key] = instruction.nbytes
            if earlier := instruction.succeeds:
                live[task.key], live[earlier] = live[earlier], 0
            self.flops += instruction.amount * bool(self.plan.problem.depth)
            self.values[task.key] = getattr(self, task.func.__name__)(*arguments)
        self.peak = max(self.peak, sum(live.values()))

    def pad(self, side, region, first_use, sent=None):
        self.pads.append((side, region))
        return side, region

    def product(self, a, a_part, b, b_part, total, diagonal):
        factors = []
        for expected, ref, part in ((Side.A, a, a_part), (Side.B, b, b_part)):
            side, (*padded, k) = self.values[ref.key]
            assert side == expected
            assert part[-1].start % self.plan.kernel.tile[side] == 0
            factors.append((*(span[p.start : p.stop] for span, p in zip(padded, part, strict=True)), k))
        return [*(self.values[total.key] if total else ()), tuple(factors)]

    def combine(self, region, blocks, sums, partial, sent=None):
        terms = [[term for ref in splits.args for term in self.values[ref.key]] for splits in sums.args]
        self.combines.append((region, partial, dict(zip(blocks, terms, strict=True))))
        self.writes[region, partial] += 1

    def fold(self, region, partials, into):
        assert all(self.writes[region, partial] for partial in partials), "folded before it is stored"
        assert_tiled([(partial,) for partial in partials], (into or range(self.plan.problem.depth),))
        self.writes[region, into] += 1


@functools.cache
def replayed(seed):
    *request, resources = random_request(seed)
    return Replay(
        make_plan(
            *request, replace(resources, memory=max(resources.memory, least_budget(*request, resources)))
        )
    )


@pytest.fixture(params=SEEDS)
def replay(request):
    return replayed(request.param)


def test_the_random_plans_reach_every_kind_of_work():
    replays = list(map(replayed, SEEDS))
    assert any(r.plan.patches > 1 and r.plan.tiling.step_depth < r.plan.problem.depth for r in replays)
    assert any(partial for r in replays for _, partial in r.writes)
    assert any(not r.plan.problem.depth for r in replays)
    assert any(
        r.plan.memory.device and r.plan.patches > 1 and r.plan.tiling.step_depth < r.plan.problem.depth
        for r in replays
    )


def test_every_term_is_summed_exactly_once(replay):
    problem = replay.plan.problem
    assert replay.flops == problem.flops
    if not problem.depth:
        assert not replay.pads
        return
    summed = []
    for region, partial, blocks in replay.combines:
        depth = partial or range(problem.depth)
        for block, terms in blocks.items():
            for a, b in terms:
                assert (a, b) == tuple((*problem.feeding(side, block), a[-1]) for side in Side)
            assert_tiled([a[-1:] for a, _ in terms], (depth,))
            summed.append((*intersect(block, region), depth))
    assert_tiled(summed, whole((*problem.shape, problem.depth)))


def test_every_write_unit_has_one_writer(replay):
    out = replay.plan.out
    assert set(replay.writes.values()) == {1}
    results = [region for region, partial in replay.writes if partial is None]
    assert_tiled(results, whole(out.shape))
    if not out.exact:
        written = Counter(unit for region in results for unit in cells(region, out.unit))
        assert written == Counter(cells(whole(out.shape), out.unit))


def test_the_budget_is_kept(replay):
    plan = replay.plan
    assert replay.peak <= plan.memory.window <= (plan.memory.device or plan.memory.total)
    assert plan.memory.total <= plan.resources.memory
    assert plan.memory.device <= plan.resources.device_memory


def test_only_pads_outlive_their_share(replay):
    assert all(key[0].startswith("pad") for live in replay.live.values() for key in live)


def test_planned_reads_are_close_to_what_is_decoded(replay):
    def decoded(layout, region):
        chunks = sum(1 for _ in cells(region, layout.unit)) if not layout.exact else 0
        return layout.itemsize * (size_of(region) if layout.exact else chunks * math.prod(layout.unit))

    problem = replay.plan.problem
    read = sum(decoded(problem.operand(side), region) for side, region in replay.pads)
    if problem.c:
        read += sum(decoded(problem.c, region) for region, k, _ in replay.combines if not (k and k.start))
    planned = replay.plan.to_dict()["bytes_read"]
    assert read <= 1.05 * planned
    # Several workers read less when one of them happens to get patches that share an operand.
    assert read >= (0.95 if len(replay.plan.resources.slots) == 1 else 0.8) * planned


@pytest.mark.parametrize("seed", [*SEEDS[:20], *ON_A_GPU[:5]])
def test_the_least_budget_that_a_refusal_names_works(seed):
    *request, resources = random_request(seed)
    held = seed % 2 * 5 * MiB
    least = least_budget(*request, resources, held)
    assert make_plan(*request, replace(resources, memory=least), held).to_dict()["peak_memory"] <= least
    with raises(ValueError, match=f'memory="{least // MiB}MiB"'):
        make_plan(*request, replace(resources, memory=least - MiB), held)


@pytest.mark.parametrize("seed", SEEDS[:5])
def test_the_same_request_gives_the_same_plan(seed):
    plan = replayed(seed).plan
    assert make_plan(plan.problem, plan.out, plan.kernel, plan.resources) == plan


def test_part_of_a_patch_keeps_the_patchs_blocks():
    tiling = Tiling((100, 100), (40, 40), (16, 16), 1, 1, 1, Side.A, 1, 1)
    assert list(tiling.blocks_along(0, range(130, 150), 150)) == [
        (range(100, 140), range(116, 132)),
        (range(100, 140), range(132, 140)),
        (range(140, 150), range(140, 150)),
    ]


@pytest.mark.parametrize("slots", [(1, 1), (4, 1), (3, 2, 1), (8, 8, 2, 2, 1)])
@pytest.mark.parametrize("patches", [1, 3, 7])
def test_the_last_wave_is_shared_by_work(slots, patches):
    patch, depth, steps = (100, 100), 10, 1000
    shape, tiling = (100 * patches, 100), Tiling(patch, patch, patch, depth, 1, depth, Side.A, 1, 1)
    turns = list(assign(shape, depth * steps, tiling, steps, slots))
    assert_tiled([(*turn.share.patch, turn.share.depth) for turn in turns], whole((*shape, depth * steps)))
    for worker, count in enumerate(slots):
        taken = sum(len(turn.share.depth) for turn in turns if turn.worker == worker) / depth
        assert taken == pytest.approx(patches * steps * count / sum(slots), abs=len(slots))


@pytest.mark.parametrize("seed", range(20))
def test_folds_add_in_the_order_of_k_however_work_ends(seed):
    rng, patches = np.random.default_rng(seed), [(range(i, i + 1),) for i in range(3)]
    depths = [range(k, k + 10) for k in range(0, 70, 10)]
    waiting = [Share(patch, depth) for patch in patches for depth in depths]
    folds, sums = Folds(70), {}
    while waiting:
        work = waiting.pop(rng.integers(min(len(waiting), 8)))
        if isinstance(work, Fold):
            sums[work.patch, work.into] = bracketed(sums.pop((work.patch, k)) for k in work.partials)
        else:
            sums[work.patch, work.depth] = work.depth
        if fold := after(folds, work):
            waiting.insert(0, fold)
    assert sums == {(patch, None): bracketed(depths) for patch in patches}


def bracketed(terms):
    """A sum from left to right, with its brackets."""
    return functools.reduce(lambda total, term: (total, term), terms)


@pytest.mark.parametrize(
    ("length", "chunk", "resources"),
    [
        (1_000_000, 4096, Resources((32,) * 1000, 128 << 30, remote=True)),
        (100_000, 100, Resources((8,), 2 << 30)),
    ],
    ids=["a thousand workers", "a million chunks"],
)
def test_huge_problems_give_a_plan(length, chunk, resources):
    dtype, shape = np.dtype("complex64"), (length, length)
    operand = chunked(shape, dtype, (chunk, chunk))
    problem = Problem(dtype, shape, length, operand, operand, Scale())
    plan = make_plan(
        problem,
        chunked(shape, dtype, output_chunks(problem, resources.memory)),
        kernel_model(dtype),
        resources,
    )
    summary = json.loads(json.dumps(plan.to_dict()))
    assert summary["peak_memory"] <= resources.memory
    assert summary["occupancy"] >= 0.9
    assert summary["tasks"] / summary["seconds"] < 500
    assert "simulated" in repr(plan)
