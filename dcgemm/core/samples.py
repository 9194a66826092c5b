"""Complex samples that are narrower than any complex type. They travel as records until they are used."""

from collections.abc import Sequence

import numpy as np

from dcgemm.core.arrays import Array, DType, Reused

# The field's name says which part is in the high four bits, and which code stands for zero.
_NIBBLES = {f"{order}{offset}": (order == "ri", offset) for order in ("ri", "ir") for offset in (0, 8)}
_EXACT_IN_SINGLE = 2**24 // 2**16  # terms, of which none is greater than 255²
_LOOKED_UP = 1 << 15  # bytes at a time, since NumPy makes an index of 64 bits of each
_BYTE_PAIR = np.dtype([("re", np.int8), ("im", np.int8)])


def pair_type(part: DType) -> DType:
    """Give the type of (re, im) side by side: a complex type if there is one, and otherwise a record."""
    part = part.newbyteorder("=")
    if part.kind == "f" and part.itemsize >= 4:
        return np.result_type(part, np.complex64)
    return np.dtype([("re", part), ("im", part)])


def nibble_type(order: str, offset: int) -> DType:
    """Give the record type of 4 + 4 bits in a byte. Without an offset they are two's complement."""
    return np.dtype([(f"{order}{offset}", np.uint8)])


def nibble_coding(dtype: DType) -> tuple[bool, int] | None:
    """Say whether a 4 + 4-bit type has its real part high, and its offset. Other types give None."""
    return _NIBBLES.get(dtype.names[0]) if dtype.names else None


def numeric_type(dtype: DType) -> DType:
    """Give the complex type that holds samples. Any other type is returned as it is."""
    return np.result_type(dtype[0], np.complex64) if dtype.names else dtype


def holds_integers(dtype: DType) -> bool:
    return (dtype[0] if dtype.names else dtype).kind in "biu"


def holds_bytes(dtype: DType) -> bool:
    """Say whether its numbers, or their parts, are integers of at most 8 bits."""
    return holds_integers(dtype) and (dtype[0] if dtype.names else dtype).itemsize == 1


def exact_type(dtype: DType, depth: int) -> DType:
    """Widen a floating type, unless it holds every sum of so many products of 8-bit samples."""
    return dtype if depth <= _EXACT_IN_SINGLE else np.result_type(dtype, np.float64)


def narrowest(dtype: DType, arithmetic: DType) -> DType:
    """Give the signed integers of at most 16 bits, or pairs of them, that hold `dtype`; or `arithmetic`."""
    part = np.dtype(np.int8) if nibble_coding(dtype) else dtype[0] if dtype.names else dtype
    part = np.result_type(part, np.int8)
    if part.kind != "i" or part.itemsize > 2 or bool(dtype.names) != (arithmetic.kind == "c"):
        return arithmetic
    return pair_type(part) if dtype.names else part


def parts_of(pairs: Array) -> Array:
    """View pairs or complex numbers as reals, with (re, im) as a last axis."""
    return pairs[..., np.newaxis].view(pairs.dtype[0] if pairs.dtype.names else pairs.real.dtype)


def expand(values: Array, dtype: DType, room: Reused) -> Array:
    """Copy numbers or samples to this type, in the same order in memory."""
    return expand_into(room.like(values, dtype), values)


def expand_into(target: Array, values: Array) -> Array:
    if not values.dtype.names:
        target[...] = values
    elif not (coding := nibble_coding(values.dtype)):
        parts_of(target)[...] = parts_of(values)
    elif target.dtype == _BYTE_PAIR:
        _unpack(target.view("<u2"), values.view(np.uint8), *coding)
    else:
        expand_into(target, expand(values, _BYTE_PAIR, Reused()))
    return target


def _unpack(words: Array, codes: Array, real_is_high: bool, offset: int) -> None:
    """Widen 4 + 4 bits to two int8, by arithmetic: NumPy vectorises that, and not a table look-up."""
    words[...] = codes
    words ^= 0 if offset else 0x88
    words *= 0x1001  # a second copy of the low bits, three nibbles up
    words >>= 4
    words &= 0x0F0F
    if not real_is_high:
        words.byteswap(inplace=True)
    parts = words[..., np.newaxis].view(np.int8)
    parts -= 8


def code_table(levels: Sequence[float], high_first: bool) -> Array:
    """Give the numbers that each of the 256 bytes holds, as int8 if that holds the levels of all codes."""
    bits, values = len(levels).bit_length() - 1, np.array(levels)
    shifts = np.arange(0, 8, bits)[:: -1 if high_first else 1]
    narrow = ((values % 1 == 0) & (values >= -128) & (values < 128)).all()
    return np.asarray(values[np.arange(256)[:, None] >> shifts & len(levels) - 1], "i1" if narrow else "f4")


def decode(codes: Array, table: Array, target: Array) -> Array:
    """Look up each byte in a `code_table`. The target is contiguous, and has the table's last axis too."""
    flat, rows = codes.reshape(-1), target.reshape(-1, table.shape[1])
    for start in range(0, flat.size, _LOOKED_UP):
        table.take(flat[start : start + _LOOKED_UP], 0, rows[start : start + _LOOKED_UP], "clip")
    return target
