"""What a back end must do. `reference.py` is the shortest implementation."""

from collections.abc import Iterable
from typing import Protocol, Self, TypeVar

import numpy as np

from dcgemm.spec.arrays import Allocate, Array, Piece
from dcgemm.spec.region import Region, Shape
from dcgemm.spec.resources import KernelModel, Side


class Cancellation:
    """A flag that compiled loops can poll."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.uint8)

    def set(self) -> None:
        self.flag[0] = 1

    def is_set(self) -> bool:
        return bool(self.flag[0])


class Buffer(Protocol):
    """Opaque outside its back end."""

    @property
    def nbytes(self) -> int: ...


class PackedBuffer(Buffer, Protocol):
    def part(self, region: Region) -> Self:
        """A view of some (*batch, M or N) of the block. The last range starts on a tile."""


Packed = TypeVar("Packed", bound=PackedBuffer)
Sum = TypeVar("Sum", bound=Buffer)


class Backend(Protocol[Packed, Sum]):
    """A small picklable value. Its methods change none of their arguments, and may run in many threads.

    Both operands are given as (*batch, free axis, K): A as it stands, B transposed.
    """

    @property
    def model(self) -> KernelModel: ...

    def prepare(self) -> None:
        """Compile or load the kernels in this process."""

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Packed:
        """Pack a block from pieces that cover it once, of any numeric type, byte order and strides."""

    def multiply(
        self, a: Packed, b: Packed, total: Sum | None, allocate: Allocate, cancellation: Cancellation
    ) -> Sum:
        """total + A·B, in a new buffer. Batch axes of length 1 broadcast.

        After a cancellation it returns early, and the values mean nothing.
        """

    def unpack(self, total: Sum) -> Array:
        """The sum as a (*batch, M, N) array, which the caller must not change."""
