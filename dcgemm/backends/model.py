"""The sizes and rates by which a planner knows a back end."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

from dcgemm.core.region import Shape, round_up


class Side(IntEnum):
    """Which factor of A·B an operand is."""

    A = 0
    B = 1


@dataclass(frozen=True)
class KernelModel:
    """A back end, as the planner sees it."""

    name: str
    tile: tuple[int, int]  # M and N of a block are padded to multiples of these
    itemsize: int  # bytes per accumulated element
    flop_rate: float  # per slot and second, counting the padding
    pack_rate: float  # packed bytes per slot and second
    depth_panel: int = 0  # K is packed in equal panels of at most this length; 0 for one panel
    scratch: int = 0  # bytes that a running pad needs beside its result
    finishing: int = 0  # likewise a combine on the CPU, to unpack its sums
    sum_seconds: float = 0  # that each product spends on an element of its result, whatever its K
    longest: float = math.inf  # of a block's M, N and K, and the most matrices in one
    streamed: Side | None = None  # a factor that has no pads: each product reads its own part

    @property
    def packed_itemsize(self) -> int:
        return self.itemsize

    def depth_panels(self, depth: int) -> tuple[int, int]:
        """The number and length of the panels that hold `depth` steps of K."""
        count = math.ceil(depth / self.depth_panel) if self.depth_panel else 1
        return count, math.ceil(depth / count)

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        """The size of a packed (*batch, M or N, K) block."""
        if side is self.streamed:
            return 0
        *batch, free, depth = shape
        padded = round_up(free, self.tile[side]) * math.prod(self.depth_panels(depth))
        return math.prod(batch) * padded * self.packed_itemsize

    def twin_bytes(self, shape: Shape) -> int:
        """What it adds to a packed block of A, to have its conjugate as B."""
        return self.packed_bytes(Side.B, shape)

    def working_bytes(self, shape: Shape, depth: int) -> int:
        """What the product of a (*batch, M, N) block needs beside its result."""
        return 0

    def sum_bytes(self, shape: Shape) -> int:
        """The size of the partial sum of a (*batch, M, N) block."""
        *batch, m, n = shape
        return math.prod(batch) * round_up(m, self.tile[0]) * round_up(n, self.tile[1]) * self.itemsize


@dataclass(frozen=True, kw_only=True)
class DeviceModel(KernelModel, ABC):
    """A back end that keeps its buffers on a GPU, and runs one product at a time there.

    `pack_rate` and `scratch` are a core's, as it stages the data of a pad or a combine.
    """

    link_rate: float  # bytes per second, each way

    @property
    def sent_itemsize(self) -> int:
        """The bytes in which an element of a factor crosses the link."""
        return self.itemsize

    @abstractmethod
    def pad_seconds(self, elements: float, pads: float) -> float:
        """Of the device, once the elements of these pads have arrived."""

    @abstractmethod
    def product_seconds(self, shape: Shape, depth: int) -> float:
        """Of the device, for a (*batch, M, N) block."""
