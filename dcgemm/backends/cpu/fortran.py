"""Calls SciPy's BLAS and LAPACK on each matrix of a stack. Its own wrappers copy, and keep the GIL."""

import functools
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  # so that its BLAS is loaded when a map limits the threads
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.core.arrays import Array, DType

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}


def call_each(routine: str, dtype: DType, *arguments: str | int | Array) -> None:
    """Call a routine such as "blas.trsm" with Fortran's arguments: letters, integers and arrays.

    An array is a stack of C-ordered matrices, which Fortran sees transposed. The leading axes broadcast.
    """
    stacks = [_stack(argument) for argument in arguments]
    assert all(x.size == 0 or x[(0,) * (x.ndim - 2)].flags.c_contiguous for x in stacks)
    assert all(x.flags.writeable and x.dtype in (dtype, np.intc, "S1") for x in stacks)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    strides = [np.broadcast_to(x, batch + x.shape[-2:]).strides[:-2] for x in stacks]
    tables = batch, [x.ctypes.data for x in stacks]
    _loop(len(stacks))(
        _address(routine, dtype), *(np.array(x, np.intp) for x in tables), np.array(strides, np.intp)
    )


def _stack(argument: str | int | Array) -> Array:
    if isinstance(argument, np.ndarray):
        return argument
    return np.full((1, 1), argument, "S1" if isinstance(argument, str) else np.intc)


@functools.cache
def _address(routine: str, dtype: DType) -> int:
    library, name = routine.split(".")
    return int(get_cython_function_address(f"scipy.linalg.cython_{library}", _PREFIXES[dtype.char] + name))


def _type_call(_: Any, count: Any, function: Any, pointers: Any) -> Any:
    word = ir.IntType(64)
    declared = ir.FunctionType(ir.VoidType(), [word] * count.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        table = builder.inttoptr(arguments[2], word.as_pointer())
        given = [builder.load(builder.gep(table, [word(at)])) for at in range(count.literal_value)]
        builder.call(builder.inttoptr(arguments[1], declared.as_pointer()), given)

    return types.void(count, function, pointers), emit


_call = intrinsic(prefer_literal=True)(_type_call)


@functools.cache
def _loop(count: int) -> Kernel:
    """Compile the loop for a routine of so many arguments."""

    def each(function: int, batch: Array, starts: Array, strides: Array) -> None:
        pointers = np.empty(count, np.intp)
        for matrix in range(batch.prod()):
            rest = matrix
            for argument in range(count):
                pointers[argument] = starts[argument]
            for axis in range(len(batch) - 1, -1, -1):
                rest, along = divmod(rest, batch[axis])
                for argument in range(count):
                    pointers[argument] += along * strides[argument, axis]
            _call(count, function, np.intp(pointers.ctypes.data))

    return compile_variant(each, (count,), types.intp, *(strided(np.intp, ndim) for ndim in (1, 1, 2)))
