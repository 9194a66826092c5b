"""Transposition: any permutation of axes, between any two chunkings."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from numpy.lib.array_utils import normalize_axis_tuple

from dcgemm.algorithms.rechunk.operation import Copy
from dcgemm.algorithms.sparse.transpose import CsrTransposition
from dcgemm.api.arguments.dtypes import require_numbers
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike, SparseLike
from dcgemm.core.options import checked, integers
from dcgemm.errors import InputTypeError
from dcgemm.io.operand import Operand
from dcgemm.io.zarr.opening import ZarrArray
from dcgemm.runtime.operation import Operation


def transpose(
    a: "OperandLike | SparseLike",
    out: OutLike = None,
    *,
    axes: Sequence[int] | None = None,
    conjugate: bool = False,
    **options: Unpack[CallOptions],
) -> Result:
    """Store an array with its axes permuted, from any chunks to any others.

        result = numpy.transpose(a, axes)

    Parameters
    ----------
    a
        Any operand. A CSR matrix gives a CSR matrix.
    out
        Where the result goes, as for `gemm`.
    axes
        The axes of `a` in their new order. By default they are reversed.
    conjugate
        Whether to negate the imaginary parts too.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        An array of the same type as `a`.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> result = dcgemm.transpose(np.arange(6).reshape(2, 3), "t.zarr", chunks=(3, 1))
    >>> result.array[:].tolist(), result.array.chunks
    ([[0, 3], [1, 4], [2, 5]], (3, 1))
    """
    return perform("transpose", partial(_state, a, axes, conjugate), out, options)


def _state(a: Any, axes: Any, conjugate: Any, call: Call) -> Operation[Any]:
    if conjugate not in (True, False):
        raise InputTypeError(f"conjugate={conjugate!r:.60}: expected True or False")
    sparse = call.sparse("a", a)
    operand = sparse or _checked_dense(call.opener("a")(a), conjugate)
    order = checked("axes", axes, partial(_permutation, len(operand.shape)))
    kept = operand.stored.dtype.newbyteorder("=")
    if call.options.dtype is not None:
        raise InputTypeError(f"dtype does not apply: a transposition keeps the type, {kept}")
    if isinstance(call.out, ZarrArray) and call.out.dtype.newbyteorder("=") != kept:
        raise InputTypeError(f"out holds {call.out.dtype}, but a transposition keeps the type, {kept}")
    conjugate = bool(conjugate) and kept.kind == "c"
    if sparse:
        return CsrTransposition(sparse, order, conjugate, call.out, call.options)
    parameters = {"operation": "transpose", "axes": order, "conjugate": conjugate}
    return Copy(replace(operand, axes=order), conjugate, parameters, call.output, call.options)


def _checked_dense(a: Operand, conjugate: bool) -> Operand:
    """Records of numbers stay records, although a product would take them for complex samples."""
    dtype = a.stored.dtype
    for field in [dtype[name] for name in dtype.names] if dtype.names else [dtype]:
        require_numbers(a.name, field)
    if dtype.names and conjugate:
        raise InputTypeError(
            'a holds records, which have no conjugate of their own type. Pass dcgemm.samples(a, "record")'
        )
    return a


def _permutation(ndim: int, axes: Any) -> tuple[int, ...]:
    if axes is None:
        return tuple(reversed(range(ndim)))
    given = integers(axes) if isinstance(axes, str) else tuple(map(operator.index, axes))
    if len(given) != ndim:
        raise ValueError(f"expected each of a's {ndim} axes once")
    return normalize_axis_tuple(given, ndim)
