"""MRI coil compression: the receive coils' principal components, and an image from them.

With x the coils' values at one point of k-space, and W = Ψ^(−1/2) for the noise covariance Ψ, or else I:

    W·(Σ x·xᴴ)·Wᴴ = U·Λ·Uᴴ,    matrix = the first rows of Uᴴ·W,    kspace = matrix·x

The sum is over the calibration region, and each slice has its own matrix.
The image is the root of the sum of squares, over the virtual coils, of the unitary inverse DFT
Σ kspace·exp(+2πi·k·r/n)/√n. Both k and r count from the index n // 2.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count, integers
from dcgemm.errors import InputValueError

from . import simulation
from .named import Array, Axes, Named, axis_names, block_shape, named
from .outcome import Outcome
from .steps import Steps
from .weighting import described, factors_of
from .workflow import Workflow

_PAIR = "coil", "coil_2"
_SPACE = {"kz": "z", "ky": "y", "kx": "x"}
_USUAL = ("coil", "sample"), ("coil", "ky", "kx")


def run(
    kspace: Any = None,
    out: Any = None,
    *,
    virtual_coils: int | None = None,
    energy: float | None = None,
    noise: Any = None,
    calibration: Any = None,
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
    """Keep `virtual_coils`, or as many as hold a share `energy` (0.95). See docs/workflows/coils.md."""
    workflow = Workflow("coils", out, plot, options)
    if virtual_coils is not None and energy is not None:
        raise InputValueError("give virtual_coils or energy, not both")
    kspace = workflow.viewed(kspace, input_samples, input_slice)
    if simulate:
        simulation.refuse(kspace=kspace, axes=axes)
        kspace = simulation.phantom(workflow, simulate)
    data = named("kspace", workflow.open("kspace", kspace), axes, "axes", *_USUAL)
    reserved = "coil_2", "component", "virtual_coil", "kspace", "matrix", "energy", "image", *_SPACE.values()
    data.require("kspace", ["coil"], reserved)
    if data.values.dtype.kind != "c" or not data.others("coil", "slice"):
        raise InputValueError(
            f"kspace is {data.values.dtype}, with the axes {data.sizes}. Expected complex samples for each "
            "coil. dcgemm.samples reads pairs of real numbers as complex"
        )
    coils, dtype = data.sizes["coil"], workflow.complex_type(data)
    virtual_coils = None if virtual_coils is None else checked("virtual_coils", virtual_coils, count)
    if virtual_coils and virtual_coils > coils:
        raise InputValueError(f"virtual_coils={virtual_coils}, but there are only {coils} coils")
    if not 0 < (share := checked("energy", 0.95 if energy is None else energy, float)) <= 1:
        raise InputValueError(f"energy={energy}: expected a share above 0 and at most 1, such as 0.95")
    noise = None if noise is None else _open_noise(workflow, noise, coils)
    region = None if calibration is None else _region(calibration, data.others("coil", "slice"))
    factors = factors_of(workflow, data, flags, weights, weight_axes, exclude, "coil")
    x = functools.reduce(Named.scaled, factors, data)

    def compute(steps: Steps) -> None:
        compressed = _compress(steps, x, region, noise, virtual_coils, share, dtype)
        if {"ky", "kx"} <= set(x.axes):
            _image(steps, compressed, dtype)

    call: dict[str, Any] = {"axes": data.axes, "dtype": dtype, "weight_axes": described(factors)}
    call |= {"calibration": region} if region else {}
    if workflow.carry_out(compute, virtual_coils=virtual_coils, energy=share, **call):
        _review(workflow)
        if simulate:
            workflow.outcome.summary["simulated_rank"] = simulation.MODES
    return workflow.outcome


def _open_noise(workflow: Workflow, given: Any, coils: int) -> Named:
    """Open a noise scan as (coil, sample). The coils come first, unless an axis has their name."""
    view = workflow.open("noise", given)
    names = axis_names([*map(str, view.dims)])
    at = names.index("coil") if "coil" in names else 0
    if view.ndim < 2 or view.shape[at] != coils or math.prod(view.shape) < coils**2:
        raise InputValueError(
            f"noise has the shape {view.shape}. Expected {coils} coils by as many samples or more"
        )
    if view.ndim > 2:
        view, at = (
            view.transpose(at, *(axis for axis in range(view.ndim) if axis != at)).merge(
                tuple(range(1, view.ndim))
            ),
            0,
        )
    return Named(view, ("sample", "coil") if at else ("coil", "sample"))


def _region(given: Any, sizes: Mapping[str, int]) -> dict[str, int]:
    """Give the calibration region's length along each axis of k-space. One that is too long is cut."""
    lengths, axes = checked("calibration", given, integers), [axis for axis in _SPACE if axis in sizes]
    if not axes or len(lengths) not in (1, len(axes)) or min(lengths) < 1:
        raise InputValueError(
            f"calibration={given!r}: expected one positive length, or one for each of kz, ky and kx in "
            f"{sizes}"
        )
    return {axis: min(n, sizes[axis]) for axis, n in zip(axes, itertools.cycle(lengths))}


def _centre(x: Named, region: Mapping[str, int]) -> Named:
    starts = {axis: x.sizes[axis] // 2 - n // 2 for axis, n in region.items()}
    spans = (
        slice(starts[axis], starts[axis] + region[axis]) if axis in region else slice(None) for axis in x.axes
    )
    return Named(x.values[tuple(spans)], x.axes)


def _compress(
    steps: Steps,
    x: Named,
    region: Mapping[str, int] | None,
    noise: Named | None,
    wanted: int | None,
    share: float,
    dtype: Any,
) -> Named:
    readout = "kx" if "kx" in x.axes else list(x.others("coil", "slice"))[-1]
    slices, coils = {a: n for a, n in x.sizes.items() if a == "slice"}, x.sizes["coil"]
    lines = x.others("coil", readout)
    rows = x.along(*lines, "coil", readout)
    used = _centre(x, region).along(*lines, "coil", readout) if region else rows
    summed = steps.product("work/lines", (*lines, *_PAIR), dcgemm.Job.herk, used, dtype=dtype)
    for axis in summed.others("slice", *_PAIR):
        summed = _summed_along(steps, summed, axis)
    whitening = [] if noise is None else [_whitening(steps, noise, dtype)]
    covariance = steps.map("work/covariance", _whitened, [summed, *whitening], summed.sizes, complex, _PAIR)

    shares = steps.map(
        "energy", _energies, {covariance: _PAIR}, slices | {"component": coils}, float, ["component"]
    )
    kept = wanted or (coils if steps.job.planning else int((_least_kept(shares) < share - 1e-9).sum() + 1))
    sizes, components = slices | {"virtual_coil": kept, "coil": coils}, functools.partial(_components, kept)
    operands = dict.fromkeys([covariance, *whitening], _PAIR)
    matrix = steps.map("matrix", components, operands, sizes, dtype, ["virtual_coil", "coil"])
    left = matrix.along(*lines, "virtual_coil", "coil")
    return steps.product(
        "kspace", (*lines, "virtual_coil", readout), dcgemm.Job.gemm, left, rows, dtype=dtype
    )


def _summed_along(steps: Steps, x: Named, axis: str) -> Named:
    """Store the sum in double precision, as a product with ones."""
    *batch, last = x.others(axis)
    ones = dcgemm.generated(lambda _: 1.0, x.sizes[axis], float, key="ones")
    return steps.product(
        f"work/sum_{len(batch)}", (*batch, last), dcgemm.Job.gemm, ones, x.along(*batch, axis, last)
    )


def _whitening(steps: Steps, noise: Named, dtype: Any) -> Named:
    [(axis, samples)] = noise.others("coil").items()
    summed = steps.product("work/noise", _PAIR, dcgemm.Job.herk, noise.along("coil", axis), dtype=dtype)
    return steps.map(
        "work/whitening", functools.partial(_inverse_root, samples), [summed], summed.sizes, complex, _PAIR
    )


def _inverse_root(samples: int, summed: Array) -> Array:
    """Compute Ψ^(−1/2), but with zero for dead coils, whose noise would be raised from nothing."""
    if not np.isfinite(summed).all() or not summed.any():
        raise InputValueError("noise is all zero, or has NaN or infinity")
    values, vectors = np.linalg.eigh(summed.astype(complex) / samples)
    live = values > 1e-6 * values[-1]
    return np.asarray(vectors[:, live] / np.sqrt(values[live]) @ vectors[:, live].conj().T)


def _whitened(summed: Array, whitening: Array | None = None) -> Array:
    if not np.isfinite(summed).all():
        raise InputValueError("kspace has NaN or infinity. Flag those samples, and repeat with overwrite")
    return summed if whitening is None else np.asarray(whitening @ summed @ whitening.conj().mT)


def _energies(covariance: Array) -> Array:
    values = np.maximum(np.linalg.eigvalsh(covariance)[..., ::-1], 0)
    return np.asarray(values / np.maximum(values.sum(axis=-1, keepdims=True), np.finfo(float).tiny))


def _components(kept: int, covariance: Array, whitening: Array | None = None) -> Array:
    vectors = np.linalg.eigh(covariance)[1][..., ::-1][..., :kept]
    # An eigenvector's phase is free. With its largest element real, like slices get like matrices.
    largest = np.take_along_axis(vectors, abs(vectors).argmax(axis=-2, keepdims=True), axis=-2)
    matrix: Array = (vectors.conj() * largest / abs(largest)).mT
    return matrix if whitening is None else np.asarray(matrix @ whitening)


def _least_kept(shares: Named) -> Array:
    """Find, for 1, 2, … virtual coils, the share of the energy that they keep in the worst slice with any."""
    least, step = (
        np.ones(shares.sizes["component"]),
        block_shape([shares.sizes.get("slice", 1)], 32 * shares.sizes["component"])[0],
    )
    for start in range(0, shares.sizes.get("slice", 1), step):
        kept = shares.read(["slice", "component"], (slice(start, start + step),)).cumsum(axis=1)
        least = np.minimum(least, np.where(kept > 0, kept, 1).min(axis=0))
    return least


def _image(steps: Steps, x: Named, dtype: Any) -> None:
    for axis in [axis for axis in reversed(_SPACE) if axis in x.axes]:
        other = "ky" if axis == "kx" else "x"  # the columns, which had better be many
        axes = *x.others(axis, other), axis, other
        transform = dcgemm.fourier(x.sizes[axis], inverse=True, centred=True, dtype=dtype)
        x = steps.product(f"work/{axis}", axes, dcgemm.Job.gemm, transform, x.along(*axes), dtype=dtype)
        x = x.renamed(**{axis: _SPACE[axis]})
    space = {axis: x.sizes[axis] for axis in _SPACE.values() if axis in x.axes}
    sizes, combined = x.others("virtual_coil", *space) | space, functools.partial(np.linalg.norm, axis=-1)
    steps.map("image", combined, {x: ["virtual_coil"]}, sizes, np.finfo(dtype).dtype)


def _review(workflow: Workflow) -> None:
    kept, virtual = _least_kept(workflow.result("energy")), workflow.outcome["matrix"].shape[-2]
    workflow.outcome.summary |= {"virtual_coils": virtual, "energy_kept": kept[virtual - 1].item()}
    if workflow.plot:
        image = workflow.result("image").values if "image" in workflow.outcome.group else None
        middle = image and np.asarray(image[(*(length // 2 for length in image.shape[:-2]), ...)])
        workflow.draw(kept, virtual, middle)
