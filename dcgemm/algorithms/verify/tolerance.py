"""Decides which entries of a sketch are more than rounding. docs/verification.md gives the reasons."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dcgemm.algorithms.verify.probes import DUE, MISSED, NORM, PEAK, STRAY, TOTAL
from dcgemm.core.arrays import Array, DType

_PANEL = 256  # a good product sums K in panels of about this length
_MARGIN = 2.5  # for the luck of the probes: errors of half their bound pass it once in 1e20 tries
_DOUBLE = np.finfo(np.float64)
_RANGE = 1e300  # of scales, so that their inverses are normal numbers


@dataclass(frozen=True)
class Tolerance:
    """What rounding may do to one element of a right result."""

    relative: float  # times Σ|a||b|
    drift: float  # times the largest running sum along K
    underflow: float
    overflow: float  # the Σ|a||b| from which it may be infinite

    @classmethod
    def of(
        cls, arithmetic: DType, stored: DType, depth: int, alpha: complex, unit_error: float
    ) -> "Tolerance":
        working = np.finfo(arithmetic)
        kept = np.finfo(stored) if stored.kind in "fc" else _DOUBLE
        eps, gain = float(working.eps), abs(alpha) if depth else 1
        ours = (depth + _PANEL) * float(_DOUBLE.eps)
        return cls(
            relative=(min(depth, _PANEL) / 2 + 8) * eps + unit_error + float(kept.eps) + ours,
            drift=depth / _PANEL * eps,
            underflow=(depth * gain + 2) * 2 * float(working.smallest_subnormal)
            + float(kept.smallest_subnormal),
            overflow=min(float(working.max) * min(gain, 1), float(kept.max)) / 2,
        )


class Scales(NamedTuple):
    """What the first pass learns of a patch. A line is spoilt if NaN or infinity must fill it."""

    columns: Array  # (*batch, N): the sum of Σ|a||b| down each column
    spoilt_rows: Array
    spoilt_columns: Array

    @property
    def weights(self) -> Array:
        """A column that must be zero gets one that shows any error, and leaves room to multiply."""
        scales = np.where(self.columns == 0, _RANGE**-0.5, np.fmax(np.fmin(self.columns, _RANGE), 1 / _RANGE))
        return np.where(self.spoilt_columns, 0, 1 / scales)


@dataclass(frozen=True)
class Judgement:
    bad: Array  # (*batch, rows, groups)
    doubtful: Array  # the same: blinded by values that may rightly not be finite
    error: float
    floor: float


def judge(sketch: Array, scales: Scales, width: int, tolerance: Tolerance) -> Judgement:
    """Of the sketch of alpha·A·B + beta·C − result."""
    fields = np.moveaxis(sketch, -2, 0).mT  # (fields, *batch, rows, groups)

    def by_group(reduction: np.ufunc, columns: Array) -> Array:
        return reduction.reduceat(columns, range(0, columns.shape[-1], width), -1, float)[..., None, :]

    weights = scales.weights
    live = (weights > 0) & (scales.columns != 0)
    residual = np.hypot.reduce(fields[:4]) / np.sqrt(2)
    threshold = tolerance.relative * fields[NORM] + tolerance.drift * np.minimum(fields[PEAK], fields[NORM])
    threshold += tolerance.underflow * by_group(np.hypot, weights * live)
    threshold += _DOUBLE.tiny * by_group(np.maximum, np.where(live, 1, weights))  # our own underflow
    threshold *= _MARGIN

    overflows = fields[NORM] * by_group(np.maximum, np.where(live, 1 / weights, 0)) >= tolerance.overflow
    misplaced = (fields[MISSED] > 0) | (fields[STRAY] < fields[DUE])
    misplaced |= (fields[STRAY] > fields[DUE]) & ~overflows
    blinded = misplaced | (fields[STRAY] > 0)
    probed = ~blinded & ~scales.spoilt_rows[..., None]
    failed = probed & ~((residual <= threshold) & np.isfinite(threshold))

    typical = fields[TOTAL] / np.maximum(by_group(np.add, live), 1)
    measured = probed & (typical > 0)
    errors = np.nan_to_num(residual / typical, copy=False, nan=np.inf, posinf=np.inf)
    # Rounding could hide as much of an error as it shows.
    floors = np.where(failed, threshold, threshold + residual) / typical
    return Judgement(
        bad=misplaced | failed,
        doubtful=blinded & ~misplaced & (width > 1),
        error=np.inf if misplaced.any() else float(errors.max(initial=0, where=measured | failed)),
        floor=float(floors.max(initial=0, where=measured)),
    )
