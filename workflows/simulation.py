"""Seeded inputs of any size, with known answers. Each is stored beside the output, as OUT-input.zarr."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import zarr

import dcgemm
from dcgemm.core.options import checked, size_in_bytes
from dcgemm.errors import InputValueError

from .geometry import SPEED_OF_LIGHT, toward
from .named import Array, Named, block_shape, first
from .steps import Steps
from .workflow import Workflow

INTEGRATION = 4096
SCAN = np.column_stack([np.arange(-60.0, 61), np.zeros(121)])  # azimuth and elevation
SOURCES = [
    {"l": -0.3, "m": 0.2, "power": 10.0},
    {"l": 0.55, "m": 0.45, "power": 7.0},
    {"l": 0.1, "m": -0.7, "power": 5.0},
]
MODES = 4

_SEEDED_BYTES = 64 << 10  # which stay in the cache while they are made
_ANTENNAS = _CHANNELS = 64
_FIRST, _WIDTH = 1.4e9, 100e3
_FREQUENCIES = _FIRST + _WIDTH * np.arange(_CHANNELS)
_LINE = np.outer(np.arange(_ANTENNAS), [1.0, 0, 0])
_HALF_WAVES = _LINE * SPEED_OF_LIGHT / _FIRST / 2
_TARGET, _JAMMER = toward(np.radians([10.0, 15.0]), 0)


def refuse(**supplied: Any) -> None:
    for name, value in supplied.items():
        if value is not None:
            raise InputValueError(f"simulate makes its own input, so {name} cannot be given too")


def delayed_source(workflow: Workflow, size: Any) -> tuple[Any, float, float, Array]:
    """Antennas 20 m apart from west to east, and a source 30° west of the zenith. Also gives the delays."""
    positions, source = 20 * _LINE, toward(np.radians(270), np.radians(60))
    return _voltages(workflow, size, positions, [(source, 3)]), _FIRST, _WIDTH, _lateness(source, positions)


def jammed_target(workflow: Workflow, size: Any) -> tuple[Any, float, float, Array]:
    """A line of antennas, a target at azimuth 10°, and a jammer 22 dB stronger in a sidelobe, at 15°."""
    return _voltages(workflow, size, _HALF_WAVES, [(_TARGET, 2), (_JAMMER, 25)]), _FIRST, _WIDTH, _HALF_WAVES


def gains(coefficients: Named, directions: Array) -> dict[str, float]:
    """Of the beam nearest the target, in its worst channel of the first integration."""
    beam = int(np.argmax(directions @ _TARGET))
    block = *first(["time", "channel"], "channel"), slice(beam, beam + 1)
    used = coefficients.read(["time", "channel", "beam", "antenna"], block)[0, :, 0]
    target, jammer = (
        20 * np.log10(abs(np.vecdot(used, _response(source, _HALF_WAVES, _FREQUENCIES).T)))
        for source in (_TARGET, _JAMMER)
    )
    return {"target_gain_db": round(target.min().item(), 3), "jammer_gain_db": round(jammer.max().item(), 1)}


def sky(workflow: Workflow, size: Any) -> tuple[Any, Array, Array]:
    """Three sources over 48 scattered antennas, in four channels. Also gives frequencies and positions."""
    frequencies = 60e6 + 2e6 * np.arange(4)
    positions = np.random.default_rng(0).uniform(-1, 1, (48, 3)) * [30, 30, 0.5]
    model = 20 * np.eye(48, dtype=complex)
    for source in SOURCES:
        direction = np.array([source["l"], source["m"], np.sqrt(1 - source["l"] ** 2 - source["m"] ** 2)])
        a = _response(direction, positions, frequencies).T
        model = model + source["power"] * a[:, :, None] * a[:, None, :].conj()

    def slots(random: np.random.Generator, count: int) -> Array:
        noise = 0.2 * _gaussian(random, (count, *model.shape))
        return np.asarray(model + noise + noise.conj().mT)

    sizes = {"channel": 4, "antenna": 48, "antenna_2": 48}
    return _store(workflow, size, 1 << 18, "time", sizes, np.complex64, slots), frequencies, positions


def phantom(workflow: Workflow, size: Any) -> Any:
    """Slices of `ellipses()`, seen by 12 coils whose sensitivities mix `MODES` smooth ones."""
    y, x = np.ogrid[-1:1:128j, -1:1:96j]
    corners = [(-1, -1), (-1, 1), (1, -1), (1, 1)]
    modes = np.array([np.exp(1.5 * (a * y + b * x) + 1j * (a * x - b * y)) for a, b in corners])
    mixing = np.linalg.qr(_gaussian(np.random.default_rng(0), (12, MODES)))[0]
    images = np.tensordot(mixing, modes / np.linalg.norm(modes, axis=0), 1) * ellipses()
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2))

    def slices(random: np.random.Generator, count: int) -> Array:
        return np.asarray(kspace + 1e-3 * _gaussian(random, (count, *kspace.shape)))

    return _store(workflow, size, 4 << 20, "slice", {"coil": 12, "ky": 128, "kx": 96}, np.complex64, slices)


def ellipses() -> Array:
    y, x = np.ogrid[-1:1:128j, -1:1:96j]
    shapes = [
        (0, 0, 0.9, 0.85, 1),
        (0, 0, 0.82, 0.75, -0.6),
        (-0.3, 0.25, 0.25, 0.2, 0.4),
        (0.35, -0.2, 0.2, 0.3, -0.3),
    ]
    return np.asarray(sum(level * (np.hypot((y - v) / h, (x - u) / w) < 1) for v, u, h, w, level in shapes))


def _lateness(direction: Array, positions: Array) -> Array:
    return np.asarray(-positions @ direction / SPEED_OF_LIGHT)


def _response(direction: Array, positions: Array, frequencies: Array) -> Array:
    """By (antenna, channel)."""
    return np.asarray(np.exp(-2j * np.pi * np.outer(_lateness(direction, positions), frequencies)))


def _gaussian(random: np.random.Generator, shape: Sequence[int]) -> Array:
    return random.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def _voltages(workflow: Workflow, size: Any, positions: Array, sources: Sequence[tuple[Array, float]]) -> Any:
    responses = [(level * _response(s, positions, _FREQUENCIES)).astype(np.complex64) for s, level in sources]

    def samples(random: np.random.Generator, count: int) -> Array:
        # The receivers' noise is uniform in ±4, since random bytes are ten times as quick as Gaussians.
        noise = random.bit_generator.random_raw(count * _ANTENNAS * _CHANNELS // 4).view(np.int8)
        total = (noise.reshape(count, *sizes.values()) + np.float32(0.5)) / np.float32(32)
        for response in responses:
            total.view(np.complex64)[..., 0] += _gaussian(random, (count, 1, _CHANNELS)) * response
        return np.asarray(np.rint(total, out=total).clip(-127, 127, out=total), np.int8)

    sizes = {"antenna": _ANTENNAS, "channel": _CHANNELS, "part": 2}
    return _store(workflow, size, 64 << 20, "time", sizes, np.int8, samples)


def _store(
    workflow: Workflow,
    size: Any,
    default: int,
    axis: str,
    inner: dict[str, int],
    dtype: Any,
    make: Callable[[np.random.Generator, int], Array],
) -> Any:
    """As many items along `axis` as fit in `size`."""
    item_bytes = int(np.prod(list(inner.values()))) * np.dtype(dtype).itemsize
    count = max(1, (default if size is True else checked("simulate", size, size_in_bytes)) // item_bytes)
    sizes = {axis: count} | inner
    shape, chunks = (count, *inner.values()), (*block_shape([count], item_bytes), *inner.values())
    if workflow.options.dry_run:
        return zarr.create_array({}, shape=shape, chunks=chunks, dtype=dtype, dimension_names=list(sizes))
    shared = {
        name: workflow.given.get(name) for name in ("memory", "overwrite", "progress", "storage_options")
    }
    maker = Workflow(
        f"simulate {workflow.name}", f"{workflow.path.removesuffix('.zarr')}-input.zarr", None, shared
    )

    def items_of(numbers: Array) -> Array:
        """Each run of `seeded` items has its own seed, so that the budget does not change them."""
        start, seeded = int(numbers[0]), max(1, _SEEDED_BYTES // item_bytes)
        seeds = range(start - start % seeded, start + len(numbers), seeded)
        made = np.concatenate([make(np.random.default_rng(seed), seeded) for seed in seeds])
        return made[start % seeded :][: len(numbers)]

    def compute(steps: Steps) -> None:
        numbers = Named(dcgemm.generated(np.float64, count, float, key="numbers"), (axis,))
        steps.map("data", items_of, {numbers: ()}, sizes, dtype, list(inner), chunks=chunks)

    maker.carry_out(compute, simulate=count)
    return maker.outcome["data"]
