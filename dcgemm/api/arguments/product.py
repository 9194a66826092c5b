"""The checks that turn an operation's arguments into a product."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.algorithms.product.statement import Product
from dcgemm.api.arguments.dtypes import check_in_range, result_dtype, scalar
from dcgemm.backends.model import Side
from dcgemm.core.limits import check_axes
from dcgemm.core.options import Options
from dcgemm.core.units import Units
from dcgemm.errors import InputValueError
from dcgemm.io.labels import AxisLabel, Labels, differ, matched, refuse_swapped
from dcgemm.io.operand import Operand

TRIANGLES = {"L": "the lower triangle", "U": "the upper"}


def check_scalars(alpha: Any, beta: Any, c: Any) -> tuple[complex, complex]:
    if c is not None and beta is None:
        raise InputValueError("c is given without beta. Pass beta=1 to add it")
    alpha, beta = scalar("alpha", alpha), scalar("beta", 0 if beta is None else beta)
    if beta and c is None:
        raise InputValueError("beta is not zero, but there is no c for it to scale")
    return alpha, beta


def check_op(name: str, op: Any) -> str:
    meanings = {"N": "as it is", "T": "transposed", "C": "conjugate transposed"}
    return check_choice(name, "C" if isinstance(op, str) and op.upper() == "H" else op, meanings)


def check_choice(name: str, given: Any, meanings: dict[str, str]) -> str:
    """In either case."""
    for choice in meanings:
        if isinstance(given, str) and given.upper() == choice.upper():
            return choice
    *others, last = (f"{choice!r} ({meaning})" for choice, meaning in meanings.items())
    raise InputValueError(f"{name}={given!r}: expected {', '.join(others)} or {last}")


def require_square(operand: Operand, operation: str) -> None:
    if len(operand.shape) < 2 or operand.shape[-2] != operand.shape[-1]:
        raise InputValueError(
            f"{operand.name} has shape {operand.shape}, but {operation} needs square matrices"
        )


def oriented(first: Operand, second: Operand, ops: tuple[str, str]) -> tuple[Operand, Operand]:
    """View op(first) as (*batch, M, K), and op(second) as (*batch, N, K), with equally many axes."""
    for operand in {x.name: x for x in (first, second)}.values():
        check_axes(operand.name, operand.shape)
        _warn_of_pairs(operand)
    ndim = max(2, len(first.shape), len(second.shape))
    left, right = _oriented(first, Side.A, ops[0], ndim), _oriented(second, Side.B, ops[1], ndim)
    (*a_batch, _, a_depth), (*b_batch, _, b_depth) = left.source.layout.shape, right.source.layout.shape
    shapes = ", and ".join(
        f"{x.name} has shape {x.shape}" + f" with op {op}" * (ops != ("N", "N"))
        for x, op in zip((left, right), ops, strict=True)
    )
    if a_depth != b_depth:
        raise InputValueError(f"{shapes}: the inner lengths {a_depth} and {b_depth} differ")
    try:
        np.broadcast_shapes(a_batch, b_batch)
    except ValueError:
        raise InputValueError(f"{shapes}: their leading axes do not broadcast") from None
    return left, right


def state_product(
    left: Operand,
    right: Operand,
    c: Operand | None,
    alpha: complex,
    beta: complex,
    options: Options,
    parameters: dict[str, Any],
    reads_c: bool = False,
) -> Product:
    """Of operands that `oriented` has viewed. `reads_c` says that c counts even if beta is 0."""
    (*a_batch, m, _), (*b_batch, n, _) = left.source.layout.shape, right.source.layout.shape
    shape = (*np.broadcast_shapes(a_batch, b_batch), m, n)
    of_vectors = {len(shape) - 2 + side for side, x in enumerate((left, right)) if len(x.shape) == 1}
    kept = [axis for axis in range(len(shape)) if axis not in of_vectors]
    out_axes = tuple(kept.index(axis) if axis in kept else None for axis in range(len(shape)))
    if c and c.shape != (result_shape := tuple(shape[axis] for axis in kept)):
        raise InputValueError(f"c has shape {c.shape}, but the result has shape {result_shape}")
    c = c and replace(c, axes=out_axes)

    addend = c if beta or reads_c else None
    read = [*((left, right) if alpha else ()), *([addend] if addend else ())]
    dtype = result_dtype([operand.stored.dtype for operand in read], [alpha, beta], options.dtype)
    check_in_range("alpha", alpha, dtype)
    check_in_range("beta", beta, dtype)
    labels = _labels(left, right, addend, shape)
    parameters = parameters | {"alpha": _text(alpha), "beta": _text(beta)}
    units = _units(left.units + right.units if alpha else (), addend)
    return Product(left, right, c, alpha, beta, dtype, shape, labels, out_axes, parameters, units=units)


def refuse_other_sum(left: Operand, right: Operand) -> None:
    """Refuse to sum two axes of different names, if the names show that another axis was meant."""
    summed = left.labels[-1].name, right.labels[-1].name
    # Two maps between the same axes, such as ("from", "to"), may be chained.
    chained = [x.name for x in left.labels[-2:]] == [x.name for x in right.labels[:-3:-1]]
    if chained or not differ(*summed):
        return
    depth = left.source.layout.shape[-1]
    for name, other in zip(summed, (right, left), strict=True):
        if (name, depth) in zip((x.name for x in other.labels), other.source.layout.shape, strict=True):
            raise InputValueError(
                f"{left.name}'s axis {summed[0]!r} would be summed against {right.name}'s {summed[1]!r}, "
                f"though {other.name} has an axis {name!r} too. Transpose {other.name} with op_{other.name}, "
                "or rename its axes if they are as you mean them"
            )


def _units(product: Units, c: Operand | None) -> Units:
    if c and len(product) == len(c.units) == 1 and product != c.units:
        raise InputValueError(
            f"the product has the unit {product[0]!r}, and c has {c.units[0]!r}. "
            "Give both in one unit, spelt alike"
        )
    return (c and c.units) or product


def _warn_of_pairs(operand: Operand) -> None:
    if operand.stored.dtype.kind in "iu" and operand.shape[-1:] == (2,) and not operand.deliberate:
        name = operand.name
        warnings.warn(
            f"{name} holds integers with a last axis of 2, and is taken as real. If those are (re, im), pass "
            f'dcgemm.samples({name}, "pairs") or --{name}-samples pairs. If not, pass dcgemm.open({name})',
            stacklevel=1,
        )


def _oriented(operand: Operand, side: Side, op: str, ndim: int) -> Operand:
    """View op(operand) as (*batch, M or N, K), with `ndim` axes."""
    axes = list(operand.axes)
    if not axes:
        raise InputValueError(f"{operand.name} has shape (): a scalar factor goes in alpha")
    if len(axes) > 1 and (op == "N") == (side is Side.B):
        axes[-2:] = axes[-1], axes[-2]
    return replace(operand, axes=(*[None] * (ndim - len(axes)), *axes), conjugate=op == "C")


def _labels(a: Operand, b: Operand, c: Operand | None, shape: tuple[int, ...]) -> Labels:
    matched("the axis that is summed over", a.labels[-1], b.labels[-1])
    refuse_swapped("a and b", a.labels[:-2], b.labels[:-2])
    batch = []
    for axis, length in enumerate(shape[:-2]):
        first, second = (
            x.labels[axis] if x.source.layout.shape[axis] == length else AxisLabel() for x in (a, b)
        )
        batch.append(matched(f"batch axis {axis}", first, second))
    labels = (*batch, a.labels[-2], b.labels[-2])
    if c is None:
        return labels
    refuse_swapped("c and the product", labels, c.labels)
    return tuple(matched("c and the product", *pair) for pair in zip(labels, c.labels, strict=True))


def _text(value: complex) -> str:
    """JSON has no complex numbers. `complex()` reads this back exactly."""
    return str(value if value.imag else value.real).strip("()")
