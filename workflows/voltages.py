"""Antenna voltages, weighted and cut into integrations, and their sums of products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputTypeError, InputValueError

from .named import Axes, Named, axis_names, named
from .steps import Steps
from .weighting import combined
from .workflow import Workflow

BASELINE = "antenna", "antenna_2"
_NOT_PARTS = "time", "antenna", "channel", "polarisation"


@dataclass(frozen=True)
class Integrations:
    """`time` counts integrations, and `sample` the samples in each. The weights are already applied."""

    samples: Named
    weights: Named | None
    length: int
    dropped: int

    @property
    def batch(self) -> dict[str, int]:
        return self.samples.others("antenna", "sample")

    def keep_times(self, steps: Steps) -> None:
        starts = dcgemm.generated(
            functools.partial(np.multiply, self.length), self.batch["time"], float, key=self.length
        )
        steps.coordinate("start", Named(starts, ("time",)), "samples", np.int64)

    def weight_sums(self, steps: Steps, batch: Sequence[str], crossed: bool = False) -> Named | None:
        """Σ wᵢ·wⱼ over each integration, along those axes that the weights vary along."""
        if self.weights is None:
            return None
        repeats = self.length / self.weights.sizes.get("sample", 1)
        return products(steps, "work/weight", self.weights, batch, crossed, alpha=repeats)


def open_voltages(workflow: Workflow, given: Any, axes: Axes, reserved: Sequence[str]) -> Named:
    view = workflow.open("voltages", given)
    if view.dtype.kind != "c" and not _is_real(view, axes):
        if view.shape[-1:] != (2,) or view.dtype.kind == "u":
            raise InputTypeError(
                f"voltages is {view.dtype} of shape {view.shape}: neither complex, nor signed pairs (re, im) "
                "along the last axis. Name its format, such as ci4, with --input-samples or dcgemm.samples"
            )
        view = dcgemm.samples(view, "pairs")
    voltages = named("voltages", view, axes, "axes", ("time", "antenna"), ("time", "antenna", "channel"))
    voltages.require("voltages", ("time", "antenna"), ("sample", "start", "antenna_2", *reserved))
    return voltages


def _is_real(view: dcgemm.View, axes: Axes) -> bool:
    """A last axis of 2 is (re, im), unless its name says that it is another."""
    names = view.dims if axes is None else axis_names(axes)
    is_named = len(names) == view.ndim > 0 and axis_names([str(names[-1])])[0] in _NOT_PARTS
    return is_named and view.shape[-1] == 2 and view.dtype.kind != "u"


def integrations(
    voltages: Named, factors: Sequence[Named], integrate: Any, multiple: int = 1
) -> Integrations:
    """By default there is one, of the most samples that are a `multiple`."""
    total = voltages.sizes["time"]
    length = total - total % multiple if integrate is None else checked("integrate", integrate, count)
    if not multiple <= length <= total:
        raise InputValueError(f"an integration takes {max(length, multiple)} samples, but there are {total}")
    if length % multiple:
        raise InputValueError(f"integrate={length} is not a multiple of channelise={multiple}")
    weighted = functools.reduce(Named.scaled, factors, voltages)
    weights = combined(factors, voltages.sizes).split("time", length, "sample") if factors else None
    return Integrations(weighted.split("time", length, "sample"), weights, length, total % length)


def products(
    steps: Steps, name: str, x: Named, batch: Sequence[str], crossed: bool = False, **more: Any
) -> Named:
    """Store Σ xᵢ·conj(xⱼ) over the samples. If `crossed`, that is also between the polarisations."""
    left, axes = x.along(*batch, "antenna", "sample"), (*batch, *BASELINE)
    if not crossed:
        return steps.product(name, axes, dcgemm.Job.herk, left, **more)
    right = x.renamed(polarisation="polarisation_2").along(*batch, "antenna", "sample")
    return steps.product(name, axes, dcgemm.Job.gemm, left, right, op_b="C", **more)
