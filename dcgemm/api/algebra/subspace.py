"""The steps of `svd`: randomised subspace iteration (Halko, Martinsson and Tropp, arXiv:0909.4061).

The first pass multiplies from the left. It so gives each column's mean, and shows which are NaN, at no cost.
It also carries probes that take no part in the iteration, from which the residual is estimated.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dcgemm.algorithms.lapack import qr
from dcgemm.api.algebra.blocks import from_blocks, in_blocks, swapped
from dcgemm.api.algebra.contraction import Term, unmerged
from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.call import Step
from dcgemm.api.gemm import gemm
from dcgemm.api.program import Steps, labelled
from dcgemm.api.result import Result
from dcgemm.api.views import arithmetic
from dcgemm.api.views.generated import generated
from dcgemm.api.views.joining import concatenate
from dcgemm.api.views.steps import axis_of
from dcgemm.api.views.view import View, constant
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import ceil_div
from dcgemm.core.units import Units
from dcgemm.errors import InputValueError
from dcgemm.io.labels import AxisLabel, Labels, matched
from dcgemm.io.operand import Operand

_OVERSAMPLING, _PROBES = 10, 10
_BLOCK, _BYTES = 1 << 19, 512  # the elements of a tall matrix that one QR takes, and the budget for each
_MODE = AxisLabel("mode")


@dataclass(frozen=True)
class Subspace:
    k: int
    iterations: int
    seed: int
    dim: int | str | None
    center: bool
    dtype: Any

    def program(self, steps: Steps) -> dict[str, Result]:
        """Store `u`, `s` and `vh`."""
        given, weights = steps.inputs["x"], steps.inputs.get("weights")
        axis = axis_of(given, 0 if self.dim is None else self.dim)
        others = [other for other in range(len(given.shape)) if other != axis]
        rows, lengths = given.shape[axis], [given.shape[other] for other in others]
        if not others or self.k > min(rows, math.prod(lengths)):
            raise InputValueError(f"k={self.k}, but x of shape {given.shape} has fewer rows or columns")
        names = {str(name) for label in given.labels for name in (label.name, *label.others)}
        if taken := names & {"mode", "u", "s", "vh"}:
            raise InputValueError(
                f"x has an axis or coordinate {min(taken)!r}, a name that the result needs. Rename it"
            )
        dtype = result_dtype([x.stored.dtype for x in steps.inputs.values()], [], self.dtype)
        x = steps.view(given).transpose(axis, *others).merge(tuple(range(1, len(given.shape))))
        factors = (
            constant(np.True_, (1, 1)) if weights is None else _column_weights(steps, given, weights, axis)
        )
        width = min(self.k + max(_OVERSAMPLING, self.k // 2), *x.shape)

        a, means, sketch = self._first_pass(steps, x, factors, width, dtype)
        v, triangle = _orthonormalised(steps, "start", sketch)

        def image(name: str) -> View:
            weighted = v[:, :width] if weights is None else v[:, :width].scale(factors)
            return steps.view(gemm(a, weighted, steps.work(name), dtype=dtype))

        is_mild = not steps.job.planning and _may_be_squared(_read(steps, triangle[:width, :width]), dtype)
        for number in range(self.iterations):
            y = image(f"image{number}")
            y = y if is_mild else _orthonormalised(steps, f"range{number}", y)[0]
            z = steps.view(gemm(a, y, steps.work(f"back{number}"), op_a="C", dtype=dtype))
            both = [z if weights is None else z.scale(factors.conj()), sketch[:, width:]]
            v, triangle = _orthonormalised(steps, f"basis{number}", concatenate(both, 1))
        outside = _read(steps, triangle[width:, width:])  # what the subspace leaves of the probes
        q, triangle = _orthonormalised(steps, "range", image("image"))

        left, s, right = np.linalg.svd(_read(steps, triangle))
        modes = steps.view(gemm(v[:, :width], right[: self.k].conj().T, steps.work("vectors"), dtype=dtype))
        phases = _phases(steps, modes)
        _keep_variance(steps, outside, s, self.k)
        units, labels = (
            given.units + (weights.units if weights else ()),
            (_MODE, *(given.labels[at] for at in others)),
        )
        steps.map(
            np.asarray,
            {steps.view(s[: self.k]): 0},
            _named(steps, "s", (_MODE,), units),
            (self.k,),
            np.finfo(dtype).dtype,
        )
        u = gemm(q, left[:, : self.k] * phases, _named(steps, "u", (given.labels[axis], _MODE)), dtype=dtype)
        spread = (unmerged(swapped(y), 1, lengths) for y in (modes * phases.astype(dtype), means))
        vh = steps.map(
            _masked, dict.fromkeys(spread, 0), _named(steps, "vh", labels), (self.k, *lengths), dtype
        )
        return {"u": u, "vh": vh}

    def _first_pass(
        self, steps: Steps, x: View, factors: View, width: int, dtype: DType
    ) -> tuple[View, View, View]:
        """Give the data centred and without NaN, the means as a column, and Aᴴ·Ω."""
        rows, count = x.shape[0], width + _PROBES
        start = generated(
            partial(_noise, self.seed, count), (rows, count + 1), np.finfo(dtype).dtype, key=self.seed
        )
        raw = steps.view(gemm(x, start, steps.work("sketch"), op_a="C", dtype=dtype))
        totals = constant(np.False_, (count + 1,))
        if self.center:
            totals = steps.view(gemm(constant(np.True_, (rows,)), start, steps.work("totals"), dtype=dtype))
        operands = {raw: 1, totals: 1, factors.conj(): 1}
        shape, function = (x.shape[1], count + 1), partial(_cleaned, rows, self.center)
        cleaned = steps.view(steps.map(function, operands, steps.work("cleaned"), shape, dtype))
        means = cleaned[:, -1:]
        # Unless centred, a mean is 0 or NaN.
        if not self.center and not steps.job.planning and (~means).all():
            return x, means, cleaned[:, :-1]
        held = steps.view(
            steps.map(np.asarray, {swapped(means): 0}, steps.work("means"), (1, x.shape[1]), dtype)
        )
        return x._then(arithmetic.combined, _centred, held, False), means, cleaned[:, :-1]


def _named(steps: Steps, name: str, labels: Labels, units: Units = ()) -> Any:
    return Step(
        lambda state, keywords: steps.job._step(name, True, partial(labelled, state, labels, units), keywords)
    )


def _read(steps: Steps, small: View) -> Array:
    """Read a small array, in double precision. While the job is planned, any values will do."""
    values = np.ones(small.shape, small.dtype) if steps.job.planning else np.asarray(small)
    return values.astype(np.result_type(small.dtype, float))


def _may_be_squared(triangle: Array, dtype: DType) -> bool:
    """Judge from the sketch's R whether Aᴴ·A·V keeps its range and enough digits, with no QR in between."""
    sizes, limits = abs(triangle.diagonal()), np.finfo(dtype)
    least = max(sizes.max() * limits.eps**0.3, limits.smallest_normal**0.25)
    return bool(least < sizes.min() and sizes.max() < limits.max**0.25)


def _column_weights(steps: Steps, x: Operand, weights: Operand, axis: int) -> View:
    """Give one column with a weight for each column of x."""
    names, own = [label.name for label in x.labels], [label.name for label in weights.labels]
    if all(own) and all(names):
        if not set(own) <= set(names):
            raise InputValueError(f"weights has the axes {tuple(own)}, but x has {tuple(names)}")
        view = Term(steps.view(weights), tuple(own)).along(names)
        for label in weights.labels:
            matched("x and weights", x.labels[names.index(label.name)], label)
    else:
        view = steps.view(weights)[(*[None] * (len(names) - len(own)), ...)]
    columns = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if view.ndim != len(columns) or any(n not in (1, m) for n, m in zip(view.shape, columns, strict=True)):
        raise InputValueError(
            f"weights of shape {weights.shape} must broadcast to {columns}: one for each column of x"
        )
    return (view + constant(np.False_, columns)).merge(tuple(range(view.ndim)))[:, None]


def _noise(seed: int, count: int, row: Array, column: Array) -> Array:
    """Give uniform noise of variance 1, and then a column of ones. Each is SplitMix64 of its place."""
    word = np.add(row * count, column + 1).view(np.uint64)
    word *= np.uint64(0x9E3779B97F4A7C15)
    word += np.uint64(seed * 0xD1342543DE82EF95 % 2**64)
    spare = np.empty_like(word)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        word ^= np.right_shift(word, np.uint64(shift), out=spare)
        word *= np.uint64(factor)
    noise = np.multiply(word.view(np.int64), math.sqrt(3) / 2**63, out=spare.view(float))
    np.copyto(noise, 1, where=column == count)
    return np.asarray(noise)


@np.errstate(all="ignore")
def _cleaned(rows: int, center: bool, sketch: Array, totals: Array, weights: Array) -> Array:
    """Centre and weigh a sketch. Its last column becomes the mean, or NaN for one to leave out."""
    sound = np.isfinite(sketch).all(axis=-1, keepdims=True)
    if (sound & ~np.isfinite(weights)).any():
        raise InputValueError("weights has NaN or infinity in a column that has data")
    mean = sketch[..., -1:] / rows * center
    centred = np.where(sound, (sketch - mean * totals)[..., :-1] * weights, 0)
    return np.concatenate([centred, np.where(sound, mean.conj(), np.nan)], axis=-1)


def _centred(x: Array, means: Array, out: Array, dtype: DType) -> None:
    np.subtract(x, means, out=out, dtype=dtype)
    if (left_out := np.isnan(means)).any():
        if (left_out & ~np.isnan(x)).any():
            raise InputValueError(
                "x has NaN or infinity in a column that has numbers too. Only one that is all NaN is left "
                "out, so "
                "fill the gaps or mask the whole column, and repeat with overwrite"
            )
        np.copyto(out, 0, where=left_out)


def _masked(modes: Array, means: Array) -> Array:
    return np.where(np.isnan(means), np.nan, modes.conj())


def _length(steps: Steps, tall: View) -> int:
    """Choose the rows of a block. They are in the steps' names, as a run may resume with another budget."""
    rows, width = tall.shape
    return max(width, min(rows, max(2 * width, min(_BLOCK, steps.budget // _BYTES) // width)))


def _orthonormalised(steps: Steps, name: str, tall: View) -> tuple[View, View]:
    """Factor a tall matrix as Q·R, by the QR of its blocks and then that of their stacked triangles."""
    (rows, width), blocks = tall.shape, in_blocks(tall, length := _length(steps, tall))
    shape = ceil_div(rows, length), length + width, width
    both = steps.view(steps.map(qr, {blocks: 2}, steps.work(f"{name}-by-{length}"), shape, tall.dtype))
    if shape[0] == 1:
        return both[0, :rows], both[0, length:]
    inner, triangle = _orthonormalised(steps, f"{name}-by-{length}", both[:, length:].merge((0, 1)))
    q = steps.view(gemm(both[:, :length], inner.split(0, width), steps.work(f"{name}-from-{length}")))
    return steps.view(from_blocks(q, rows)), triangle


def _phases(steps: Steps, modes: View) -> Array:
    """Find the factors that make each column's largest element real and positive."""
    blocks = in_blocks(modes, length := _length(steps, modes))
    shape, out = (blocks.shape[0], modes.shape[1]), steps.work(f"peaks-by-{length}")
    peaks = _largest(_read(steps, steps.view(steps.map(_largest, {blocks: 2}, out, shape, modes.dtype))))
    return np.asarray(np.where(peaks == 0, 1, np.sign(peaks)).conj())


def _largest(x: Array) -> Array:
    return np.take_along_axis(x, abs(x).argmax(axis=-2, keepdims=True), -2)[..., 0, :]


def _keep_variance(steps: Steps, outside: Array, s: Array, k: int) -> None:
    """Estimate the sum of squares: what the subspace holds is known, and the probes measure the rest."""
    rest = float(np.vdot(outside, outside).real) / _PROBES
    total = float(s @ s) + rest
    if not steps.job.planning:
        steps.job.attrs.update(
            sum_of_squares=total, residual=math.sqrt((s[k:] @ s[k:] + rest) / (total or 1))
        )
