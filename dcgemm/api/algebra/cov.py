"""A covariance in one pass.

The samples are shifted by the mean of the first few, which leaves little mean to cancel. What is left comes
from the same Hermitian product, through a row of ones.
"""

import math
from functools import partial
from typing import Any, Unpack

import numpy as np

from dcgemm.api.algebra.contraction import diagonal
from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.herk import herk
from dcgemm.api.program import Steps, run_program
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.api.views.joining import concatenate
from dcgemm.api.views.steps import axis_of
from dcgemm.api.views.view import View, constant
from dcgemm.core.arrays import Array
from dcgemm.core.options import checked
from dcgemm.errors import InputValueError

_FIRST = 32  # samples
_MOST_CANCELLED = 0.97  # of a sum of squares: beyond it, a digit and a half would be lost


def cov(
    x: OperandLike,
    out: OutLike = None,
    *,
    dim: int | str = -1,
    ddof: float = 1,
    normalise: bool = False,
    **options: Unpack[CallOptions],
) -> Result:
    """Estimate the covariance of variables from their samples, as `numpy.cov` does.

        result[…, i, j] = Σₜ (xᵢ − meanᵢ)·conj(xⱼ − meanⱼ) / (n − ddof)

    It is accurate however large the means are. It takes one pass over the data, and a second only if the
    first 32 samples lie far from the others.

    Parameters
    ----------
    x
        The samples. Of its other axes, the last counts the variables, and any before it are a batch.
    out
        Where the result goes, as for `gemm`.
    dim
        The axis of the n samples, by number or by name.
    ddof
        What is taken from n.
    normalise
        Give the correlation coefficients, as `numpy.corrcoef` does.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        The Hermitian matrices.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> dcgemm.cov(np.float32([[1, 2, 3], [6, 4, 2]]) + 1e4).array.tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    parameters = {"dim": str(dim), "ddof": checked("ddof", ddof, float), "normalise": bool(normalise)}
    program = partial(_program, dim, parameters["ddof"], bool(normalise))
    return run_program("cov", program, {"x": x}, parameters, out, options)


def _program(dim: int | str, ddof: Any, normalise: bool, steps: Steps) -> Result:
    given = steps.inputs["x"]
    axis, dtype = axis_of(given, dim), result_dtype([given.stored.dtype], [], steps.options.get("dtype"))
    others = [other for other in range(len(given.shape)) if other != axis]
    if not (count := given.shape[axis]) > ddof > -math.inf or not count:
        raise InputValueError(f"x has {count} samples along {dim!r}, which is too few for ddof={ddof:g}")
    x, labels = (
        steps.view(given).transpose(*others, axis),
        tuple(given.labels[at] for at in (*others, *others[-1:])),
    )
    x = x if others else x[None]

    shift = steps.view(steps.map(_mean, {x[..., :_FIRST]: 1}, steps.work("shift"), (*x.shape[:-1], 1), dtype))
    sums = _sums(steps, "sums", x - shift, dtype)
    operands = {diagonal(sums, x.ndim - 2, x.ndim - 1)[..., :-1]: 0, sums[..., :-1, -1]: 0}
    sound = steps.map(partial(_is_sound, count), operands, steps.work("sound"), x.shape[:-1], np.dtype(bool))
    if not steps.job.planning and not steps.view(sound).all():
        sums = _sums(steps, "sums-again", x - (shift + sums[..., :-1, -1:] / count), dtype)

    scalars: dict[str, Any] = {
        "alpha": -1 / count / (count - ddof),
        "beta": 1 / (count - ddof),
        "dtype": dtype,
    }
    means, squares = (sums[..., :-1, -1:], sums[..., :-1, :-1]) if others else (sums[0, -1:], sums[0, 0])
    if not normalise:
        return herk(means, steps.result(labels, 2 * given.units), c=squares, **scalars)
    matrix = steps.view(herk(means, steps.work("covariance"), c=squares, **scalars))
    variances = diagonal(matrix, x.ndim - 2, x.ndim - 1) if others else matrix
    ends = (variances[..., None], variances[..., None, :]) if others else (matrix.real, matrix.real)
    return steps.map(
        _normalised, dict.fromkeys((matrix, *ends), 0), steps.result(labels), matrix.shape, dtype
    )


def _sums(steps: Steps, name: str, shifted: View, dtype: Any) -> View:
    """Store the sums of products, with the sums themselves as a last column."""
    ones = constant(shifted.dtype.type(1), (*shifted.shape[:-2], 1, shifted.shape[-1]))
    return steps.view(herk(concatenate([shifted, ones], -2), steps.work(name), dtype=dtype))


@np.errstate(all="ignore")
def _mean(x: Array) -> Array:
    return np.asarray(x.mean(axis=-1, keepdims=True, dtype=np.result_type(x, float)))


@np.errstate(all="ignore")
def _is_sound(count: int, squares: Array, sums: Array) -> Array:
    return np.asarray(~(abs(sums).astype(float) ** 2 / count > _MOST_CANCELLED * squares.real))


@np.errstate(all="ignore")
def _normalised(matrix: Array, first: Array, second: Array) -> Array:
    found = matrix / (np.sqrt(first.real, dtype=float) * np.sqrt(second.real, dtype=float))
    return np.asarray(found / np.maximum(abs(found), 1))
