"""Whatever earlier runs have kept, it and the remaining shares hold each term once."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest

from dcgemm.algorithms.product.epilogues.scale import Scale
from dcgemm.algorithms.product.folds import Folds
from dcgemm.algorithms.product.plan.remainder import Remainder
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import KernelModel
from dcgemm.core.layout import Layout
from dcgemm.core.region import cells, size_of, whole
from dcgemm.core.resources import Resources
from tests.algorithms.product.models import make_plan

SEEDS = range(40)


def random_plan(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def layout(shape):
        unit = (*(pick(1, 2) for _ in shape[:-2]), pick(100, 256, 333), pick(128, 256))
        unit = tuple(max(min(pair), 1) for pair in zip(unit, shape, strict=True))
        return Layout(shape, 8, unit, 1e-9, 1e-4, scratch=16 * math.prod(unit))

    *batch, m, n, k = pick(
        rng.integers(500, 2500, 3).tolist(),
        (pick(1, 300), pick(7, 700), 200_001),
        (1500, 2000, pick(0, 1)),
        (3, 2, *rng.integers(1, 700, 3).tolist()),
    )
    problem = Problem(
        np.dtype("complex64"), (*batch, m, n), k, layout((*batch, m, k)), layout((*batch, n, k)), Scale()
    )
    kernel = KernelModel("model", (6, 32), 8, 80e9, 6e9, depth_panel=256, scratch=256 << 10)
    resources = Resources(pick((1,), (4,), (2, 2), (3, 2, 1)), pick(24, 48, 256) << 20, remote=True)
    return make_plan(problem, layout(problem.shape), kernel, resources)


def random_progress(rng, depth):
    """Nothing, the result, or partial sums that were cut anywhere, by any plan."""
    edges = sorted({0, depth, *rng.integers(0, depth + 1, 3).tolist()})
    pieces = tuple(itertools.starmap(range, itertools.pairwise(edges)))
    some = tuple(piece for piece in pieces if rng.random() < 0.5)
    return [(), (range(depth),), pieces, some][rng.integers(4)]


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_kept_and_what_remains_cover_each_term_once(seed):
    plan = random_plan(rng := np.random.default_rng(seed))
    depth, units = plan.problem.depth, list(cells(whole(plan.problem.shape), plan.out.unit))
    kinds = [random_progress(rng, depth) for _ in range(rng.integers(1, 6))]
    kept = {unit: covered for unit in units if (covered := kinds[rng.integers(len(kinds))])}
    remainder = Remainder(plan, kept)
    shares, stored = list(remainder.shares()), list(remainder.stored())

    spans = defaultdict(list, {unit: [range(depth)] for unit in kept if kept[unit] == (range(depth),)})
    finished, folds = list(spans), Folds(depth)
    for share in stored + shares:
        for unit in cells(share.patch, plan.out.unit):
            spans[unit].append(share.depth)
            assert (share in stored) == (share.depth in kept.get(unit, ()))
        done, fold = len(share.depth) == depth, folds.after_share(share.patch, share.depth)
        while fold:
            done, fold = fold.into is None, folds.after_fold(fold)
        finished += cells(share.patch, plan.out.unit) if done else ()

    assert spans.keys() == set(units)  # so no share cuts through a unit
    for covered in spans.values():
        ordered = sorted(covered, key=lambda span: span.start)
        assert [0, *(span.stop for span in ordered)] == [*(span.start for span in ordered), depth]
    assert sorted(map(str, finished)) == sorted(map(str, units))
    left = sum(8 * size_of(share.patch) * len(share.depth) for share in shares)
    assert remainder.flops_done + left == plan.problem.flops


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_under_the_same_plan_the_remaining_shares_are_the_planned_ones(seed):
    plan = random_plan(rng := np.random.default_rng(seed))
    planned, kept = [turn.share for turn in plan.assignments()], defaultdict(tuple)
    done = [share for share in planned if rng.random() < 0.5]
    for share in done:
        for unit in cells(share.patch, plan.out.unit):
            kept[unit] += (share.depth,)
    assert list(Remainder(plan, dict(kept)).shares()) == [share for share in planned if share not in done]
