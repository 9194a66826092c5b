"""Dask arrays as operands. The workers store each once, since a product reads its operands many times."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dcgemm.core.chunks import choose_chunks
from dcgemm.core.options import Options
from dcgemm.errors import ComputeError, InputNotFoundError, InputValueError
from dcgemm.io.opening import location_behind, refuse_unfinished
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.scratch import created, describe_scratch, scratch_location
from dcgemm.io.zarr.source import ZarrSource
from dcgemm.runtime.dask.health import Roster
from dcgemm.runtime.dask.survey import wait_for_offers

_ANY_BUDGET = 1 << 60


@dataclass(frozen=True)
class Staging:
    array: Any  # a dask.array.Array
    source: ZarrSource  # where it will be

    @classmethod
    def plan(cls, name: str, array: Any, out: Location | None, options: Options) -> "Staging":
        if any(map(math.isnan, array.shape)):
            raise InputValueError(
                f"{name} is a Dask array of unknown shape. Call {name}.compute_chunk_sizes() first"
            )
        if (
            options.memory
            and (chunk := math.prod(array.chunksize) * array.dtype.itemsize) > options.memory / 2
        ):
            raise InputValueError(
                f"{name} is a Dask array in chunks of {format_bytes(chunk)}, too large for a memory "
                f"budget of {format_bytes(options.memory)}. Make it in smaller chunks, or raise memory"
            )
        # No larger than its own chunks, so that storing one needs few of them at once.
        largest = tuple(max(extent, 1) for extent in array.chunksize)
        chunks = choose_chunks(largest, array.dtype.itemsize, options.memory or _ANY_BUDGET, largest)
        staging = cls(
            array, describe_scratch(name, scratch_location(out, options), array.shape, array.dtype, chunks)
        )
        for origin in staging.origins:
            refuse_unfinished(name, origin)
        return staging

    @property
    def origins(self) -> tuple[Location, ...]:
        """Where the Zarr arrays are that it was opened from, as far as its graph shows."""
        held: list[Any] = []
        for name, layer in self.array.dask.layers.items():
            held += layer.values() if name.startswith("original-") else ()
            held += (argument for argument, _ in getattr(layer, "indices", ()))  # inline_array=True
        return tuple(filter(None, (location_behind(getattr(item, "value", item)) for item in held)))

    @contextlib.contextmanager
    def staged(self, roster: Roster, timeout: float) -> Iterator[None]:
        with created(self.source) as target:
            try:
                wait_for_offers(roster, [self.source], timeout)
            except InputNotFoundError as error:
                raise InputNotFoundError(f"{error}, and name a folder on it as scratch") from None
            try:
                if self.array.size:
                    stores = self.array.rechunk(self.source.layout.unit).store(
                        target, lock=False, compute=False
                    )
                    roster.client.compute(stores, sync=True)
            except Exception as error:
                raise ComputeError(
                    f"{self.source.name}: computing the Dask array failed: {error!r}"
                ) from error
            yield
