"""Tall matrices as stacks of blocks, which a map can take one at a time."""

import numpy as np

from dcgemm.api.views.joining import concatenate
from dcgemm.api.views.view import View, constant


def in_blocks(rows: View, length: int) -> View:
    """Turn (…, row, column) into (…, block, row, column). Zeros fill the last block."""
    if missing := -rows.shape[-2] % length:
        zeros = constant(np.zeros(1, rows.dtype)[0], (*rows.shape[:-2], missing, rows.shape[-1]))
        rows = concatenate([rows, zeros], -2)
    return rows.split(-2, length)


def from_blocks(blocks: View, count: int) -> View:
    """Undo `in_blocks` of so many rows."""
    return blocks.merge((-3, -2))[..., :count, :]


def swapped(x: View) -> View:
    """Transpose each matrix."""
    return x.transpose(*range(x.ndim - 2), -1, -2)
