"""MRI coil compression: the receive coils' principal components, and an image from them.

With x the coils' values at one point of k-space, and W = Ψ^(−1/2) for the noise covariance Ψ, or else I:

    W·(Σ x·xᴴ)·Wᴴ = U·Λ·Uᴴ,    matrix = the first rows of Uᴴ·W,    kspace = matrix·x

Each slice has its own matrix. The image is the root of the sum of squares, over the virtual coils, of the
unitary inverse DFT Σ kspace·exp(+2πi·k·r/n)/√n. Both k and r count from the index n // 2.
"""

import functools
from typing import Any

import numpy as np

import dcgemm
from dcgemm.core.options import checked, count
from dcgemm.errors import InputValueError

from . import simulation
from .job import Job
from .named import BLOCK_BYTES, Array, Axes, Block, Named, block_shape, blocks, named
from .outcome import Outcome
from .steps import Steps
from .weighting import described, factors_of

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
    axes: Axes = None,
    flags: Any = None,
    weights: Any = None,
    weight_axes: Axes = None,
    exclude: Any = None,
    simulate: bool | int | str = False,
    plot: Any = None,
    **options: Any,
) -> Outcome:
    """Keep `virtual_coils`, or as many as hold a share `energy` (0.95). See docs/workflows/coils.md."""
    job = Job("coils", out, plot, options)
    if virtual_coils is not None and energy is not None:
        raise InputValueError("give virtual_coils or energy, not both")
    if simulate:
        simulation.refuse(kspace=kspace, axes=axes)
        kspace = simulation.phantom(job, simulate)
    data = named("kspace", job.open("kspace", kspace), axes, "axes", *_USUAL)
    reserved = "coil_2", "component", "virtual_coil", "kspace", "matrix", "energy", "image", *_SPACE.values()
    data.require("kspace", ["coil"], reserved)
    if data.values.dtype.kind != "c" or not data.others("coil", "slice"):
        raise InputValueError(
            f"kspace is {data.values.dtype}, with the axes {data.sizes}. Expected complex samples for each "
            "coil. dcgemm.samples reads pairs of real numbers as complex"
        )
    coils, dtype = data.sizes["coil"], job.complex_type(data)
    virtual_coils = None if virtual_coils is None else checked("virtual_coils", virtual_coils, count)
    if virtual_coils and virtual_coils > coils:
        raise InputValueError(f"virtual_coils={virtual_coils}, but there are only {coils} coils")
    if not 0 < (share := checked("energy", 0.95 if energy is None else energy, float)) <= 1:
        raise InputValueError(f"energy={energy}: expected a share above 0 and at most 1, such as 0.95")
    if noise is not None:
        noise = named("noise", job.open("noise", noise), None, "dimension names", _USUAL[0])
        if noise.sizes.get("coil") != coils or len(noise.axes) != 2 or min(noise.sizes.values()) < coils:
            raise InputValueError(
                f"noise has the axes {noise.sizes}. Expected {coils} coils by as many samples or more"
            )
    factors = factors_of(job, data, flags, weights, weight_axes, exclude, "coil")
    x = functools.reduce(Named.scaled, factors, data)

    def compute(steps: Steps) -> None:
        compressed = _compress(steps, x, noise, virtual_coils, share, dtype)
        if {"ky", "kx"} <= set(x.axes):
            _image(steps, compressed, dtype)

    call = {"axes": data.axes, "dtype": dtype, "weight_axes": described(factors)}
    if job.carry_out(compute, virtual_coils=virtual_coils, energy=share, **call):
        _review(job)
        if simulate:
            job.outcome.summary["simulated_rank"] = simulation.MODES
    return job.outcome


def _compress(
    steps: Steps, x: Named, noise: Named | None, wanted: int | None, share: float, dtype: Any
) -> Named:
    readout = "kx" if "kx" in x.axes else list(x.others("coil", "slice"))[-1]
    slices, coils = {a: n for a, n in x.sizes.items() if a == "slice"}, x.sizes["coil"]
    lines, square = x.others("coil", readout), dict.fromkeys(_PAIR, coils)
    rows = x.along(*lines, "coil", readout)
    of_lines = steps.product("work/lines", lines | square, dcgemm.herk, rows, dtype=dtype)
    whitening = np.eye(coils) if noise is None else _whitening(steps, noise, dtype)

    def total(block: Block) -> Array:
        shape = list(lines.values())[len(slices) :]
        parts = (
            of_lines.read(of_lines.axes, block + part)
            for part in blocks(shape, block_shape(shape, 16 * coils**2))
        )
        summed = sum(part.sum(axis=tuple(range(len(slices), len(lines))), dtype=complex) for part in parts)
        if not np.isfinite(summed).all():
            raise InputValueError("kspace has NaN or infinity. Flag those samples, and repeat with overwrite")
        return np.asarray(whitening @ summed @ whitening.conj().T)

    item_bytes = max(16 * coils**2, BLOCK_BYTES)  # one slice at a time
    covariance = steps.derive("work/covariance", slices | square, complex, total, 2, item_bytes)

    def energies(block: Block) -> Array:
        values = np.maximum(np.linalg.eigvalsh(covariance.read(covariance.axes, block))[..., ::-1], 0)
        return np.asarray(values / np.maximum(values.sum(axis=-1, keepdims=True), np.finfo(float).tiny))

    shares = steps.derive("energy", slices | {"component": coils}, float, energies, 1, 16 * coils**2)
    kept = wanted or int((_least_kept(shares) < share - 1e-9).sum() + 1)

    def matrices(block: Block) -> Array:
        vectors = np.linalg.eigh(covariance.read(covariance.axes, block))[1][..., ::-1][..., :kept]
        # An eigenvector's phase is free. With its largest element real, like slices get like matrices.
        largest = np.take_along_axis(vectors, abs(vectors).argmax(axis=-2, keepdims=True), axis=-2)
        return np.asarray((vectors.conj() * largest / abs(largest)).mT @ whitening)

    virtual = {"virtual_coil": kept}
    matrix = steps.derive("matrix", slices | virtual | {"coil": coils}, dtype, matrices, 2, 16 * coils**2)
    sizes, left = lines | virtual | {readout: x.sizes[readout]}, matrix.along(*lines, "virtual_coil", "coil")
    return steps.product("kspace", sizes, dcgemm.gemm, left, rows, dtype=dtype)


def _whitening(steps: Steps, noise: Named, dtype: Any) -> Array:
    """Ψ^(−1/2), but zero for dead coils, whose noise would be raised from nothing."""
    [(axis, samples)] = noise.others("coil").items()
    sizes = dict.fromkeys(_PAIR, noise.sizes["coil"])
    rows = noise.along("coil", axis)
    summed = steps.product("work/noise", sizes, dcgemm.herk, rows, dtype=dtype)
    covariance = summed.read(_PAIR) / samples
    if not np.isfinite(covariance).all() or not covariance.any():
        raise InputValueError("noise is all zero, or has NaN or infinity")
    values, vectors = np.linalg.eigh(covariance.astype(complex))
    live = values > 1e-6 * values[-1]
    return np.asarray(vectors[:, live] / np.sqrt(values[live]) @ vectors[:, live].conj().T)


def _least_kept(shares: Named) -> Array:
    """For 1, 2, … virtual coils, the share of the energy that they keep in the worst slice that has any."""
    kept = shares.read(["slice", "component"]).cumsum(axis=1)
    return np.asarray(np.where(kept > 0, kept, 1).min(axis=0))


def _image(steps: Steps, x: Named, dtype: Any) -> None:
    for axis in [axis for axis in reversed(_SPACE) if axis in x.axes]:
        other = "ky" if axis == "kx" else "x"  # the columns, which had better be many
        sizes = x.others(axis, other) | {axis: x.sizes[axis], other: x.sizes[other]}
        transform = dcgemm.fourier(sizes[axis], inverse=True, centred=True, dtype=dtype)
        x = steps.product(f"work/{axis}", sizes, dcgemm.gemm, transform, x.along(*sizes), dtype=dtype)
        x = x.renamed(**{axis: _SPACE[axis]})
    space = {axis: x.sizes[axis] for axis in _SPACE.values() if axis in x.axes}
    sizes = x.others("virtual_coil", *space) | space

    def combined(block: Block) -> Array:
        return np.asarray(np.linalg.norm(x.read([*sizes, "virtual_coil"], block), axis=-1))

    steps.derive("image", sizes, np.finfo(dtype).dtype, combined, 0, 16 * x.sizes["virtual_coil"])


def _review(job: Job) -> None:
    kept, virtual = _least_kept(job.result("energy")), job.outcome["matrix"].shape[-2]
    job.outcome.summary |= {"virtual_coils": virtual, "energy_kept": kept[virtual - 1].item()}
    if job.plot:
        image = job.result("image").values if "image" in job.outcome.group else None
        middle = image and np.asarray(image[(*(length // 2 for length in image.shape[:-2]), ...)])
        job.draw(kept, virtual, middle)
