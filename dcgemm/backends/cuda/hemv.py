"""The one-pass HEMV and SYMV on a GPU. Each running product borrows a stream."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dcgemm.backends.cuda.backend import CudaBackend, DeviceBlock, DeviceSum
from dcgemm.backends.cuda.kernels import hemv
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.model import CudaModel
from dcgemm.backends.cuda.streams import borrowed_stream
from dcgemm.backends.model import Side
from dcgemm.core.arrays import Allocate, Piece
from dcgemm.core.region import cells, index, leading, whole

_LARGEST_PIECE = 2 << 20  # elements


@dataclass(frozen=True)
class CudaHemv(CudaBackend):
    """The GPU's counterpart of `CpuHemv`, which describes its fields and methods."""

    side: Side
    lower: bool
    conjugate: bool

    @functools.cached_property
    def model(self) -> CudaModel:
        return replace(CudaModel.of(self.dtype, self.gpu, self.route), name=f"one pass on {self.gpu.name}")

    def prepare(self) -> None:
        hemv.kernels(self.dtype)

    def working_bytes(self, elements: int) -> int:
        return hemv.buffer_bytes(_LARGEST_PIECE) + elements * hemv.sum_type(self.dtype).itemsize

    def hemv(
        self, pieces: Iterable[Piece], vectors: DeviceBlock, allocate: Allocate, counts: Counter[str]
    ) -> DeviceSum:
        *batch, count, length = vectors.values.shape
        first, on_left = (0,) * len(batch), self.side is Side.A
        x = vectors.values[first]
        y: DeviceArray = allocate((*batch, length, count) if on_left else (*batch, count, length), self.dtype)
        buffer = hemv.PieceBuffer(hemv.buffer_bytes(_LARGEST_PIECE), self.dtype, allocate)
        with borrowed_stream() as copier, copier.stream:
            sums = hemv.new_sums(x, allocate)

            def flush() -> None:
                began, ended = cupy.cuda.Event(), cupy.cuda.Event(block=True)
                began.record()
                buffer.add_to(sums, x, self.lower, self.conjugate)
                ended.record()
                ended.synchronize()
                counts["device"] += round(cupy.cuda.get_elapsed_time(began, ended) * 1e6)
                buffer.clear()

            for (*_, rows, columns), values in pieces:
                shape = values.shape[-2:]
                for part in cells(whole(shape), leading(shape, _LARGEST_PIECE)):
                    corner = rows.start + part[0].start, columns.start + part[1].start
                    while not buffer.put(copier, *corner, values[first][index(part)]):
                        flush()
            flush()
            hemv.round_sums(sums, y[first].T if on_left else y[first])
        return DeviceSum(y)
