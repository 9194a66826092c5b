"""The compiled loops of products from residues. Each takes complex numbers as pairs of reals."""

import functools
import math
from typing import Any

import numpy as np
from numba import types

from dcgemm.backends import residues
from dcgemm.backends.cpu.int8 import panels, tile
from dcgemm.backends.cpu.int8.panels import AREA, multiply_panels, run_from, wanted
from dcgemm.backends.cpu.int8.tile import begin, end, pack_cell
from dcgemm.backends.cpu.int8.units import CELL, TILE, Unit
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.model import Side
from dcgemm.backends.residues import DIGIT_BITS, GREATEST_SQUARE, LEAST_SQUARE, Residues
from dcgemm.core.arrays import Array

_STRIP = 8 * TILE  # elements whose digits, or sums of weights, stay in L1


@functools.cache
def pad_kernel(unit: Unit, system: Residues, side: Side) -> Kernel:
    """Compile the scaling, rounding and reducing of a block of (batch, K, real rows)."""
    number, cell_bytes, which = unit.number, unit.cell_bytes, int(side)
    parts, digits, count = system.parts, system.digits, len(system.moduli)

    def reduce(
        values: Array, planes: Array, scales: Array, of_digits: Array, moduli: Any, norm: float, grain: float
    ) -> None:
        _, depth, reals = values.shape
        rows, cells = scales.shape[1], planes.shape[4] // cell_bytes
        factors, scaled = np.empty(rows * parts), np.empty((_STRIP, parts))
        split = np.empty((parts, digits, _STRIP), np.float32)
        found = np.empty((parts * count + 1, CELL * TILE), np.int8)
        begin((number,), ())
        for batch in range(len(values)):
            squares, largest = np.zeros(rows * parts), np.zeros(rows * parts)
            for k in range(depth):
                for at in range(reals):
                    squares[at] += float(values[batch, k, at]) ** 2
                    largest[at] += abs(values[batch, k, at])
            for row in range(rows):
                own = slice(row * parts, (row + 1) * parts)
                square, factor = squares[own].sum(), 0.0
                scales[batch, row] = np.nan if largest[own].sum() else 0
                if LEAST_SQUARE < square < GREATEST_SQUARE:
                    factor = math.ldexp(0.5, math.frexp(norm / math.sqrt(square))[1])
                    scales[batch, row] = 1 / factor
                factors[own] = factor

            for cell in range(-(-depth // CELL)):
                for panel in range(rows // TILE):
                    own_factors = factors[panel * TILE * parts :][: TILE * parts]
                    for first in range(0, CELL * TILE, _STRIP):
                        step, lines = cell * CELL + first // TILE, scaled.reshape(-1, TILE * parts)
                        steps, width = (
                            min(len(lines), depth - step),
                            min(TILE * parts, reals - panel * TILE * parts),
                        )
                        if steps < len(lines) or width < TILE * parts:
                            lines[:] = 0
                        for k in range(steps):
                            given = values[batch, step + k, panel * TILE * parts :]
                            for at in range(width):
                                lines[k, at] = given[at] * own_factors[at] if own_factors[at] else 0

                        magnitudes = found[parts * count, first:]
                        for at in range(_STRIP):
                            size = 0.0
                            for part in range(parts):
                                size += abs(scaled[at, part])
                                rest = np.rint(scaled[at, part])
                                for digit in range(digits - 1, 0, -1):
                                    taken = np.rint(rest * (1 / (1 << DIGIT_BITS * digit)))
                                    split[part, digit, at] = taken
                                    rest -= taken * (1 << DIGIT_BITS * digit)
                                split[part, 0, at] = rest
                            magnitudes[at] = np.int32(min(size * grain, 127.0))
                        for row in range(TILE):  # a row of zeros has no error, so it passes every guard
                            if not own_factors[row * parts]:
                                magnitudes[row : max(steps, 0) * TILE : TILE] = 127

                        for which_modulus in range(count):
                            modulus, weights = np.float32(moduli[which_modulus]), of_digits[which_modulus]
                            inverse = np.float32(1) / modulus
                            one, other = (
                                found[parts * which_modulus, first:],
                                found[parts * which_modulus + 1, first:],
                            )
                            for at in range(_STRIP):
                                x, y = split[0, 0, at], weights[1, 0] * split[parts - 1, 0, at]
                                for digit in range(1, digits):
                                    x += weights[0, digit] * split[0, digit, at]
                                    y += weights[1, digit] * split[parts - 1, digit, at]
                                if parts == 2:
                                    other[at] = np.int32(x - y - np.rint((x - y) * inverse) * modulus)
                                    x += y
                                one[at] = np.int32(x - np.rint(x * inverse) * modulus)

                    for plane in range(len(found)):
                        target = np.intp(planes[batch, plane, cell // cells, panel].ctypes.data)
                        source = np.intp(found[plane].ctypes.data)
                        pack_cell((number, which, 1), (source, TILE, target + cell % cells * cell_bytes))
        end((number,), ())

    real = np.finfo(system.dtype).dtype
    arrays = _dense(real, 3), types.int8[:, :, :, :, ::1], types.float64[:, ::1], _dense(np.float32, 3)
    variant = number, which, parts, real.itemsize, stamp(tile, residues)
    constants = types.UniTuple(types.intp, count), types.float64, types.float64
    return compile_variant(reduce, variant, *arrays, *constants, fuse=True)


@functools.cache
def product_kernel(unit: Unit, system: Residues) -> Kernel:
    """Compile `new = old + a·b`. It gives up if a product of magnitudes is under `least`."""
    number, cell_bytes, cache_bytes = unit.number, unit.cell_bytes, unit.cache_bytes
    parts, count = system.parts, len(system.moduli)

    def product(
        a: Array,
        b: Array,
        a_scales: Array,
        b_scales: Array,
        old: Array,
        new: Array,
        has_old: bool,
        depth: int,
        highest: int,
        least: int,
        weights: Array,
        moduli: Any,
        room: Array,
        cancelled: Array,
        failed: Array,
    ) -> None:
        down, across, panel_depth = a.shape[3], b.shape[3], a.shape[4] // cell_bytes * CELL
        heads, tails = np.empty((parts, _STRIP)), np.empty((parts, _STRIP))
        whole_head, whole_tail = weights[count, 0]
        inverse = 1 / (whole_head + whole_tail)
        begin((number,), ())
        for batch in range(len(new)):
            # Plane −1 holds the magnitudes, whose sums of 32 bits borrow the room of the first residues.
            for plane in range(-1 if least else 0, parts * count):
                modulus, start = (moduli[plane // parts], plane * AREA) if plane >= 0 else (0, 0)
                for panel in range(a.shape[2]):
                    if not (cancelled[0] or failed[0]):
                        cells = -(-min(panel_depth, depth - panel * panel_depth) // CELL)
                        left, right = a[batch, plane, panel], b[batch, plane, panel]
                        limits = cache_bytes, TILE, highest
                        multiply_panels(number, left, right, cells, limits, room, start, panel, modulus)
                for i in range(0 if modulus else down):
                    for j in range(wanted(i, across, TILE, highest)):
                        sums, smallest = room[i * across + j].view(np.int32), np.int32(least)
                        for at in range(AREA):
                            smallest = min(smallest, sums[at])
                        failed[0] |= smallest < least and not cancelled[0]
            if cancelled[0] or failed[0]:
                break

            for top in range(0, new.shape[1], TILE):
                for j in range(wanted(top // TILE, across, TILE, highest)):
                    for first in range(0, AREA, _STRIP):
                        found = room[top // TILE * across + j, first:]
                        heads[:], tails[:] = 0, 0
                        for which in range(count):
                            one, other = (
                                found[parts * which * AREA :],
                                found[(parts * which + parts - 1) * AREA :],
                            )
                            (head, tail), (second_head, second_tail) = weights[which, 0], weights[which, 1]
                            for at in range(_STRIP):
                                x = float(np.int32(one[at] + other[at] * (parts - 1)))
                                heads[0, at] += x * head
                                tails[0, at] += x * tail
                                if parts == 2:
                                    y = float(np.int32(one[at] - other[at]))
                                    heads[1, at] += y * second_head
                                    tails[1, at] += y * second_tail
                        for k in range(min(_STRIP // TILE, new.shape[1] - top - first // TILE)):
                            row = top + first // TILE + k
                            there, here = (
                                run_from(old[batch, row], j * TILE * parts),
                                run_from(new[batch, row], j * TILE * parts),
                            )
                            scale, column_scales = a_scales[batch, row], run_from(b_scales[batch], j * TILE)
                            for at in range(min(TILE, new.shape[2] // parts - j * TILE)):
                                for part in range(parts):
                                    head, tail = heads[part, k * TILE + at], tails[part, k * TILE + at]
                                    turns = np.rint(head * inverse)
                                    value = (head - turns * whole_head) + (tail - turns * whole_tail)
                                    before = there[at * parts + part] if has_old else 0
                                    here[at * parts + part] = before + value * scale * column_scales[at]
        end((number,), ())

    real = np.finfo(system.dtype).dtype
    factors = *[strided(np.int8, 5)] * 2, *[strided(np.float64, 2)] * 2
    sums = strided(real, 3), strided(real, 3, writable=True)
    constants = types.boolean, *[types.intp] * 3, _dense(np.float64, 3), types.UniTuple(types.intp, count)
    others = types.int8[:, ::1], strided(np.uint8, 1), types.boolean[::1]
    variant = number, cache_bytes, parts, real.itemsize, stamp(tile, panels, residues)
    return compile_variant(product, variant, *factors, *sums, *constants, *others, fuse=True)


def _dense(dtype: Any, ndim: int) -> Any:
    return strided(dtype, ndim).copy(layout="C")
