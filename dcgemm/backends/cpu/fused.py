"""A back end that packs late. A pad only turns its block, and a product packs as it goes, in cache.

Pads then keep integer samples as narrow as they are stored. A product works through its block in parts, so
that a reduction sees each while it is in cache, and a long sum can go on in double precision.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused_model import LONGEST_CHAIN, FusedModel
from dcgemm.backends.cpu.fused_product import A_PANELS, describe, fused_kernel
from dcgemm.backends.cpu.micro_kernel import DEPTH_PANEL
from dcgemm.backends.cpu.transpose import copy_into
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import BYTE, Allocate, Array, DType, Piece, Reused, strips
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import (
    Region,
    Shape,
    cells,
    cut,
    groups_in,
    index,
    round_up,
    shape_of,
    unbroadcast,
    whole,
    within,
)
from dcgemm.core.samples import expand, narrowest

_CONVERTED = 1 << 17  # elements


@dataclass(frozen=True)
class Transposed:
    values: Array  # (*batch, K, rows)
    conjugate: bool

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def part(self, region: Region) -> "Transposed":
        return Transposed(self.values.mT[index(region)].mT, self.conjugate)

    def within(self, region: Region) -> Array:
        """Some (*batch, K, rows) of it. Batch axes of length 1 broadcast."""
        part: Array = self.values[index(unbroadcast(region, self.values.shape))]
        return part

    def numbers(self, region: Region, dtype: DType, room: Reused) -> Array:
        """What it stands for, in some (*batch, rows, K)."""
        values = self.within((*region[:-2], region[-1], region[-2])).mT
        if values.dtype == dtype and not self.conjugate:
            return values
        values = expand(values, dtype, room)
        return np.conjugate(values, out=values) if self.conjugate else values


@dataclass(frozen=True)
class FusedBackend:
    early: CpuBackend  # whose tile and method it uses
    held: tuple[DType, DType]  # in the pads of A and B
    sum_type: DType

    space = None

    @classmethod
    def like(cls, early: CpuBackend, given: Iterable[DType], depth: int) -> "FusedBackend":
        """For factors of the types `given`."""
        a, b = (narrowest(kind, early.dtype) for kind in given)
        return cls(
            early, (a, b), np.result_type(early.dtype, float) if depth > LONGEST_CHAIN else early.dtype
        )

    @property
    def dtype(self) -> DType:
        return self.early.dtype

    @functools.cached_property
    def model(self) -> FusedModel:
        early, tile = self.early.model, self.early.tile
        like = {field.name: getattr(early, field.name) for field in fields(early)}
        like |= {
            "name": f"{early.name}, packed late",
            "itemsize": self.sum_type.itemsize,
            "pack_rate": 3e9,
            "scratch": _CONVERTED * early.itemsize,
        }
        row = early.packed_itemsize * DEPTH_PANEL
        panels = A_PANELS * tile.rows * row + max(self.early.target.cache_bytes, tile.columns * row) + 64
        held = self.held[0].itemsize, self.held[1].itemsize
        return FusedModel(**like, held=held, arithmetic_itemsize=early.itemsize, panel_bytes=panels)

    def prepare(self) -> None:
        fused_kernel(self.early.tile, self.dtype, self.early.planes)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Transposed:
        block = allocate((*shape[:-2], shape[-1], shape[-2]), self.held[side])
        word = f"u{block.itemsize}" if block.dtype.names else block.dtype  # NumPy copies records by field
        room = Reused()
        for piece in pieces:
            for region, given in [piece] if piece[1].dtype == block.dtype else strips(*piece, _CONVERTED):
                values = given if given.dtype == block.dtype else expand(given, block.dtype, room)
                copy_into(block.mT[index(region)].view(word), values.view(word))
        return Transposed(block, conjugate)

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[Transposed, Transposed]:
        a = self.pack(Side.A, shape, pieces, conjugate, allocate)
        return a, Transposed(a.values, not conjugate)

    def multiply(
        self,
        a: Transposed,
        b: Transposed,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Array:
        result = allocate(result_shape(a, b), self.sum_type)
        with np.errstate(all="ignore"):
            for part, values in self._parts(a, b, total, allocate, cancellation, diagonal):
                result[index(part)] = values
        return result

    def reduce(
        self,
        a: Transposed,
        b: Transposed,
        total: Array | None,
        mate: Transposed | None,
        reduction: Reduction,
        first_column: int,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
    ) -> Array:
        *outer, n = result_shape(a, b)
        dtype, columns = self.dtype, range(first_column, first_column + n)
        [groups] = reduction.groups((columns,))
        result, for_mates, for_terms = (
            allocate((*outer, len(groups)), reduction.sum_type(dtype)),
            Reused(),
            Reused(),
        )
        result[...] = 0
        with np.errstate(all="ignore"):
            for part, values in self._parts(a, b, total, allocate, cancellation, None):
                mates = mate.numbers(part, dtype, for_mates) if mate else values
                for (some, places), span in groups_in(
                    columns[part[-1].start : part[-1].stop], reduction.length
                ):
                    x, y = (z[..., span].reshape(*z.shape[:-1], -1, len(places)) for z in (mates, values))
                    sums = _dot(x, y, for_terms)
                    result[index(part[:-1])][(..., *index(within((some,), (groups,))))] += (
                        sums if mate else sums.real
                    )
        return result

    def unpack(self, total: Array, region: Region, room: Array | None = None) -> Iterator[Piece]:
        yield whole(shape_of(region)), total[index(region)]

    def _parts(
        self,
        a: Transposed,
        b: Transposed,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        diagonal: int | None,
    ) -> Iterator[Piece]:
        """Of total + A·B, each over all of K."""
        shape, depth, tile = result_shape(a, b), a.values.shape[-2], self.early.tile
        extents = self.model.part_of(shape, depth)
        padded = (*extents[:-2], *map(round_up, extents[-2:], tile.shape))
        panels, terms = (
            allocate((self.model.panel_bytes,), BYTE),
            allocate((math.prod(padded),), self.dtype),
        )
        sums = allocate(extents, self.sum_type) if total is not None or depth > LONGEST_CHAIN else None
        for part in cells(whole(shape), extents):
            shift = len(part[-1]) if diagonal is None else diagonal + part[-2].start - part[-1].start
            if shift + len(part[-2]) <= 0:
                continue
            values = 0 if total is None else total[index(part)]
            for k in cut(range(depth), LONGEST_CHAIN):
                if cancellation.is_set():
                    return
                term = self._term(a, b, part, k, shift, panels, terms)
                values = term if sums is None else np.add(values, term, out=sums[index(whole(term.shape))])
            yield part, np.asarray(values)

    def _term(
        self, a: Transposed, b: Transposed, part: Region, k: range, shift: int, panels: Array, room: Array
    ) -> Array:
        """A·B for a part and a range of K, up to `shift` columns past its diagonal."""
        tile, (*batch, rows, columns) = self.early.tile, part
        band = -len(rows), shift
        if tile.transposed:
            a, b, rows, columns, band = b, a, columns, rows, (-shift, len(rows))
        shape = (*map(len, batch), round_up(len(rows), tile.rows), round_up(len(columns), tile.columns))
        new = room[: math.prod(shape)].reshape(shape)
        left, right = a.within((*batch, k, rows)), b.within((*batch, k, columns))
        if len(batch) > 1:
            left, right = (np.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in (left, right))
        kernel = fused_kernel(tile, self.dtype, self.early.planes)
        for stack in stacks(shape[:-2]):
            blocks = describe(left[stack], a.conjugate), describe(right[stack], b.conjugate)
            kernel(*blocks, new[stack], len(k), *band, panels)
        values = new[..., : len(rows), : len(columns)]
        return values.mT if tile.transposed else values


def _dot(x: Array, y: Array, room: Reused) -> Array:
    """Σ conj(x)·y along the last axis. `vecdot` is quick only on runs that are contiguous."""
    if y.shape[-1] > 1 and y.strides[-1] == y.itemsize:
        return np.asarray(np.vecdot(x, y))
    terms = np.conjugate(x, out=room.like(y, y.dtype))
    terms *= y
    return np.asarray(terms.sum(-1) if y.shape[-1] > 1 else terms[..., 0])


def result_shape(a: Transposed, b: Transposed) -> Shape:
    (*a_batch, _, m), (*b_batch, _, n) = a.values.shape, b.values.shape
    return (*np.broadcast_shapes(a_batch, b_batch), m, n)
