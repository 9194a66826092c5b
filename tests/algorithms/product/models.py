"""Plans for a kernel that exists only as a model."""

from dataclasses import dataclass

from dcgemm.algorithms.product.plan.planner import plan_product
from dcgemm.backends.model import KernelModel


@dataclass(frozen=True)
class Modelled:
    model: KernelModel


def make_plan(problem, out, kernel, resources, held=0):
    return plan_product(problem, lambda _: out, Modelled(kernel), resources, held)
