"""Contractions in NumPy's notation, and by name as in xarray."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from types import EllipsisType
from typing import Unpack

from dcgemm.api.algebra.contraction import Indices, contract
from dcgemm.api.program import Steps, run_program
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.errors import InputTypeError, InputValueError

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def einsum(
    subscripts: str, *operands: OperandLike, out: OutLike = None, **options: Unpack[CallOptions]
) -> Result:
    """Sum a product of operands over some of their axes, as `numpy.einsum` does. No operand is copied.

    A view against its own conjugate takes half the arithmetic. Three or more operands are multiplied in the
    cheapest order, through arrays in `scratch`.

    Parameters
    ----------
    subscripts
        A letter for each axis of each operand, and perhaps "->" and those of the result. "..." stands for
        leading axes that broadcast.
    *operands
        Dense operands. Axes with one letter must agree in their coordinates.
    out
        Where the result goes, as for `gemm`.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        It has the names and coordinates of the axes that are left.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> x = dcgemm.open(np.full((5, 2, 3), 1j))
    >>> dcgemm.einsum("tac,tbc->cab", x, x.conj()).array[0].real.tolist()
    [[5.0, 5.0], [5.0, 5.0]]
    """
    if not isinstance(subscripts, str):
        raise InputTypeError('einsum takes its subscripts first, as text such as "ij,jk->ik"')
    text, inputs = subscripts.replace(" ", ""), {f"x[{number}]": x for number, x in enumerate(operands)}

    def program(steps: Steps) -> Result:
        return contract(*parse(text, [len(x.shape) for x in steps.inputs.values()]), steps)

    return run_program("einsum", program, inputs, {"subscripts": text}, out, options)


def parse(text: str, ndims: Sequence[int]) -> tuple[list[Indices], Indices]:
    """Give the indices of the operands and of the result. Those of an ellipsis count back from −1."""

    def refusal(cause: str) -> InputValueError:
        return InputValueError(f"subscripts={text!r:.80}: {cause}")

    def indices(term: str, ndim: int | None, unnamed: int = 0) -> Indices:
        if not (match := _TERM.fullmatch(term)):
            raise refusal(f'{term!r:.40} is not letters with at most one "..."')
        count = unnamed if ndim is None else ndim - len(match[1] + match[3])
        if count < 0 or (count and not match[2]):
            raise refusal(
                f"{term!r} does not fit {ndim} axes" if ndim is not None else 'the result needs a "..."'
            )
        return *match[1], *range(-count, 0), *match[3]

    left, arrow, right = text.partition("->")
    if len(terms := left.split(",")) != len(ndims):
        raise refusal(f"it has {len(terms)} terms, but there are {len(ndims)} operands")
    given = [*map(indices, terms, ndims)]
    counts = Counter(index for term in given for index in term)
    once = sorted(index for index, count in counts.items() if isinstance(index, str) and count == 1)
    output = indices(right if arrow else "..." + "".join(once), None, sum(isinstance(x, int) for x in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise refusal("each letter of the result must stand there once, and in an operand")
    return given, output


def dot(
    x: OperandLike,
    y: OperandLike,
    out: OutLike = None,
    *,
    dim: str | Iterable[str] | EllipsisType | None = None,
    **options: Unpack[CallOptions],
) -> Result:
    """Multiply two operands whose axes are paired by name, and sum over some, as `xarray.dot` does.

    Neither is conjugated. Coordinates that differ are refused, where xarray would align them.

    Parameters
    ----------
    x, y
        Dense operands with a name for each axis.
    out
        Where the result goes, as for `gemm`.
    dim
        The axes to sum over: by default those that both have, and all with `...`.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        It has the other axes, those of `x` first.

    Examples
    --------
    >>> import dcgemm, numpy as np, xarray as xr
    >>> field = xr.DataArray(np.ones((5, 2, 3)), dims=("time", "lat", "lon"))
    >>> modes = xr.DataArray(np.ones((5, 4)), dims=("time", "mode"))
    >>> dcgemm.dot(field, modes).to_xarray().dims
    ('lat', 'lon', 'mode')
    """
    if not isinstance(dim, Iterable | EllipsisType | None):
        raise InputTypeError(f"dim={dim!r:.40}: expected names of axes. To sum by position, use einsum")
    summed = (
        dim if dim is None else "..." if dim is ... else [dim] if isinstance(dim, str) else [*map(str, dim)]
    )
    return run_program("dot", partial(_by_name, summed), {"x": x, "y": y}, {"dim": summed}, out, options)


def _by_name(summed: list[str] | str | None, steps: Steps) -> Result:
    given: list[Indices] = [tuple(label.name for label in x.labels) for x in steps.inputs.values()]
    for name, names in zip(steps.inputs, given, strict=True):
        if None in names or len(set(names)) < len(names):
            raise InputValueError(
                f"dot needs a different name for each axis, but {name} has {names}. Use einsum"
            )
    counts = Counter[Hashable](name for names in given for name in names)
    if isinstance(summed, list) and (unknown := [name for name in summed if name not in counts]):
        raise InputValueError(f"dim: {unknown[0]!r} is none of the axes {tuple(counts)}")
    shapes = (
        dict(zip(names, x.shape, strict=True)) for names, x in zip(given, steps.inputs.values(), strict=True)
    )
    first, second = shapes
    for axis, length in first.items():
        if second.get(axis, length) != length:
            raise InputValueError(f"x has {length:,} along {axis!r}, but y has {second[axis]:,}")
    kept = (
        name
        for name, count in counts.items()
        if (count == 1 if summed is None else summed != "..." and name not in summed)
    )
    return contract(given, tuple(kept), steps)
