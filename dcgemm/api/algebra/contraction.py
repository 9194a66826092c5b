"""A contraction of operands whose axes have indices, as products of two at a time."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import opt_einsum

from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.algorithms.product.structure import Hermitian
from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.arguments.product import state_product
from dcgemm.api.call import Call, perform
from dcgemm.api.program import Steps
from dcgemm.api.result import Result
from dcgemm.api.transpose import transpose
from dcgemm.api.views.view import View, constant, pinned
from dcgemm.core.arrays import DType
from dcgemm.core.limits import check_axes
from dcgemm.errors import InputValueError
from dcgemm.io.labels import AxisLabel, matched
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.views.arithmetic import Diagonal
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.elementwise import unexpanded
from dcgemm.runtime.fingerprints import structure_of

Indices = tuple[Hashable, ...]

# An output cannot merge its axes. So several free ones are either batch axes, which makes thin products, or
# are merged in scratch and copied. The copy pays from this many terms in a sum.
_WORTH_A_COPY = 64


@dataclass(frozen=True)
class Term:
    """A view with a different index for each axis."""

    view: View
    indices: Indices

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.indices, self.view.shape, strict=True))

    def along(self, indices: Sequence[Hashable]) -> View:
        """Give the view with these axes in this order. Those that it lacks have length 1."""
        order = [self.indices.index(index) for index in indices if index in self.indices]
        turned = self.view if order == sorted(order) else self.view.transpose(order)
        return (
            turned
            if len(order) == len(indices)
            else turned[tuple(slice(None) if x in self.indices else None for x in indices)]
        )


def contract(given: Sequence[Indices], output: Indices, steps: Steps) -> Result:
    """Sum the product of the inputs over each index that the output lacks."""
    operands = list(steps.inputs.values())
    sizes, labels = _sizes_and_labels(operands, given)
    check_axes("the contraction", tuple(sizes.values()))
    terms = [_term(steps.view(x), indices, sizes) for x, indices in zip(operands, given, strict=True)]
    dtype = result_dtype([x.stored.dtype for x in operands], [], steps.options.get("dtype"))
    out = steps.result(tuple(labels[index] for index in output), sum((x.units for x in operands), ()))
    if len(terms) == 1:
        return _summed(terms[0], output, out, dtype)

    for number, term in enumerate(terms):
        wanted = {*output, *(index for other in terms if other is not term for index in other.indices)}
        if (kept := tuple(index for index in term.indices if index in wanted)) != term.indices:
            terms[number] = Term(steps.view(_summed(term, kept, steps.work(f"sum-{number}"), dtype)), kept)
    for number, pair in enumerate(_order(terms, output)[:-1]):
        b, a = (terms.pop(at) for at in sorted(pair, reverse=True))
        wanted = {*output, *(index for other in terms for index in other.indices)}
        terms.append(_as_matrices(a, b, wanted, steps, f"product-{number}", dtype))
    a, b = terms
    free = max(len(set(x.indices) - set(y.indices)) for x, y in ((a, b), (b, a)))
    depth, mates = math.prod(length for index, length in a.sizes.items() if index not in output), _mates(a, b)
    if free > 1 and (depth >= _WORTH_A_COPY or mates) and 0 not in (*a.view.shape, *b.view.shape):
        return _summed(_as_matrices(a, b, set(output), steps, "product", dtype), output, out, dtype)
    return _product(a, b, output, out, dtype, bool(mates))


def _sizes_and_labels(
    operands: Sequence[Operand], given: Sequence[Indices]
) -> tuple[dict[Hashable, int], dict[Hashable, AxisLabel]]:
    axes = [
        (x, *axis)
        for x, own in zip(operands, given, strict=True)
        for axis in zip(own, x.shape, x.labels, strict=True)
    ]
    sizes: dict[Hashable, int] = {}
    for x, index, length, _ in axes:
        if 1 != length != sizes.setdefault(index, length) != 1:
            raise InputValueError(
                f"{x.name} has {length:,} along {index!r}, but an earlier axis has {sizes[index]:,}"
            )
        sizes[index] = sizes.get(index, 1) if length == 1 else length
    labels = dict.fromkeys(sizes, AxisLabel())
    for x, index, length, label in axes:
        if length == sizes[index] and not label.is_default:
            labels[index] = matched(
                f"{x.name} and an earlier operand, along {index!r},", labels[index], label
            )
    return sizes, labels


def _term(view: View, given: Indices, sizes: Mapping[Hashable, int]) -> Term:
    """Take the diagonal of an index that is repeated, and drop an axis that only broadcasts."""
    indices = list(given)
    for second in reversed(range(len(indices))):
        if (first := indices.index(indices[second])) < second:
            if view.shape[first] != view.shape[second]:
                raise InputValueError(
                    f"the index {indices[first]!r} is repeated in an operand, for axes of two lengths"
                )
            view = diagonal(view, first, second)
            del indices[second]
    own = [length == sizes[index] for length, index in zip(view.shape, indices, strict=True)]
    view = view if all(own) else view[tuple(slice(None) if is_own else 0 for is_own in own)]
    return Term(view, tuple(index for index, is_own in zip(indices, own, strict=True) if is_own))


def diagonal(view: View, first: int, second: int) -> View:
    x = view._seen
    return pinned(x.through(Diagonal(x.stored, first, second), f".diagonal({first},{second})", x.labels[:-1]))


def _order(terms: Sequence[Term], output: Indices) -> list[tuple[int, ...]]:
    symbols = {
        x: opt_einsum.get_symbol(n) for n, x in enumerate({x: 0 for term in terms for x in term.indices})
    }
    *inputs, result = (
        "".join(map(symbols.__getitem__, x)) for x in (*(term.indices for term in terms), output)
    )
    shapes = [tuple(max(length, 1) for length in term.view.shape) for term in terms]
    path = opt_einsum.contract_path(f"{','.join(inputs)}->{result}", *shapes, shapes=True)[0]
    if any(len(pair) != 2 for pair in path):  # it takes operands together where no order would be cheaper
        return [(0, 1)] * (len(terms) - 1)
    return list(path)


def _summed(x: Term, output: Indices, out: Any, dtype: DType) -> Result:
    if len(output) == len(x.indices):
        return transpose(x.along(output).astype(dtype), out, axes=range(len(output)))
    summed = {index: length for index, length in x.sizes.items() if index not in output}
    return _product(x, Term(constant(np.True_, tuple(summed.values())), tuple(summed)), output, out, dtype)


def _as_matrices(a: Term, b: Term, wanted: Set[Hashable], steps: Steps, name: str, dtype: DType) -> Term:
    """Store a product with each one's free axes merged, and give it with those apart again."""
    batch = [index for index in a.indices if index in b.indices and index in wanted]
    mates = _mates(a, b)
    rows = [index for index in a.indices if index not in b.indices]
    columns = [mates[x] for x in rows] if mates else [index for index in b.indices if index not in a.indices]
    if 0 in (sizes := a.sizes | b.sizes).values():  # which could not be split again
        order = *batch, *rows, *columns
        return Term(steps.view(_product(a, b, order, steps.work(name), dtype)), order)
    matrices: list[Term] = []
    for term, free in (a, rows), (b, columns):
        shared = [index for index in term.indices if index not in free]
        merged = term.along([*shared, *(free or [None])]).merge(tuple(range(-max(len(free), 1), 0)))
        matrices.append(Term(merged, (*shared, (len(matrices),))))
    result = _product(matrices[0], matrices[1], (*batch, (0,), (1,)), steps.work(name), dtype, bool(mates))
    view = steps.view(result)
    for axis, free in (len(batch) + 1, columns), (len(batch), rows):
        view = unmerged(view, axis, [sizes[x] for x in free]) if free else view[(*[slice(None)] * axis, 0)]
    return Term(view, (*batch, *rows, *columns))


def unmerged(view: View, axis: int, lengths: Sequence[int]) -> View:
    for at in range(1, len(lengths)):
        view = view.split(axis + at - 1, math.prod(lengths[at:]))
    return view


def _product(a: Term, b: Term, output: Indices, out: Any, dtype: DType, hermitian: bool = False) -> Result:
    """Multiply with each one's longest free axis as its rows. The other free axes count as batch axes."""
    sizes, larger = a.sizes | b.sizes, max(a, b, key=lambda term: math.prod(term.view.shape))
    summed = [index for index in larger.indices if index not in output]
    m, n = (
        max(
            (index for index in reversed(output) if index not in other.indices),
            key=sizes.__getitem__,
            default=None,
        )
        for other in (b, a)
    )
    if m is not None and output[-1] == m:  # the kernels write along N
        a, b, m, n = b, a, n, m
    batch = [index for index in output if index not in (m, n)]

    def factor(term: Term, row: Hashable) -> View:
        view = term.along([*batch, row, *(summed or [None])])
        return view.merge(tuple(range(-len(summed), 0))) if len(summed) > 1 else view

    left, right = factor(a, m), factor(b, n)
    out_axes = tuple(None if index is None else output.index(index) for index in (*batch, m, n))

    def state(call: Call) -> Multiplication:
        first = call.dense("a", left)
        second = replace(first, conjugate=True) if hermitian else call.dense("b", right)
        parameters = {"operation": "herk" if hermitian else "gemm", "out_axes": out_axes}
        product = replace(
            state_product(first, second, None, 1, 0, call.options, parameters), out_axes=out_axes
        )
        return Multiplication(
            replace(product, structure=Hermitian("full")) if hermitian else product, call.output, call.options
        )

    return perform("gemm", state, out, {"dtype": dtype})


def _mates(a: Term, b: Term) -> dict[Hashable, Hashable] | None:
    """If `b` is the conjugate of `a` with other free indices, say which stands for which."""
    (ours, our_indices, conjugated), (theirs, their_indices, also) = map(_unturned, (a, b))
    if ours != theirs or (conjugated == also and a.view.dtype.kind == "c") or 0 in a.view.shape:
        return None
    mates = {x: y for x, y in zip(our_indices, their_indices, strict=True) if x != y}
    return None if any(x in b.indices or y in a.indices for x, y in mates.items()) else mates


def _unturned(term: Term) -> tuple[Any, Indices, bool]:
    """Look through a view's last transpositions and conjugations, at what identifies its values."""
    operand, indices = term.view._seen, term.indices
    source: Source
    source, conjugated = unexpanded(operand.stored)
    while isinstance(source, AxesView) and None not in source.axes:
        order = source.axes
        source, indices = source.source, tuple(indices[order.index(axis)] for axis in range(len(order)))
    steps = re.sub(r"(\.conj\(\)|\.transpose\([\d,]*\))*$", "", operand.steps)
    return (steps, source.layout.shape, structure_of(source)), indices, conjugated
