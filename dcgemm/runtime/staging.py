"""Dask arrays as operands. The workers store each once, since a product reads its operands many times."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distributed import Client

from dcgemm.errors import ComputeError, InputNotFoundError, InputTypeError, InputValueError
from dcgemm.plan.extents import choose_chunks
from dcgemm.runtime.survey import survey
from dcgemm.spec.options import Options
from dcgemm.store.location import Location
from dcgemm.store.opening import place_behind
from dcgemm.store.scratch import created, describe_scratch, scratch_location
from dcgemm.store.zarr_source import ZarrSource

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
        if array.dtype.kind not in "biufc":
            raise InputTypeError(f"{name} holds {array.dtype}, not numbers")
        # No larger than its own chunks, so that storing one needs few of them at once.
        largest = tuple(max(extent, 1) for extent in array.chunksize)
        chunks = choose_chunks(largest, array.dtype.itemsize, options.memory or _ANY_BUDGET, largest)
        return cls(
            array, describe_scratch(name, scratch_location(out, options), array.shape, array.dtype, chunks)
        )

    @property
    def origins(self) -> tuple[str, ...]:
        """Where the Zarr arrays are that it was opened from, as far as its graph shows."""
        layers = (layer for name, layer in self.array.dask.layers.items() if name.startswith("original-"))
        found = (place_behind(getattr(node, "value", node)) for layer in layers for node in layer.values())
        return tuple(filter(None, found))

    @contextlib.contextmanager
    def staged(self, client: Client) -> Iterator[None]:
        with created(self.source) as target:
            try:
                survey(client, sources=[self.source])
            except InputNotFoundError as error:
                raise InputNotFoundError(f"{error}, and name a folder on it as scratch") from None
            try:
                if self.array.size:
                    stores = self.array.rechunk(target.chunks).store(target, lock=False, compute=False)
                    client.compute(stores, sync=True)
            except Exception as error:
                raise ComputeError(
                    f"{self.source.name}: computing the Dask array failed: {error!r}"
                ) from error
            yield
