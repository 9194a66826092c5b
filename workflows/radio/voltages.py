"""Antenna voltages, weighted and cut into integrations, and their sums of products."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputTypeError, InputValueError

from ..named import Axes, Named, axis_names, named
from ..steps import Steps
from ..weighting import combined
from ..workflow import Workflow

BASELINE = "antenna", "antenna_2"
_NOT_PARTS = "time", "antenna", "thread", "channel", "polarisation"


@dataclass(frozen=True)
class Integrations:
    """`time` counts integrations, and `sample` the samples in each. The weights are already applied."""

    samples: Named
    weights: Named | None
    length: int

    @property
    def batch(self) -> dict[str, int]:
        return self.samples.others("antenna", "sample")

    def weight_sums(self, steps: Steps, batch: Sequence[str], crossed: bool = False) -> Named | None:
        """Σ wᵢ·wⱼ over each integration, along those axes that the weights vary along."""
        if self.weights is None:
            return None
        repeats = self.length / self.weights.sizes.get("sample", 1)
        return products(
            steps,
            "work/input_weight" if crossed else "work/weight",
            self.weights,
            batch,
            crossed,
            alpha=repeats,
        )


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
    if "antenna" not in voltages.axes and axes is None and set(view.dims) <= set(_NOT_PARTS):  # one dish's
        voltages = Named(view[..., None], (*voltages.axes, "antenna"))
    voltages.require("voltages", ("time", "antenna"), ("sample", "start", "seconds", "antenna_2", *reserved))
    return voltages


def _is_real(view: dcgemm.View, axes: Axes) -> bool:
    """Real numbers are pairs of (re, im), unless the name of their last axis says that it is another."""
    names = view.dims if axes is None else axis_names(axes)
    is_named = len(names) == view.ndim > 0 and axis_names([str(names[-1])])[0] in _NOT_PARTS
    return is_named and view.dtype.kind != "u"


def integrations(
    x: Named, factors: Sequence[Named], applied: Named | None, integrate: Any, fine: int
) -> Integrations:
    """Cut spectra of `fine` input samples each. `applied` are weights that those samples have had."""
    total = x.sizes["time"]
    length, left = (total, 0) if integrate is None else divmod(checked("integrate", integrate, count), fine)
    if left:
        raise InputValueError(f"integrate={integrate} is not a multiple of channelise={fine}")
    if length > total:
        raise InputValueError(f"an integration takes {length * fine} samples, but there are {total * fine}")
    weights = combined(factors, x.sizes) if factors else None
    if applied and weights:
        runs = applied.split("time", fine, "within")
        both = combined([runs, weights], x.sizes | {"within": fine})
        axes = tuple(axis for axis in both.axes if axis != "within")
        weights = Named(both.values.merge((both.axes.index("time"), -1)), axes)
    weighted = functools.reduce(Named.scaled, factors, x).split("time", length, "sample")
    return Integrations(
        weighted, weights and weights.split("time", length * (fine if applied else 1), "sample"), length
    )


def products(
    steps: Steps, name: str, x: Named, batch: Sequence[str], crossed: bool = False, **more: Any
) -> Named:
    """Store Σ xᵢ·conj(xⱼ) over the samples. If `crossed`, each polarisation of an antenna is an input."""
    if not crossed:
        rows = x.along(*batch, "antenna", "sample")
        return steps.product(name, (*batch, *BASELINE), dcgemm.Job.herk, rows, **more)
    batch = [axis for axis in batch if axis != "polarisation"]
    rows = x.along(*batch, "polarisation", "antenna", "sample")
    antennas = rows.shape[-2]
    matrix = steps.product(name, (*batch, "input", "input_2"), dcgemm.Job.herk, rows.merge((-3, -2)), **more)
    axes = *batch, "polarisation", "antenna", "polarisation_2", "antenna_2"
    return Named(matrix.values.split(-1, antennas).split(-3, antennas), axes)
