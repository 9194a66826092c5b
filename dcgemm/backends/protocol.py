"""What a back end must do. `reference.py` is the shortest implementation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.arrays import Allocate, Array, DType, Piece
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Region, Shape
from dcgemm.errors import WorkerUnavailableError


class Cancellation:
    """A flag that compiled loops can poll."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.uint8)

    def set(self) -> None:
        self.flag[0] = 1

    def is_set(self) -> bool:
        return bool(self.flag[0])

    def check(self) -> None:
        if self.is_set():
            raise WorkerUnavailableError("the job has left this worker")


class Space(Protocol):
    """A kind of memory, from which a pool makes the `allocate` that a back end is given."""

    def reserve(self, nbytes: int) -> Any:
        """Goes back to the system when it is dropped."""

    def view(self, memory: Any, dtype: DType) -> Array:
        """A new flat array over all of that memory, which its own views keep alive."""

    def pinned(self, allocate: Allocate) -> Allocate:
        """Wrap an allocator of host memory, so that its arrays are copied to and from here directly."""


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

    @property
    def space(self) -> Space | None:
        """Where its buffers lie, if not on the host."""

    def prepare(self) -> None:
        """Compile or load the kernels in this process."""

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Packed:
        """Pack a block from pieces that cover it once: numbers or samples, in any byte order and strides."""

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[Packed, Packed]:
        """From one pass over the pieces, the block as A, and its conjugate as B."""

    def multiply(
        self,
        a: Packed,
        b: Packed,
        total: Sum | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Sum:
        """total + A·B, in a new buffer. Batch axes of length 1 broadcast.

        Elements whose column is greater than their row plus `diagonal` are not needed, and may hold anything.
        After a cancellation it returns early, and the values mean nothing. A GPU counts its nanoseconds
        as "device", and a product that its tuned kernel could not be trusted with in "fallbacks".
        """

    def unpack(self, total: Sum, region: Region, room: Array | None = None) -> Iterator[Piece]:
        """Pieces that cover some (*batch, M, N) of the sum once, counted from the region's corner.

        They lie on the host, and the caller must not change them. `room` is where the caller will put them,
        so a back end that has to copy them may do that, and yield `room` itself.
        """


class Reducer(Backend[Packed, Sum], Protocol):
    """A back end that can reduce a product without keeping it."""

    def reduce(
        self,
        a: Packed,
        b: Packed,
        total: Sum | None,
        mate: Packed | None,
        reduction: Reduction,
        first_column: int,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
    ) -> Array:
        """For C = total + A·B, the sum of C·conj(mate or C) over the block's part of each group of columns.

        `mate` is a block of C's shape, packed as A. The result lies on the host, in the reduction's sum type.
        """


class Streamer(Backend[Packed, Sum], Protocol):
    """A back end for a thin product, whose large factor is not worth packing. Its model names that."""

    def stream(
        self, shape: Shape, pieces: Iterable[Piece], other: Packed, total: Sum | None, allocate: Allocate
    ) -> Sum:
        """total + A·B, in a new buffer, from pieces that cover a block of the large factor once."""


class Hemv(Backend[Packed, Sum], Protocol):
    """A back end that multiplies a few vectors by a stored triangle and its mirror image, in one pass."""

    def working_bytes(self, elements: int) -> int:
        """Count what a running `hemv` allocates beside a sum of so many elements."""

    def hemv(self, pieces: Iterable[Piece], vectors: Packed, allocate: Allocate, counts: Counter[str]) -> Sum:
        """Compute what pieces of one matrix add. Each lies in its triangle, or on its diagonal."""
