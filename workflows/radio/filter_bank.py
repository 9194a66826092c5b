"""The filter bank and the delays, applied alike to voltages and to their flags."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..named import Named, stored
from ..weighting import combined
from . import delays
from .band import Band


@dataclass(frozen=True)
class FilterBank:
    length: int
    taps: int
    window: Any
    table: delays.Delays | None
    band: Band
    axis: str  # of its channels

    def applied(self, data: Named, factors: Sequence[Named]) -> tuple[Named, list[Named], Named | None]:
        """Give the spectra, and the factors that they are still to get.

        Weights that change in time are applied to the samples. Their product then comes third.
        """
        changing = [factor for factor in factors if factor.sizes.get("time", 1) > 1]
        steady = [factor for factor in factors if factor not in changing]
        soft = [factor for factor in changing if factor.values.dtype != bool]
        spectra = self._spectra(functools.reduce(Named.scaled, soft, data))
        if self.table:  # which moves each antenna's first or last spectra out of the data
            shape = data.sizes["time"], data.sizes["antenna"]
            changing.append(stored(np.broadcast_to(True, shape), ("time", "antenna")))
        if not changing:
            return spectra, steady, None
        good = self._spectra(Named(~combined(changing, data.sizes).values, data.axes))
        flags = [*steady, Named(~good.values, good.axes)]
        if not soft:
            return spectra, flags, None
        weights, first = combined(soft, data.sizes), (self.taps - 1) * self.length // 2
        middles = slice(first, first + spectra.sizes["time"] * self.length)
        return (
            spectra,
            flags,
            Named(weights.values[(*[slice(None)] * data.axes.index("time"), middles)], data.axes),
        )

    def _spectra(self, x: Named) -> Named:
        at, tracking = x.axes.index("time"), dict[str, Any]()
        if self.table and (rate := self.band.rate):
            tracking["delays"] = Named(self.table.values * rate, ("time", "antenna")).along(*x.axes)
            tracking["times"] = self.table.seconds * rate
            if x.values.dtype != bool:
                tracking["carrier"] = self.band.sign / rate * self.band.carriers.along(*x.axes)
        view = x.values.channelise(at, self.length, self.taps, self.window, **tracking)
        if self.length == 1:
            return Named(view[(*[slice(None)] * (at + 1), 0)], x.axes)
        return Named(view, (*x.axes[: at + 1], self.axis, *x.axes[at + 1 :]))
