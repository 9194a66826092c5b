"""The sizes past which a call is refused."""

import math

from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div
from dcgemm.errors import InputValueError

MOST_AXES = 32  # packed blocks have four more, and NumPy allows 64
MOST_LENGTH = 2**40
MOST_ELEMENTS = 2**50
MOST_CHUNK_BYTES = 4 << 30  # each is handled whole, and S3 takes 5 GB in one request
MOST_OUTPUT_CHUNKS = 2**22  # a resume holds a record of each
MOST_SLOTS = 2**20  # of all workers: a plan is played out on each


def check_axes(name: str, shape: Shape) -> None:
    if len(shape) > MOST_AXES:
        raise InputValueError(f"{name} has {len(shape)} axes, and the limit is {MOST_AXES}")


def check_shape(name: str, shape: Shape) -> None:
    check_axes(name, shape)
    if max(shape, default=0) > MOST_LENGTH or math.prod(shape) > MOST_ELEMENTS:
        raise InputValueError(
            f"{name} has shape {shape}, past the limit of 2^{MOST_LENGTH.bit_length() - 1} along an axis "
            f"or 2^{MOST_ELEMENTS.bit_length() - 1} elements. Compute it in parts"
        )


def check_chunks(name: str, layout: Layout) -> None:
    if layout.unit_bytes > MOST_CHUNK_BYTES:
        raise InputValueError(
            f"{name} is stored in units of {layout.unit}, past the limit of {MOST_CHUNK_BYTES >> 30} GiB. "
            "Use smaller chunks"
        )


def check_units(name: str, layout: Layout) -> None:
    """Refuse an output whose chunks or shards are too large or too many."""
    check_chunks(name, layout)
    if (count := math.prod(map(ceil_div, layout.shape, layout.unit))) > MOST_OUTPUT_CHUNKS:
        raise InputValueError(
            f"{name} would have {count:,} chunks or shards, and the limit is {MOST_OUTPUT_CHUNKS:,}. "
            "Use larger ones, or more memory if dcgemm chose them"
        )
