"""The back end of `series` on a GPU. It multiplies, and the host reduces and finishes."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.backends.cuda.backend import DeviceSpace
from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.cuda.kernels import compiler
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.streams import STAGING_BYTES, borrowed_stream
from dcgemm.backends.model import DeviceModel, KernelModel
from dcgemm.backends.protocol import Cancellation, Space
from dcgemm.backends.series.backend import (
    SCRATCH,
    FunctionIndices,
    Rows,
    SeriesBackend,
    SeriesModel,
    in_groups,
)
from dcgemm.core.arrays import Allocate, Array, DType, Piece
from dcgemm.core.region import Shape, ceil_div

_ROWS, _THREADS, _VECTOR_BYTES = 16, 256, 16
_MULTIPLY_ADD_RATE = 1.5e11  # of a multiprocessor, in single precision
_MEMORY_RATE, _LINK_RATE, _LAUNCH_SECONDS = 2e12, 45e9, 3e-4


def constants(x_type: DType, table_type: DType) -> dict[str, int | str]:
    """Give the compile-time constants of polynomials.cu."""
    sizes = {"ROWS": _ROWS, "THREADS": _THREADS, "COMPLEX_TABLE": int(table_type.kind == "c")}
    return compiler.number(x_type) | sizes


@functools.cache
def _module(x_type: DType, table_type: DType) -> Any:
    return compiler.load("polynomials.cu", **constants(x_type, table_type))


def queue_polynomials(table: Array, x: DeviceArray, sums: DeviceArray) -> None:
    """Queue sums = table · powers of x on the current stream. The sums are dense, in rows as long as x."""
    groups, length = in_groups(table, _ROWS), x.nbytes // _VECTOR_BYTES
    arguments = cupy.asarray(groups), np.int32(table.shape[1]), x, np.int64(length), sums, np.int32(len(sums))
    kernel = _module(x.dtype, table.dtype).get_function("polynomials")
    kernel((ceil_div(length, _THREADS), len(groups)), (_THREADS,), arguments, shared_mem=groups[0].nbytes)


@dataclass(frozen=True, kw_only=True)
class _Model(SeriesModel, DeviceModel):
    def pad_seconds(self, elements: float, pads: float) -> float:
        return 0

    def product_seconds(self, shape: Shape, depth: int) -> float:
        return _LAUNCH_SECONDS + self.sum_bytes(shape) / _MEMORY_RATE


@dataclass(frozen=True)
class CudaSeriesBackend(SeriesBackend):
    gpu: Gpu

    @property
    def space(self) -> Space:
        return DeviceSpace()

    @functools.cached_property
    def model(self) -> KernelModel:
        sizes = self._sizes(self.gpu.processors * _MULTIPLY_ADD_RATE * 4 / self.expansions.real.itemsize)
        name, scratch = f"powers on {self.gpu.name}", SCRATCH + STAGING_BYTES
        return _Model(name, **sizes, pack_rate=2e9, scratch=scratch, link_rate=_LINK_RATE)

    def multiply(
        self,
        a: FunctionIndices,
        b: Rows,
        total: Rows | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Rows:
        began, ended = cupy.cuda.Event(), cupy.cuda.Event()

        def timed(shape: Shape, dtype: DType) -> DeviceArray:
            memory = allocate(shape, dtype)  # which may wait
            began.record()
            return memory

        with borrowed_stream() as copier, copier.stream:
            sums = super().multiply(a, b, total, timed, cancellation)
            ended.record()
        if counts is not None:
            counts["device"] += round(cupy.cuda.get_elapsed_time(began, ended) * 1e6)
        return sums

    def evaluate(self, table: Array, x: DeviceArray, sums: DeviceArray, cancellation: Cancellation) -> None:
        queue_polynomials(table, x, sums)

    def _load(self, x_type: DType, table_type: DType) -> None:
        _module(x_type, table_type)

    def _padded(self, shape: Shape, strips: Iterable[Piece], allocate: Allocate) -> DeviceArray:
        with borrowed_stream() as copier, copier.stream:
            return copier.upload(shape, self.expansions.working, strips, False, allocate)

    def _fetched(self, sums: DeviceArray) -> Iterator[Piece]:
        with borrowed_stream() as copier:
            yield from copier.download(sums)
