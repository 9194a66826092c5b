"""Polynomials as a product: sums = table · powers.

The powers of a panel of x are built in L1, and every tile of the table's rows is multiplied by them there.
Complex numbers stay interleaved, so real coefficients see only twice as many real powers. A complex row of
the table is two real rows, whose sums are joined as they are stored.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.backends.cpu.target import host_target
from dcgemm.core.arrays import Array, DType

Value = Any  # of LLVM IR

ROWS, _VECTORS = 4, 3  # of a tile: with its operands it fills 16 registers
_PANEL = 2 * _VECTORS  # vectors whose powers are built side by side, to hide the latency of each
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class _Emitter:
    """Addresses are integers, and offsets are in bytes."""

    def __init__(self, builder: ir.IRBuilder, vector_bytes: int, real_bytes: int) -> None:
        self.builder, self.vector_bytes, self.real_bytes = builder, vector_bytes, real_bytes
        self.real = ir.FloatType() if real_bytes == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, vector_bytes // real_bytes)
        self.signs = self.vector([-1.0, 1.0] * (self.vector.count // 2))

    def powers(self, is_complex: bool, x: Value, powers: Value, terms: Value) -> None:
        """From the first on. One that would be subnormal becomes 0, since those are slow to multiply."""
        builder, tiny = self.builder, self.vector(float(np.finfo(f"f{self.real_bytes}").tiny))
        xs = [self._load(x, v) for v in range(_PANEL)]
        sizes = [self._call("fabs", x) for x in xs]
        if is_complex:
            sizes = [builder.fadd(size, self._pick(size, 1, 0)) for size in sizes]
        floors = [builder.fdiv(tiny, size) for size in sizes]
        slots = [cgutils.alloca_once_value(builder, x) for x in xs]
        with cgutils.for_range(builder, terms, start=_I64(1)) as loop:
            row = self._moved(powers, loop.index, _PANEL * self.vector_bytes)
            for v, (x, floor, slot) in enumerate(zip(xs, floors, slots, strict=True)):
                self._store(power := builder.load(slot), row, v)
                fades = builder.fcmp_ordered("<", self._call("fabs", power), floor)
                power = builder.select(fades, self.vector(None), power)
                if is_complex:
                    across = builder.fmul(
                        self._pick(power, 1, 0), builder.fmul(self._pick(x, 1, 1), self.signs)
                    )
                    builder.store(self._call("fmuladd", power, self._pick(x, 0, 0), across), slot)
                else:
                    builder.store(builder.fmul(power, x), slot)

    def tile(
        self,
        is_complex: bool,
        table: Value,
        powers: Value,
        terms: Value,
        sums: Value,
        stride: Value,
        last: Value,
    ) -> None:
        """From the last term to the first, so that small ones are added while the sums are small.

        Rows past the `last` are copies of it, and are stored over it.
        """
        builder = self.builder
        slots = [
            [cgutils.alloca_once_value(builder, self.vector(None)) for _ in range(_VECTORS)]
            for _ in range(ROWS)
        ]
        with cgutils.for_range(builder, terms) as loop:
            k = builder.sub(builder.sub(terms, _I64(1)), loop.index)
            row = self._moved(powers, k, _PANEL * self.vector_bytes)
            columns = [self._load(row, v) for v in range(_VECTORS)]
            for number, row_slots in enumerate(slots):
                address = self._moved(
                    self._moved(table, k, ROWS * self.real_bytes), _I64(number), self.real_bytes
                )
                scalar = builder.load(builder.inttoptr(address, self.real.as_pointer()))
                first = builder.insert_element(self.vector(ir.Undefined), scalar, _I32(0))
                coefficient = builder.shuffle_vector(
                    first, first, ir.VectorType(_I32, self.vector.count)(None)
                )
                for slot, column in zip(row_slots, columns, strict=True):
                    builder.store(self._call("fmuladd", coefficient, column, builder.load(slot)), slot)
        for row, number in enumerate(range(0, ROWS, 1 + is_complex)):
            clamped = builder.select(builder.icmp_signed("<", last, _I64(row)), last, _I64(row))
            place = builder.add(sums, builder.mul(clamped, stride))
            for v in range(_VECTORS):
                total = builder.load(slots[number][v])
                if is_complex:
                    total = self._call(
                        "fmuladd", self._pick(builder.load(slots[number + 1][v]), 1, 0), self.signs, total
                    )
                self._store(total, place, v)

    def _pick(self, values: Value, first: int, second: int) -> Value:
        """Of each pair of lanes."""
        order = [pair + lane for pair in range(0, self.vector.count, 2) for lane in (first, second)]
        return self.builder.shuffle_vector(values, values, ir.VectorType(_I32, len(order))(order))

    def _call(self, name: str, *arguments: Value) -> Value:
        signature = ir.FunctionType(self.vector, [self.vector] * len(arguments))
        name = f"llvm.{name}.v{self.vector.count}f{8 * self.real_bytes}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def _moved(self, address: Value, count: Value, step: int) -> Value:
        return self.builder.add(address, self.builder.mul(count, _I64(step)))

    def _pointer(self, address: Value, vectors: int) -> Value:
        return self.builder.inttoptr(
            self._moved(address, _I64(vectors), self.vector_bytes), self.vector.as_pointer()
        )

    def _load(self, address: Value, vectors: int) -> Value:
        return self.builder.load(self._pointer(address, vectors), align=1)

    def _store(self, values: Value, address: Value, vectors: int) -> None:
        self.builder.store(values, self._pointer(address, vectors), align=1)


def _type_step(
    _: Any, builds: Any, vector_bytes: Any, real_bytes: Any, is_complex: Any, operands: Any
) -> Any:
    """Build a panel's powers, or multiply a tile."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> None:
        emitter = _Emitter(builder, vector_bytes.literal_value, real_bytes.literal_value)
        step: Any = emitter.powers if builds.literal_value else emitter.tile
        step(is_complex.literal_value, *cgutils.unpack_tuple(builder, arguments[-1]))

    return types.void(builds, vector_bytes, real_bytes, is_complex, operands), emit


_step = intrinsic(prefer_literal=True)(_type_step)


@functools.cache
def polynomial_kernel(x_type: DType, table_type: DType) -> Kernel:
    """It takes reals: the table in groups of rows, whole panels of x, and the sums, which may replace x."""
    real, vector_bytes = np.finfo(x_type).dtype, host_target().vector_bytes
    real_bytes, panel_bytes = real.itemsize, _PANEL * vector_bytes
    complex_x, complex_table = int(x_type.kind == "c"), int(table_type.kind == "c")

    def polynomials(table: Array, x: Array, sums: Array, cancelled: Array) -> None:
        groups, terms, _ = table.shape
        width = panel_bytes // real_bytes
        memory = np.empty((terms + 1) * width, table.dtype)
        skipped = -np.intp(memory.ctypes.data) % vector_bytes // real_bytes
        for lane in range(width):
            memory[skipped + lane] = 0 if complex_x and lane % 2 else 1
        last, stride = len(sums) - 1, sums.strides[0]
        for offset in range(0, len(x) * real_bytes, panel_bytes):
            if cancelled[0]:
                return
            powers = np.intp(memory.ctypes.data) + skipped * real_bytes
            _step(1, vector_bytes, real_bytes, complex_x, (np.intp(x.ctypes.data) + offset, powers, terms))
            for group in range(groups):
                coefficients = np.intp(table.ctypes.data) + group * table.strides[0]
                for half in range(0, panel_bytes, _VECTORS * vector_bytes):
                    at = np.intp(sums.ctypes.data) + offset + half
                    first = ROWS * group >> complex_table
                    _step(
                        0,
                        vector_bytes,
                        real_bytes,
                        complex_table,
                        (coefficients, powers + half, terms, at + first * stride, stride, last - first),
                    )

    arrays = strided(real, 3), strided(real, 1), strided(real, 2, writable=True), strided(np.uint8, 1)
    return compile_variant(polynomials, (real_bytes, complex_x, complex_table), *arrays)
