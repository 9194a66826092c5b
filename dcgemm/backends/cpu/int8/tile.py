"""The integer micro-kernels, and the packing of their operands, emitted as LLVM vectors.

A cell holds 64 steps of K of 32 rows. It is a sequence of lines, each with one 32-bit word for every row,
and a word holds as many consecutive steps as fit. For AMX, a cell of A holds each row's words together.
A tile of the result is 32 × 32 sums of 32 bits, in C order. Addresses are integers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.int8.units import AMX, AVX2, CELL, PLAIN, TILE, UNITS, Unit
from dcgemm.backends.cpu.internals import cgutils, prefer_vector_width
from dcgemm.backends.model import Side

Value = Any  # of LLVM IR

_LINE = 4 * TILE  # bytes, of a cell or of a tile
_CACHE_LINE = 64
AHEAD = 4 * _CACHE_LINE  # bytes that a tile prefetches for each cell
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


class _Emitter:
    def __init__(self, builder: ir.IRBuilder, unit: Unit) -> None:
        self.builder, self.unit = builder, unit

    def pack_cell(self, side: int, streamed: int, source: Value, stride: Value, target: Value) -> None:
        """Pack 64 runs of 32 bytes. The next cell along K is prefetched."""
        builder, unit, lines = self.builder, self.unit, []
        for first in range(0, CELL, 4 // unit.itemsize):
            steps = []
            for step in range(first, first + 4 // unit.itemsize):
                self._prefetch(self._moved(source, stride, step + CELL))
                steps.append(self._load(self._moved(source, stride, step), ir.VectorType(_I8, TILE)))
            if unit.itemsize == 2:
                steps = [builder.sext(step, ir.VectorType(_I16, TILE)) for step in steps]
            line = builder.bitcast(self._joined(self._transposed(steps)), ir.VectorType(_I32, TILE))
            if unit.unsigned and side == Side.A:
                line = builder.xor(line, line.type([0x80808080] * TILE))
            lines.append(line)
        for number, line in enumerate(self._transposed(lines) if unit.by_rows and side == Side.A else lines):
            stored = self._store(line, self._moved(target, _LINE, number))
            if streamed:  # past the cache; taking the GIL on return is the fence that such stores need
                stored.align = 16
                stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    def multiply_tile(
        self, cells: Value, a: Value, b: Value, sums: Value, adding: Value, ahead: Value
    ) -> None:
        """Set or add to a tile of sums. `AHEAD` bytes for each cell are prefetched from `ahead` on."""
        multiply = self._on_tiles if self.unit is AMX else self._on_vectors
        multiply(cells, a, b, sums, self.builder.icmp_unsigned("!=", adding, _I64(0)), ahead)

    def begin(self) -> None:
        """Let the function's plain loops use the full vector width, and set this thread's tiles up."""
        prefer_vector_width(self.builder.function, 32 * max(self.unit.lanes, 8))
        if self.unit is AMX:
            palette = [1, *[0] * 15, *[_CACHE_LINE, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]
            slot = cgutils.alloca_once_value(self.builder, ir.VectorType(_I8, 64)(palette))
            self._amx("ldtilecfg", self.builder.bitcast(slot, cgutils.voidptr_t))

    def end(self) -> None:
        """Free the tiles, which the system would otherwise save at each switch of threads."""
        if self.unit is AMX:
            self._amx("tilerelease")

    def _on_tiles(self, cells: Value, a: Value, b: Value, sums: Value, adding: Value, ahead: Value) -> None:
        """Tile registers 0 to 3 hold the sums, 4 and 5 the halves of A, and 6 and 7 those of B."""
        builder, cell_bytes = self.builder, self.unit.cell_bytes

        def move(name: str, tile: int, base: Value, offset: int, stride: int) -> None:
            pointer = builder.inttoptr(self._moved(base, offset), cgutils.voidptr_t)
            self._amx(name, _I8(tile), pointer, _I64(stride))

        def move_sums(name: str) -> None:
            for tile in range(4):
                move(name, tile, sums, tile // 2 * 16 * _LINE + tile % 2 * _CACHE_LINE, _LINE)

        with builder.if_else(adding) as (add, assign):
            with add:
                move_sums("tileloadd64")
            with assign:
                for tile in range(4):
                    self._amx("tilezero", _I8(tile))
        with cgutils.for_range(builder, cells) as cell:
            left, right = (self._moved(x, cell_bytes, cell.index) for x in (a, b))
            for down, across in itertools.product(range(2), repeat=2):
                if not across:
                    move("tileloadd64", 4 + down, left, down * cell_bytes // 2, _CACHE_LINE)
                if not down:  # B passes through, so it need not displace A from L1
                    move("tileloaddt164", 6 + across, right, across * _CACHE_LINE, _LINE)
                self._amx("tdpbssd", _I8(2 * down + across), _I8(4 + down), _I8(6 + across))
            self._prefetch_ahead(ahead, cell.index)
        move_sums("tilestored64")

    def _on_vectors(self, cells: Value, a: Value, b: Value, sums: Value, adding: Value, ahead: Value) -> None:
        """Work through the tile in parts that fit the registers, each two vectors wide.

        Where A is packed plus 128, a first row of zeros in that form gives what every sum has too much.
        """
        builder, unit = self.builder, self.unit
        vector = ir.VectorType(_I32, unit.lanes)
        rows = np.arange(-unit.unsigned, TILE)
        parts = np.array_split(rows, -(-len(rows) // (11 if unit.lanes == 16 else 6)))
        with cgutils.for_range_slice(builder, _I64(0), _I64(_LINE), _I64(8 * unit.lanes)) as (column, _):
            excess = [vector(None)] * 2
            for part in parts:
                found = self._rows(
                    part.tolist(), cells, a, builder.add(b, column), ahead if part is parts[0] else None
                )
                excess = found.pop(-1, excess)
                for (row, totals), half in itertools.product(found.items(), range(2)):
                    place = self._moved(builder.add(sums, column), row * _LINE + half * 4 * unit.lanes)
                    old = builder.select(adding, self._load(place, vector), vector(None))
                    self._store(builder.add(builder.sub(totals[half], excess[half]), old), place)

    def _rows(
        self, rows: Sequence[int], cells: Value, a: Value, b: Value, ahead: Value | None
    ) -> dict[int, list[Value]]:
        """Sum some rows of two vectors' columns over all the cells."""
        builder, unit = self.builder, self.unit
        vector = ir.VectorType(_I32, unit.lanes)
        slots = {row: [cgutils.alloca_once_value(builder, vector(None)) for _ in range(2)] for row in rows}
        next_word, next_row = (4, _CACHE_LINE) if unit.by_rows else (_LINE, 4)
        with cgutils.for_range(builder, cells) as cell:
            left, right = (self._moved(x, unit.cell_bytes, cell.index) for x in (a, b))
            if ahead is not None:
                self._prefetch_ahead(ahead, cell.index)
            with cgutils.for_range(builder, _I64(unit.cell_bytes // _LINE)) as line:
                words, start = self._moved(left, next_word, line.index), self._moved(right, _LINE, line.index)
                columns = [self._load(self._moved(start, half * 4 * unit.lanes), vector) for half in range(2)]
                for row, totals in slots.items():
                    word = (
                        _I32(0x80808080) if row < 0 else self._load(self._moved(words, row * next_row), _I32)
                    )
                    first = builder.insert_element(vector(ir.Undefined), word, _I32(0))
                    spread = self._picked(first, first, [0] * unit.lanes)
                    for total, other in zip(totals, columns, strict=True):
                        builder.store(self._dot(builder.load(total), spread, other), total)
        return {row: list(map(builder.load, totals)) for row, totals in slots.items()}

    def _dot(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each lane the products of the numbers in its words of `a` and `b`."""
        builder, lanes = self.builder, self.unit.lanes
        if self.unit is AVX2:
            pairs = (builder.bitcast(x, ir.VectorType(_I16, 2 * lanes)) for x in (a, b))
            return builder.add(total, self._call("llvm.x86.avx2.pmadd.wd", total.type, *pairs))
        if self.unit is not PLAIN:
            return self._call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, a, b)
        for shift in range(0, 32, 8):
            up, down = total.type([shift] * lanes), total.type([24] * lanes)
            total = builder.add(total, builder.mul(*(builder.ashr(builder.shl(x, up), down) for x in (a, b))))
        return total

    def _transposed(self, rows: list[Value]) -> list[Value]:
        """Transpose a matrix, which keeps its cut into vectors. Each perfect shuffle does one bit of it."""
        length, half = rows[0].type.count, len(rows) // 2
        low = [at // 2 + at % 2 * length for at in range(length)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self._picked(*pair, [at + by for at in low]) for pair in pairs for by in (0, length // 2)]
        return rows

    def _joined(self, vectors: list[Value]) -> Value:
        if len(vectors) == 1:
            return vectors[0]
        first, second = self._joined(vectors[: len(vectors) // 2]), self._joined(vectors[len(vectors) // 2 :])
        return self._picked(first, second, list(range(2 * first.type.count)))

    def _picked(self, first: Value, second: Value, order: list[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))

    def _prefetch_ahead(self, ahead: Value, cell: Value) -> None:
        for offset in range(0, AHEAD, _CACHE_LINE):
            self._prefetch(self._moved(self._moved(ahead, AHEAD, cell), offset))

    def _prefetch(self, address: Value) -> None:
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        self._call(
            "llvm.prefetch.p0", ir.VoidType(), pointer, *map(_I32, (0, 2, 1))
        )  # to read, into L2, as data

    def _amx(self, name: str, *arguments: Value) -> None:
        self._call(f"llvm.x86.{name}", ir.VoidType(), *arguments)

    def _call(self, name: str, returns: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def _moved(self, address: Value, stride: Value | int, count: Value | int = 1) -> Value:
        factors = (_I64(x) if isinstance(x, int) else x for x in (stride, count))
        return self.builder.add(address, self.builder.mul(*factors))

    def _load(self, address: Value, of: Any) -> Value:
        return self.builder.load(self.builder.inttoptr(address, of.as_pointer()), align=1)

    def _store(self, value: Value, address: Value) -> Value:
        return self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)


def _as_intrinsic(method: Callable[..., None]) -> Any:
    """Make `f(constants, operands)` of an emitter's method. The first constant is the number of the unit."""

    def typed(_: Any, constants: Any, operands: Any) -> Any:
        number, *others = (constant.literal_value for constant in constants)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> None:
            method(_Emitter(builder, UNITS[number]), *others, *cgutils.unpack_tuple(builder, arguments[1]))

        return types.void(constants, operands), emit

    return intrinsic(prefer_literal=True)(typed)


begin, end = _as_intrinsic(_Emitter.begin), _as_intrinsic(_Emitter.end)
pack_cell, multiply_tile = _as_intrinsic(_Emitter.pack_cell), _as_intrinsic(_Emitter.multiply_tile)
