"""The buffers and counters of one reader or writer."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from dcgemm.core.arrays import Allocate, Array, DType
from dcgemm.core.region import Shape


@dataclass
class IOContext:
    """One reader's or writer's buffers, reused from chunk to chunk, and its count of what it moved."""

    allocate: Allocate = np.empty
    counts: Counter[str] = field(default_factory=Counter)
    cropping: bool = False  # a view leaves out some of the source, so no read may meet a chunk's corner
    check_cancelled: Callable[[], None] = lambda: None  # raises once the job has left this worker
    _buffers: dict[str, Array] = field(default_factory=dict)
    _prefix: str = ""

    def beside(self, name: str) -> "IOContext":
        """With other buffers, to read a second source while a piece of the first is in use."""
        return replace(self, _prefix=f"{self._prefix}{name}/")

    def buffer(self, purpose: str, shape: Shape, dtype: DType) -> Array:
        """Valid until the next one is taken for the same purpose."""
        purpose, nbytes = self._prefix + purpose, math.prod(shape) * dtype.itemsize
        if purpose not in self._buffers or self._buffers[purpose].size < nbytes:
            # Compressed chunks differ a little in size, so a buffer that had to grow gets room to spare.
            spare = 0 if self._buffers.pop(purpose, None) is None else nbytes // 16
            self._buffers[purpose] = self.allocate((nbytes + spare,), np.dtype(np.uint8))
        return self._buffers[purpose][:nbytes].view(dtype).reshape(shape)
