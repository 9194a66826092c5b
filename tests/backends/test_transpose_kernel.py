"""The transposing copy, against NumPy's."""

import numpy as np
import pytest

from dcgemm.backends.cpu import transpose

PAIRS = np.dtype([("r", "i1"), ("i", "i1")])


def cropped(rng, shape, dtype):
    """Random bytes with a margin along some axes, and the index that leaves the margin out."""
    margins = rng.integers(0, 2, len(shape)) * 3
    whole = np.frombuffer(bytearray(rng.bytes(np.prod(shape + margins) * dtype.itemsize)), dtype)
    return whole.reshape(shape + margins), tuple(
        slice(m // 2, m // 2 + n) for n, m in zip(shape, margins, strict=True)
    )


@pytest.mark.parametrize(
    "dtype", [np.dtype("u1"), PAIRS, np.dtype("f4"), np.dtype("c8"), np.dtype("c16")], ids=str
)
def test_any_permutation_is_copied_bit_for_bit_and_nothing_else_is_touched(dtype, monkeypatch):
    rng, kernel, words = np.random.default_rng(dtype.itemsize), transpose.transpose_kernel, []
    monkeypatch.setattr(transpose, "transpose_kernel", lambda word: words.append(word) or kernel(word))
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 4, 17, 64, 130, 257, 601], rng.integers(2, 5))
        if shape.prod() > 400_000:
            continue
        order = rng.permutation(len(shape))
        source, inside = cropped(rng, shape, dtype)
        values = source[inside][:: rng.choice([1, 1, -1])].transpose(order)
        target, inside = cropped(rng, shape[order], dtype)
        expected = target.copy()
        expected[inside] = values
        transpose.copy_into(target[inside], values)
        assert target.tobytes() == expected.tobytes(), (shape, order)
    assert words.count(dtype.itemsize) > 5


def test_other_types_are_converted_and_fill_values_broadcast():
    values, target = np.arange(200 * 300, dtype=">f4").reshape(200, 300), np.empty((300, 200), "f4")
    transpose.copy_into(target, values.T)
    np.testing.assert_array_equal(target, values.T)
    transpose.copy_into(target, np.broadcast_to(np.float32(7), target.shape))
    assert (target == 7).all()
