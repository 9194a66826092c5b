"""What a place for a result must do, and the simplest one: the caller's memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dcgemm.core.arrays import Array, DType
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape
from dcgemm.core.units import Units
from dcgemm.io.checkpoint.keeper import LeaseKeeper
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.sink import ArraySink, Partial, Sink, memory_layout
from dcgemm.io.source import Source
from dcgemm.io.storage.location import Location
from dcgemm.io.tasks import Mapper
from dcgemm.io.zarr.coordinates import Coordinates
from dcgemm.io.zarr.metadata import Json

Leasing = Callable[[Location], LeaseKeeper]
"""Gives the job's lease on an array or a group, and takes it first if need be."""


@dataclass(frozen=True)
class Contents:
    """What an output is to hold."""

    shape: Shape
    dtype: DType
    dims: tuple[str, ...] | None
    coordinates: Coordinates
    call: Callable[[], Json] = dict  # its record, which lists the operands' chunks and so is made when needed
    depth: int = 0
    sums: str = "K"  # what the range of a partial sum stands for
    units: Units = ()
    sum_type: DType | None = None  # of partial sums, if it is wider than `dtype`


class Run(Protocol):
    """An output while it is being written."""

    @property
    def sink(self) -> Sink: ...

    @property
    def computed(self) -> bool:
        """Whether an earlier run has computed and checked it all, and left only the sealing."""

    def kept(self, mapper: Mapper) -> dict[Region, tuple[Partial, ...]]:
        """By write unit, what earlier runs have stored and is still sound."""

    def result(self) -> Source:
        """What the sink has been given."""

    def forget(self, regions: Sequence[Region]) -> None:
        """See to it that a later run computes these again."""

    def seal(self, mapper: Mapper, verification: Json | None) -> Json | None:
        """Make it a finished output. Returns its verification, which may be an earlier run's."""


class Output(Protocol):
    """`chunks` is the planner's choice, which counts only where neither the caller nor the array has one."""

    @property
    def location(self) -> Location | None: ...

    @property
    def axis_prefix(self) -> str:
        """For axes without a name. Arrays in one group must not give one name to axes of two lengths."""

    def check(self, contents: Contents, leasing: Leasing) -> Json | None:
        """Raise if it cannot take these contents. Returns its record if it holds them already."""

    def held_bytes(self, contents: Contents) -> int:
        """What the result adds to the caller's memory."""

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        """Say how it is written."""

    def planned(self, contents: Contents, chunks: Shape) -> PlannedSource:
        """Say how it will be read, once it has been written."""

    def writing(self, contents: Contents, chunks: Shape, leasing: Leasing) -> AbstractContextManager[Run]: ...

    def array(self) -> Any:
        """The finished result."""


class InMemory:
    """Its own run, of which nothing outlives a failure."""

    location, axis_prefix, computed = None, "", False
    sink: ArraySink

    def check(self, contents: Contents, leasing: Leasing) -> None:
        """The planner checks its size."""

    def held_bytes(self, contents: Contents) -> int:
        return math.prod(contents.shape) * contents.dtype.itemsize

    def layout(self, contents: Contents, chunks: Shape) -> Layout:
        return memory_layout(contents.shape, contents.dtype)

    def planned(self, contents: Contents, chunks: Shape) -> PlannedSource:
        return PlannedSource(contents.dtype, self.layout(contents, chunks))

    @contextlib.contextmanager
    def writing(self, contents: Contents, chunks: Shape, leasing: Leasing) -> Iterator[Run]:
        self.sink = ArraySink(np.empty(contents.shape, contents.dtype), contents.sum_type)
        yield self

    def array(self) -> Array:
        return self.sink.values

    def kept(self, mapper: Mapper) -> dict[Region, tuple[Partial, ...]]:
        return {}

    def result(self) -> Source:
        return ArraySource(self.sink.values)

    def forget(self, regions: Sequence[Region]) -> None:
        """There is no journal."""

    def seal(self, mapper: Mapper, verification: Json | None) -> Json | None:
        return verification
