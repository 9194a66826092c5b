"""Sketches of matrices in double precision. Plain loops: no tuned kernel, and no BLAS with its threads.

A sketch has the shape (*batch, groups, fields, rows). It condenses each group of columns of a row into the
fields below, with every column weighted by the inverse of its scale.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, cells, index, leading, size_of, whole

# Fields 0 to 3 are the real and imaginary parts of the products with two probes.
NORM, TOTAL = 4, 5  # of the magnitudes Σ|a||b|: at least their 2-norm, and their sum
PEAK = 6  # how large the running sums along K became
MISSED = 7  # the number of finite elements in rows and columns that can have none
DUE, STRAY = 8, 9  # the numbers of other elements that are not finite: in c, and in the result
FACTOR_FIELDS, FIELDS = 6, 10

TILE = 1 << 16  # elements
_RUN, _STRIP = 512, 16  # the columns and rows that stay in cache while all groups pass


@dataclass(frozen=True)
class Tile:
    """A small part of a matrix, with zeros in place of NaN and infinity."""

    batch: tuple[slice, ...]  # the matrices of the patch that it belongs to
    rows: slice
    columns: slice
    planes: Array  # real part, imaginary part and modulus
    blind: Array | None  # where the values were not finite, if anywhere

    @property
    def moduli(self) -> Array:
        moduli: Array = self.planes[2]
        return moduli


def tiles(values: Array, place: Region, shared: list[bool], conjugate: bool, buffer: Array) -> Iterator[Tile]:
    """Cut up values that lie at `place`, and are `shared` by all matrices along some batch axes.

    Each tile takes the place of the last in `buffer`, which holds 3·TILE doubles.
    """
    *outer, length = values.shape
    run = min(length, max(_RUN, TILE // math.prod(outer)))
    for part in cells(whole(values.shape), leading((*outer, run), TILE)):
        flat, given = buffer[: 3 * size_of(part)].reshape(3, -1), values[index(part)]
        planes = flat.reshape(3, *given.shape)
        planes[0], planes[1] = given.real, given.imag if given.dtype.kind == "c" else 0
        if conjugate:
            planes[1] *= -1
        blind = ~np.isfinite(planes[2]) if _take_moduli(flat) else None
        if blind is not None:
            np.copyto(planes, 0, where=blind)
        *batch, rows, columns = index(placed(part, place))
        spread = tuple(slice(None) if by_all else span for span, by_all in zip(batch, shared, strict=True))
        yield Tile(spread, rows, columns, planes, blind)


def placed(region: Region, frame: Region) -> Region:
    """The inverse of `within`, cropped to the frame."""
    return tuple(outer[span.start : span.stop] for span, outer in zip(region, frame, strict=True))


@dataclass(frozen=True)
class Probes:
    phases: Array  # (4, columns): two numbers of modulus 1, so that a lone error shows at its full size
    weights: Array  # (*batch, columns)
    width: int  # of a group

    @classmethod
    def draw(cls, seed: list[int], weights: Array, width: int) -> "Probes":
        angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, (2, weights.shape[-1]))
        return cls(np.array([part(angle) for angle in angles for part in (np.cos, np.sin)]), weights, width)

    def add(self, sketch: Array, tile: Tile, factor: complex, field: int = NORM) -> None:
        """Add the sketch of factor·tile. Its norm goes to `field`."""
        weights = self.weights.reshape(-1, self.weights.shape[-1])
        _probe(*_flattened(sketch, tile), self.phases, weights, self.width, complex(factor), field)

    def count(self, sketch: Array, tile: Tile, field: int, marked: Array) -> None:
        groups = np.arange(tile.columns.start, tile.columns.stop) // self.width
        counts = np.add.reduceat(marked, np.unique(groups, return_index=True)[1], axis=-1, dtype=float)
        sketch[tile.batch][..., groups[0] : groups[-1] + 1, field, tile.rows] += counts.mT


def add_product(sketch: Array, tile: Tile, factor: Array) -> None:
    """Add the sketch of tile·B, given that of B."""
    _multiply(*_flattened(sketch, tile), factor.reshape(-1, *factor.shape[-3:]))


def _flattened(sketch: Array, tile: Tile) -> tuple[Any, ...]:
    """With one batch axis, and the pairs of the sketch's and the tile's matrices that go together."""
    targets, sources = (
        np.arange(math.prod(s)).reshape(s) for s in (sketch.shape[:-3], tile.moduli.shape[:-2])
    )
    pairs = np.stack([x.ravel() for x in np.broadcast_arrays(targets[tile.batch], sources)], axis=1)
    planes = tile.planes.reshape(3, -1, *tile.planes.shape[-2:])
    return sketch.reshape(-1, *sketch.shape[-3:]), planes, pairs, tile.rows.start, tile.columns.start


def _compiled(function: Callable[..., Any]) -> Any:
    # Sums may be reordered, so that they vectorise. Nothing is assumed about NaN.
    kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: compile in every process
        kernel.enable_caching()
    return kernel


@_compiled
def _take_moduli(planes: Array) -> int:
    """Returns the number that are not finite. `hypot` would not vectorise."""
    real, imag, moduli, blind = planes[0], planes[1], planes[2], 0
    for i in range(len(moduli)):
        x, y = abs(real[i]), abs(imag[i])
        low, high = (x, y) if x < y else (y, x)
        moduli[i] = high * math.sqrt(1 + (low / high) ** 2) if low else high
        blind += not moduli[i] < math.inf
    return blind


@_compiled
def _probe(
    sketch: Array,
    planes: Array,
    pairs: Array,
    top: int,
    left: int,
    phases: Array,
    weights: Array,
    width: int,
    factor: complex,
    field: int,
) -> None:
    right, gain = left + planes.shape[3], abs(factor)
    for target, source in pairs:
        for group in range(left // width, (right - 1) // width + 1):
            start, stop = max(left, group * width), min(right, (group + 1) * width)
            weight, span, out = (
                weights[target, start:stop],
                slice(start - left, stop - left),
                sketch[target, group],
            )
            c0, s0 = phases[0, start:stop], phases[1, start:stop]
            c1, s1 = phases[2, start:stop], phases[3, start:stop]
            for i in range(planes.shape[2]):
                real, imag = planes[0, source, i, span], planes[1, source, i, span]
                moduli = planes[2, source, i, span]
                re0 = im0 = re1 = im1 = total = squares = 0.0
                for j in range(len(weight)):
                    re, im = real[j] * weight[j], imag[j] * weight[j]
                    re0 += re * c0[j] - im * s0[j]
                    im0 += re * s0[j] + im * c0[j]
                    re1 += re * c1[j] - im * s1[j]
                    im1 += re * s1[j] + im * c1[j]
                    total += moduli[j] * weight[j]
                shrink = 1 / max(total, 1e-300)  # keeps the squares in range
                for j in range(len(weight)):
                    squares += min(moduli[j] * weight[j] * shrink, 1.0) ** 2
                first, second, row = factor * complex(re0, im0), factor * complex(re1, im1), top + i
                out[0, row] += first.real
                out[1, row] += first.imag
                out[2, row] += second.real
                out[3, row] += second.imag
                out[field, row] = math.hypot(out[field, row], gain * math.sqrt(squares) / shrink)
                if field == NORM:
                    out[TOTAL, row] += gain * total


@_compiled
def _multiply(sketch: Array, planes: Array, pairs: Array, top: int, left: int, factor: Array) -> None:
    height, span = planes.shape[2], slice(left, left + planes.shape[3])
    for target, source in pairs:
        for strip in range(0, height, _STRIP):
            for group in range(sketch.shape[1]):
                y, out = factor[target, group], sketch[target, group]
                c0, s0, c1, s1 = y[0, span], y[1, span], y[2, span], y[3, span]
                norms, totals = y[NORM, span], y[TOTAL, span]
                for i in range(strip, min(strip + _STRIP, height)):
                    real, imag, moduli = planes[0, source, i], planes[1, source, i], planes[2, source, i]
                    # A sum for each real product, so that none waits for another.
                    rc0 = rs0 = ic0 = is0 = rc1 = rs1 = ic1 = is1 = norm = total = 0.0
                    for k in range(len(real)):
                        re, im = real[k], imag[k]
                        rc0, rs0, ic0, is0 = (
                            rc0 + re * c0[k],
                            rs0 + re * s0[k],
                            ic0 + im * c0[k],
                            is0 + im * s0[k],
                        )
                        rc1, rs1, ic1, is1 = (
                            rc1 + re * c1[k],
                            rs1 + re * s1[k],
                            ic1 + im * c1[k],
                            is1 + im * s1[k],
                        )
                        norm, total = norm + moduli[k] * norms[k], total + moduli[k] * totals[k]
                    row = top + i
                    out[0, row] += rc0 - is0
                    out[1, row] += rs0 + ic0
                    out[2, row] += rc1 - is1
                    out[3, row] += rs1 + ic1
                    out[NORM, row] += norm
                    out[TOTAL, row] += total
                    reach = abs(out[0, row]) + abs(out[1, row]) + abs(out[2, row]) + abs(out[3, row])
                    out[PEAK, row] = max(out[PEAK, row], reach)
