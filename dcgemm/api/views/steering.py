"""Steering matrices, made block by block from directions that may themselves be stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dcgemm.api.arguments.dtypes import complex_type
from dcgemm.api.arguments.operands import Opener
from dcgemm.api.types import OperandLike
from dcgemm.api.views.generated import BLOCK, SCRATCH
from dcgemm.api.views.view import View, anchored, view_of
from dcgemm.backends.cpu.phasors import phasors
from dcgemm.core.arrays import Array, DType, Piece, Reused
from dcgemm.core.layout import Layout
from dcgemm.core.options import checked
from dcgemm.core.region import Region, ceil_div, cells, cut, index, leading, shape_of, within
from dcgemm.core.units import product_of, units_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource, carried
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source, read_whole
from dcgemm.io.views.base import SourceView


def steering(
    directions: OperandLike,
    positions: ArrayLike,
    wavelength: ArrayLike = 1,
    *,
    dtype: DTypeLike = "complex64",
) -> View:
    """Make the steering matrix of an array of antennas, as an operand that is never stored.

        view[…, p, a] = exp(+2πi·directions[p]·positions[a]/wavelength[…])

    Parameters
    ----------
    directions
        Direction cosines, of shape (P, D). It is any dense operand, and is read as it is needed.
    positions
        The antennas' positions, of shape (A, D).
    wavelength
        One wavelength or an array of them, in the unit of the positions, unless both are quantities.
    dtype
        Either complex64 or complex128.

    Returns
    -------
    View
        An operand of shape `(*wavelength.shape, P, A)`.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> weights = dcgemm.steering([[0.0], [0.5]], [[0.0], [1.0]], wavelength=1)
    >>> abs(dcgemm.gemm(weights, np.ones(2)).array).round(3)
    array([2., 0.])
    """
    places, lengths = _in_one_unit(positions, wavelength)
    if not lengths.all():
        raise InputValueError("wavelength holds a zero")
    return view_of(partial(_steering, anchored(directions), places, lengths, complex_type(dtype)))


@dataclass(frozen=True)
class Steering(SourceView):
    """Its source is the directions."""

    positions: Array
    wavelength: Array
    kind: DType

    @property
    def dtype(self) -> DType:
        return self.kind

    @property
    def layout(self) -> Layout:
        given, dtype, antennas = self.source.layout, self.kind, len(self.positions)
        return Layout(
            (*self.wavelength.shape, given.shape[0], antennas),
            dtype.itemsize,
            (*[1] * self.wavelength.ndim, given.unit[0], 1),
            given.byte_seconds,
            unit_seconds=3e-9 * given.unit[0],
            scratch=given.scratch + self._rows * given.shape[1] * 8 + SCRATCH,
            exact=True,
            resident=given.resident,
            stored_ratio=given.shape[1] * given.itemsize / (max(antennas, 1) * dtype.itemsize),
        )

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.source, ArraySource(self.positions), ArraySource(self.wavelength)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        (*batch, rows, columns), room, for_turns = region, Reused(), Reused()
        for band in cut(rows, self._rows):
            directions = read_whole(
                self.source, (band, range(self.positions.shape[1])), context.beside("steering")
            )
            wanted = (*batch, band, columns)
            for part in cells(wanted, leading(shape_of(wanted), BLOCK)):
                *_, some, _ = within(part, wanted)
                # Made transposed, which is the order that pads keep.
                shape = (*shape_of(part[:-2]), len(part[-1]), len(some))
                scaled = self.positions[index(part[-1:])] / self.wavelength[index(part[:-2])][..., None, None]
                turns = np.matmul(
                    scaled, directions[index((some,))].T, out=for_turns.empty(shape, scaled.dtype)
                )
                yield part, phasors(turns, room.empty(shape, self.kind)).mT

    @property
    def _rows(self) -> int:
        unit = self.source.layout.unit[0]
        return unit * ceil_div(BLOCK, unit)


def _steering(given: Any, positions: Array, wavelength: Array, dtype: DType, opener: Opener) -> Operand:
    x = opener(given)
    if x.stored.dtype.kind not in "iuf":
        raise InputTypeError(f"the directions hold {x.stored.dtype}, not real numbers")
    if x.units:
        raise InputValueError(f"the directions have the unit {product_of(x.units)!r}, but cosines have none")
    if len(x.shape) != 2 or positions.shape[1:] != x.shape[1:]:
        raise InputValueError(
            f"directions of shape {x.shape} and positions of shape {positions.shape} must both have "
            "one row for each, with the same number of coordinates"
        )
    labels = (*[AxisLabel()] * wavelength.ndim, x.labels[0], AxisLabel())
    return x.through(Steering(carried(x.stored), positions, wavelength, dtype), ".steering()", labels)


def _in_one_unit(positions: Any, wavelength: Any) -> tuple[Array, Array]:
    given = {"positions": positions, "wavelength": wavelength}
    ours, theirs = (units_of(*named) for named in given.items())
    if ours and theirs and ours != theirs:
        try:
            given["wavelength"] = wavelength.to(ours[0])
        except (AttributeError, TypeError, ValueError):
            raise InputValueError(
                f"positions have the unit {ours[0]!r}, and wavelength has {theirs[0]!r}. "
                "Give both in one unit of length"
            ) from None
    places, lengths = (checked(*named, _finite) for named in given.items())
    return places, lengths


def _finite(given: Any) -> Array:
    values = np.asarray(given).astype(np.float64, casting="same_kind")
    if not np.isfinite(values).all():
        raise ValueError("expected finite numbers")
    return values
