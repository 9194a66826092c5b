"""Conventional and MVDR (Capon) beams, and their power in each integration.

A plane wave from the unit direction s reaches the antenna at r early, so its steering vector is
a = exp(+2πi·s·r/λ). A beam with the coefficients u is y = uᴴx, and its power is the mean of |y|² = uᴴRu,
where R is the mean of x·xᴴ. Both kinds have unit gain, uᴴa = 1:

    conventional  u = a / antennas
    mvdr          u = Q·a / (aᴴ·Q·a),    Q = (R + loading · the live antennas' mean power · I)⁻¹

Weights multiply x, and the gain allows for them, so a source keeps its power whatever is flagged.
"""

import functools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked
from dcgemm.errors import InputValueError

from . import simulation
from .geometry import angles_of, directions_of, steering, tracking
from .named import Array, Axes, Named, first, stored
from .outcome import Outcome
from .radio.band import Settings, choice
from .radio.front_end import FrontEnd, front_end
from .radio.voltages import BASELINE, Integrations, open_voltages, products
from .steps import Steps
from .weighting import factors_of
from .workflow import Workflow

_HANDS = "polarisation", "polarisation_2"
# What the products (p₀·conj(p₀), p₀·conj(p₁), p₁·conj(p₀), p₁·conj(p₁)) add to I, Q, U and V.
_STOKES = {
    "linear": [[1, 0, 0, 1], [1, 0, 0, -1], [0, 1, 1, 0], [0, -1j, 1j, 0]],
    "circular": [[1, 0, 0, 1], [0, 1, 1, 0], [0, -1j, 1j, 0], [1, 0, 0, -1]],
}
_STORING = 200  # multiply-adds that take as long as writing an element and reading it back
_REVIEWED = 1 << 18  # powers in memory at once


def run(
    voltages: Any = None,
    out: Any = None,
    *,
    positions: Any = None,
    directions: Any = None,
    frequency: Any = None,
    channel_width: float | str | None = None,
    mvdr: bool = False,
    loading: float = 1e-3,
    integrate: int | None = None,
    keep_voltages: bool = False,
    stokes: str | None = None,
    channelise: int | None = None,
    taps: int = 1,
    window: Any = None,
    sample_rate: float | str | None = None,
    sideband: str | None = None,
    delays: Any = None,
    gains: Any = None,
    gain_axes: Axes = None,
    site: Any = None,
    start_time: Any = None,
    phase_centre: Any = None,
    feeds: str | None = None,
    axes: Axes = None,
    flags: Any = None,
    weights: Any = None,
    weight_axes: Axes = None,
    exclude: Any = None,
    input_samples: str | None = None,
    input_slice: Any = None,
    simulate: bool | int | str = False,
    plot: Any = None,
    **options: Any,
) -> Outcome:
    """Write each beam's `power`, for each `integrate` samples. See docs/workflows/beamform.md."""
    workflow = Workflow("beamform", out, plot, options)
    voltages = workflow.viewed(voltages, input_samples, input_slice)
    if simulate:
        simulation.refuse(
            voltages=voltages,
            axes=axes,
            frequency=frequency,
            channel_width=channel_width,
            positions=positions,
        )
        voltages, frequency, channel_width, positions = simulation.jammed_target(workflow, simulate)
        integrate = integrate or min(simulation.INTEGRATION, voltages.shape[0])
        directions = simulation.SCAN if directions is None else directions
    reserved: tuple[str, ...] = (
        "beam",
        "power",
        "covariance",
        "coefficients",
        "voltages",
        "azimuth",
        "elevation",
    )
    reserved += "subchannel", "polarisation_2", "stokes", "parameter"
    data = open_voltages(workflow, voltages, axes, reserved)
    factors = factors_of(workflow, data, flags, weights, weight_axes, exclude)
    given = Settings(
        *(integrate, channelise, taps, window, frequency, channel_width, sample_rate, sideband),
        *(delays, gains, gain_axes, positions, site, start_time, phase_centre, feeds),
    )
    front, dtype = front_end(workflow, data, factors, given), workflow.complex_type(data)
    directions, vectors = _steering(front, directions, workflow.budget, dtype)
    stokes = None if stokes is None else choice("stokes", stokes, ("i", "iquv")).upper()
    if stokes and data.sizes.get("polarisation") != 2:
        raise InputValueError(f"stokes needs two polarisations, but voltages has the axes {data.sizes}")
    if not 0 <= (loading := checked("loading", loading, float)) < math.inf:
        raise InputValueError(f"loading={loading}: expected a share of the mean power, such as 1e-3")
    azimuth, elevation = angles_of(directions).T

    def compute(steps: Steps) -> None:
        beams = _Beams(steps, front.cut, vectors, dtype, crossed=stokes == "IQUV")
        power, coefficients = beams.adaptive(loading) if mvdr else beams.conventional()
        if keep_voltages:
            beams.apply("voltages", coefficients)
        if stokes:
            beams.stokes(power, coefficients, front.feeds)
        front.keep_coordinates(steps)
        steps.coordinate("azimuth", Named(azimuth, ("beam",)), "degrees")
        steps.coordinate("elevation", Named(elevation, ("beam",)), "degrees")

    call = front.call | {"dtype": dtype, "positions": front.positions, "directions": directions}
    call |= {"channelise": front.fine} if front.fine > 1 else {}
    call |= {"stokes": [stokes, front.feeds]} if stokes else {}
    call |= {"mvdr": bool(mvdr), "loading": loading if mvdr else None, "keep_voltages": bool(keep_voltages)}
    if workflow.carry_out(compute, **call):
        front.summarise(workflow)
        _review(workflow, azimuth, elevation, bool(mvdr))
        if simulate and mvdr:
            workflow.outcome.summary |= simulation.gains(workflow.result("coefficients"), directions)
    return workflow.outcome


def _steering(front: FrontEnd, given: Any, budget: int, dtype: Any) -> tuple[Array, Named]:
    """Give the directions and their vectors. A phase centre stands in for the zenith, and is the default."""
    if front.positions is None or not front.frequencies:
        missing = "positions" if front.positions is None else "frequency"
        raise InputValueError(f"{missing} is missing. Give it, or simulate the input")
    if not front.observation.phase_centre:
        directions = directions_of(given, budget)
        return directions, steering(directions, front.positions, front.frequencies, "beam", dtype)
    directions, axes = (
        directions_of([0, 0, 1] if given is None else given, budget),
        front.observation.axes(front.seconds),
    )
    return directions, tracking(
        directions - [0, 0, 1], front.positions, axes, front.frequencies, "beam", dtype
    )


@dataclass(frozen=True)
class _Beams:
    """Each kind gives its power and its coefficients."""

    steps: Steps
    cut: Integrations
    vectors: Named
    dtype: Any
    crossed: bool  # the products between the polarisations are needed too

    @property
    def sizes(self) -> dict[str, int]:
        return self.cut.batch | {"beam": self.vectors.sizes["beam"]}

    def conventional(self) -> tuple[Named, Named]:
        steps, batch, length = self.steps, list(self.cut.batch), self.cut.length
        beams, antennas = self.vectors.values.shape[-2:]
        sums = self.cut.weight_sums(steps, batch)
        gain = Named(np.array(1 / antennas), ())
        if sums:
            scale = (antennas / sums.sizes["antenna"]) ** 2 / length
            gain = steps.map(
                "work/gain", partial(_gain, scale), {sums: BASELINE}, sums.others(*BASELINE), float
            )

        if self.crossed or antennas * (length / 2 + beams + _STORING) < beams * length:
            power = self._power(self._quadratic(self.vectors, self._covariance("work/covariance")), gain, 1)
        else:
            raw = self.apply("work/power", self.vectors, reduce="power", integrate=length)
            power = self._power(Named(raw.values[..., 0], raw.axes[:-1]), gain, 1 / length)
        everywhere = dcgemm.open(np.broadcast_to(np.complex64(1), (*self.sizes.values(), antennas)))
        return power, Named(everywhere, (*self.sizes, "antenna")).scaled(self.vectors).scaled(gain)

    def adaptive(self, loading: float) -> tuple[Named, Named]:
        steps, batch, length = self.steps, list(self.cut.batch), self.cut.length
        covariance, sums = self._covariance("covariance"), self.cut.weight_sums(steps, batch)
        operands = {self._inverse(covariance, loading): BASELINE, covariance: BASELINE}
        operands |= {self.vectors: ("beam", "antenna")} | ({sums: BASELINE} if sums else {})
        sizes, function = self.sizes | {"antenna": self.vectors.sizes["antenna"]}, partial(_mvdr, length)
        coefficients = steps.map("coefficients", function, operands, sizes, self.dtype, ("beam", "antenna"))
        return self._power(self._quadratic(coefficients, covariance), Named(np.array(1), ()), 1), coefficients

    def _inverse(self, covariance: Named, loading: float) -> Named:
        """Invert the loaded covariances, in double precision."""
        steps, identity = self.steps, np.eye(covariance.sizes["antenna"], dtype=bool)
        loaded = steps.map(
            "work/loaded", partial(_loaded, loading), [covariance], covariance.sizes, complex, BASELINE
        )
        try:
            return stored(
                steps.job.solve(loaded.values, identity, "work/inverse", assume_a="pos"), loaded.axes
            )
        except np.linalg.LinAlgError as error:
            raise InputValueError(
                f"a covariance is singular with loading={loading:g} ({error}), as happens with fewer samples "
                "than antennas or two antennas with one signal. Raise loading or integrate, and repeat with "
                "overwrite"
            ) from None

    def stokes(self, power: Named, coefficients: Named, feeds: str) -> None:
        sizes = {axis: n for axis, n in self.sizes.items() if axis != "polarisation"}
        real, attrs = np.finfo(self.dtype).dtype, {"parameters": "IQUV" if self.crossed else "I"}
        if self.crossed:
            operands = {
                self._crossed: (*_HANDS, *BASELINE),
                coefficients: ("polarisation", "beam", "antenna"),
            }
            function = partial(_stokes, np.array(_STOKES[feeds]))
        else:
            operands, function = {power: ("beam", "polarisation")}, partial(np.sum, axis=-1, keepdims=True)
        sizes["parameter"] = len(attrs["parameters"])
        self.steps.map("stokes", function, operands, sizes, real, ("beam", "parameter"), attrs=attrs)

    @functools.cached_property
    def _crossed(self) -> Named:
        return self._products("work/crossed", crossed=True)

    def _covariance(self, name: str) -> Named:
        if not self.crossed:
            return self._products(name, crossed=False)
        others = [axis for axis in self.cut.batch if axis != "polarisation"]
        both = self._crossed.along(*_HANDS, *others, *BASELINE)
        parallel = Named(dcgemm.stack([both[0, 0], both[1, 1]]), ("polarisation", *others, *BASELINE))
        sizes = self.cut.batch | dict.fromkeys(BASELINE, parallel.sizes["antenna"])
        return self.steps.map(name, np.asarray, [parallel], sizes, self.dtype)

    def _products(self, name: str, crossed: bool) -> Named:
        cut = self.cut
        return products(
            self.steps, name, cut.samples, list(cut.batch), crossed, alpha=1 / cut.length, dtype=self.dtype
        )

    def _quadratic(self, coefficients: Named, covariance: Named) -> Named:
        rows = coefficients.along(*self.sizes, "antenna").conj()
        return self.steps.product(
            "work/power", list(self.sizes), dcgemm.Job.quadform, rows, covariance.values, dtype=self.dtype
        )

    def apply(self, name: str, coefficients: Named, **more: Any) -> Named:
        rows = coefficients.along(*self.sizes, "antenna").conj()
        x = self.cut.samples.along(*self.cut.batch, "antenna", "sample")
        return self.steps.product(
            name, (*self.sizes, "sample"), dcgemm.Job.gemm, rows, x, dtype=self.dtype, **more
        )

    def _power(self, raw: Named, gain: Named, scale: float) -> Named:
        def power(level: Array, gain: Array) -> Array:
            # In a deep null, rounding can leave uᴴRu just below zero.
            return np.asarray(np.maximum(level.real, 0) * scale * np.square(gain))

        return self.steps.map("power", power, [raw, gain], self.sizes, np.finfo(self.dtype).dtype)


def _gain(scale: float, weight_sums: Array) -> Array:
    squared = weight_sums.sum(axis=(-2, -1), dtype=float) * scale
    return np.where(squared > 0, squared, np.nan) ** -0.5


def _stokes(matrix: Array, crossed: Array, coefficients: Array) -> Array:
    """Make (beam, parameter) from R as (p, q, antenna, antenna), and u as (p, beam, antenna)."""
    left = coefficients[..., :, None, :, :].conj() @ crossed
    coherency = (left * coefficients[..., None, :, :, :]).sum(axis=-1)
    return np.asarray((matrix @ coherency.reshape(*coherency.shape[:-3], 4, -1)).real.mT)


def _live(covariance: Array) -> Array:
    """Find the antennas to use. A dead one is left out: having no noise, it would get all the weight."""
    sound = np.isfinite(covariance).all(axis=(-2, -1), keepdims=True)
    return np.asarray(np.where(sound, covariance, 0).diagonal(0, -2, -1).real > 0)


def _loaded(loading: float, covariance: Array) -> Array:
    live = _live(covariance)
    loaded = np.where(live[..., None] & live[..., None, :], covariance, 0).astype(np.complex128)
    diagonal = np.einsum("...ii->...i", loaded)
    mean = diagonal.real.sum(axis=-1, keepdims=True) / np.maximum(live.sum(axis=-1, keepdims=True), 1)
    diagonal += np.where(live, loading * mean, 1)
    return loaded


def _mvdr(
    length: int, inverse: Array, covariance: Array, vectors: Array, weight_sums: Array | None = None
) -> Array:
    used = _live(covariance) * (
        1.0 if weight_sums is None else np.sqrt(weight_sums.diagonal(0, -2, -1) / length)
    )
    vectors = vectors * used[..., None, :]
    solved = vectors @ inverse.mT
    response = np.vecdot(vectors, solved).real[..., None]
    solved.view(float)[...] *= 1 / np.where(response > 0, response, np.nan)
    return np.asarray(solved)


def _review(workflow: Workflow, azimuth: Array, elevation: Array, mvdr: bool) -> None:
    """Find the strongest beam of the first integration, in a sample of its channels."""
    power = workflow.result("power")
    if "subchannel" in power.axes:
        axes = *power.others("channel", "subchannel", "beam"), "channel", "beam"
        power = Named(power.along(*axes[:-1], "subchannel", "beam").merge((-3, -2)), axes)
    axes = *power.others("channel", "beam"), "channel", "beam"
    step = -(-power.sizes.get("channel", 1) * len(azimuth) // _REVIEWED)

    def read(beams: slice) -> tuple[Array, Array]:
        shown = power.read(axes, (*first(axes[:-2]), slice(None, None, step), beams))
        shown = shown.reshape(-1, shown.shape[-1])
        return shown, np.ma.masked_invalid(shown).mean(axis=0).filled(np.nan)

    strongest = -math.inf
    for start in range(0, len(azimuth), _REVIEWED):
        if ((mean := read(slice(start, start + _REVIEWED))[1]) > strongest).any():
            beam, strongest = start + int(np.nanargmax(mean)), np.nanmax(mean).item()
            where = {"azimuth": round(azimuth[beam].item(), 3), "elevation": round(elevation[beam].item(), 3)}
            workflow.outcome.summary["strongest"] = {"beam": beam, **where, "power": strongest}
    if workflow.plot:
        workflow.draw(*read(slice(None)), step, azimuth, elevation, mvdr)
