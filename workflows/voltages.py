"""Antenna voltages, weighted and cut into integrations, and their sums of products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputTypeError, InputValueError

from .job import Job
from .named import Axes, Named, named
from .steps import Steps
from .weighting import combined

BASELINE = "antenna", "antenna_2"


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
        steps.coordinate("start", Named(self.length * np.arange(self.batch["time"]), ("time",)), "samples")

    def weight_sums(self, steps: Steps, batch: Sequence[str], crossed: bool = False) -> Named | None:
        """Σ wᵢ·wⱼ over each integration, along those axes that the weights vary along."""
        if self.weights is None:
            return None
        repeats = self.length / self.weights.sizes.get("sample", 1)
        return products(steps, "work/weight", self.weights, batch, crossed, alpha=repeats, dtype=None)


def open_voltages(job: Job, given: Any, axes: Axes, reserved: Sequence[str]) -> Named:
    view = job.open("voltages", given)
    if view.dtype.kind != "c":
        if view.shape[-1:] != (2,) or view.dtype.kind == "u":
            raise InputTypeError(
                f"voltages is {view.dtype} of shape {view.shape}: neither complex, nor signed pairs (re, im) "
                "along the last axis. Name its format, such as ci4, with --input-samples or dcgemm.samples"
            )
        view = dcgemm.samples(view, "pairs")
    voltages = named("voltages", view, axes, "axes", ("time", "antenna"), ("time", "antenna", "channel"))
    voltages.require("voltages", ("time", "antenna"), ("sample", "start", "antenna_2", *reserved))
    return voltages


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
    """Σ xᵢ·conj(xⱼ) over the samples. If `crossed`, also between the polarisations."""
    left = x.along(*batch, "antenna", "sample")
    if not crossed:
        sizes = dict(zip((*batch, *BASELINE), (*left.shape[:-1], left.shape[-2]), strict=True))
        return steps.product(name, sizes, dcgemm.herk, left, **more)
    right = x.renamed(polarisation="polarisation_2").along(*batch, "antenna", "sample")
    shape = (*np.broadcast_shapes(left.shape, right.shape)[:-1], left.shape[-2])
    sizes = dict(zip((*batch, *BASELINE), shape, strict=True))
    return steps.product(name, sizes, dcgemm.gemm, left, right, op_b="C", **more)
