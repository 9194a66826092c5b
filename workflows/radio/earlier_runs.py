"""Finishes a correlation that an earlier release began, with that release's steps, so that no work is lost.

Those stored the spectra, zeroed only the flagged samples, and crossed polarisations by a general product.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import dcgemm

from ..named import Array, Named
from ..steps import Steps
from .front_end import FrontEnd
from .voltages import BASELINE, integrations


def is_earlier(begun: Collection[str], data: Named) -> bool:
    """Tell by the steps that an unfinished run has begun."""
    return "work/spectra" in begun or (
        "polarisation" in data.axes and not {"work/means", "work/weight"}.isdisjoint(begun)
    )


def correlate(steps: Steps, data: Named, factors: Sequence[Named], front: FrontEnd, dtype: Any) -> None:
    cut, fine, length = integrations(data, factors, None, front.step, 1), front.fine, front.step
    x, crossed = cut.samples, "polarisation" in data.axes
    if fine > 1:
        x = x.split("sample", fine, axis := "subchannel" if "channel" in data.axes else "channel")
        axes, transform = (
            (*x.others(axis, "sample"), axis, "sample"),
            dcgemm.fourier(fine, centred=True, dtype=dtype),
        )
        x = steps.product("work/spectra", axes, dcgemm.Job.gemm, transform, x.along(*axes), dtype=dtype)
    batch = [*x.others("antenna", "sample"), *["polarisation_2"] * crossed]

    def products(name: str, x: Named, **more: Any) -> Named:
        rows = [y.along(*batch, "antenna", "sample") for y in (x, x.renamed(polarisation="polarisation_2"))]
        if crossed:
            return steps.product(name, (*batch, *BASELINE), dcgemm.Job.gemm, *rows, op_b="C", **more)
        return steps.product(name, (*batch, *BASELINE), dcgemm.Job.herk, rows[0], **more)

    def normalised(mean: Array, antenna: Array, polarisation: Array, weight: Any = length) -> Array:
        return np.where(antenna & polarisation, mean.real, mean) / np.where(
            weight == 0, np.inf, weight / length
        )

    sums = cut.weights and products(
        "work/weight", cut.weights, alpha=length / cut.weights.sizes.get("sample", 1)
    )
    means = products("work/means" if sums or crossed else "vis", x, alpha=1 / (length // fine), dtype=dtype)
    if sums:
        steps.map("weight", lambda weight: weight / fine, [sums], means.sizes, np.float32)
    if sums or crossed:
        same = [_identity(axis, means.sizes) for axis in ("antenna", "polarisation")]
        steps.map("vis", normalised, [means, *same, *filter(None, [sums])], means.sizes, dtype)


def _identity(axis: str, sizes: Mapping[str, int]) -> Named:
    if axis not in sizes:
        return Named(np.array(True), ())
    return Named(dcgemm.generated(np.equal, [sizes[axis]] * 2, bool, key="equal"), (axis, f"{axis}_2"))
