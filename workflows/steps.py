"""A workflow's steps, each of which stores one array: products on the workers, and small steps in NumPy."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from tqdm import tqdm
from zarr.codecs import Crc32cCodec

import dcgemm
from dcgemm.core.options import Options
from dcgemm.errors import InputError, InputValueError

from .named import BLOCK_BYTES, Array, Block, Named, block_shape, blocks, stored
from .outcome import Outcome
from .record import WORK, Record

_COPIES = 8  # of its block, which a NumPy step may hold at once
_NOTE_SECONDS = 2


@dataclass(frozen=True)
class Steps:
    """Skips what the record has already. Arrays named `work/…` last only until the workflow is finished."""

    path: str
    record: Record | None  # None in a dry run
    options: Mapping[str, Any]
    outcome: Outcome

    def product(
        self, name: str, sizes: Mapping[str, int], operation: Any, *operands: Any, **more: Any
    ) -> Named:
        """Store one of dcgemm's operations. `sizes` are its result's."""
        options = {**self.options, **more, "attrs": None, "overwrite": True}  # the record has allowed that
        # Within a group, one name stands for one length.
        options["dims"] = [f"{Path(name).name}_{axis}" if name.startswith(WORK) else axis for axis in sizes]
        if report := options.get("report"):
            options["report"] = Path(report).with_stem(f"{Path(report).stem}-{Path(name).name}")
        if operation is dcgemm.quadform or "reduce" in more:
            options["verify"] = False
        if not self.record:
            self.outcome.plans[name] = operation(*operands, f"{self.path}/{name}", **options).plan
            return _stand_in(sizes, options.get("dtype") or np.float32)
        if not self.record.has(name):
            new = name not in self.record.steps
            self.record.note(name, False)
            try:
                self.outcome.reports[name] = operation(*operands, f"{self.path}/{name}", **options).report
            except InputError:
                if new:  # it wrote nothing, so another call need not overwrite it
                    del self.record.steps[name]
                    self.record.save()
                raise
            self.record.note(name, True)
        return stored(self.record.group[name], list(sizes))

    def derive(
        self,
        name: str,
        sizes: Mapping[str, int],
        dtype: Any,
        function: Callable[[Block], Array],
        whole: int = 0,
        item_bytes: int = 16,
        units: str | None = None,
    ) -> Named:
        """Store `function` of each block of the axes before the `whole` last ones.

        `item_bytes` is the size of the largest array that it makes, for each index of those leading axes.
        """
        options, record = Options.parse(self.options), self.record
        if (needed := _COPIES * item_bytes) > (options.memory or math.inf):
            raise InputValueError(f"memory is too small for {name!r}, which takes {-(-needed >> 20)}MiB")
        if not record:
            return _stand_in(sizes, dtype)
        if not record.has(name):
            shape = tuple(sizes.values())
            leading = shape[: len(shape) - whole]
            extents = block_shape(leading, item_bytes)
            layout: Any = zarr.create_array(
                {},
                shape=shape,
                chunks=(*extents, *shape[len(leading) :]),
                dtype=dtype,
                compressors=Crc32cCodec(),
                dimension_names=list(sizes),
                attributes={"units": units} if units else None,
            )
            place = record.group.store_path / name
            array = zarr.Array(zarr.AsyncArray(layout.metadata, place, {"write_empty_chunks": True}))
            done = 0 if record.steps.get(name) is True else record.steps.get(name, 0)
            record.note(name, done)
            noted, hidden = time.monotonic(), None if options.progress is None else not options.progress
            rest = itertools.islice(blocks(leading, extents), done, None)
            for block in tqdm(rest, name, array.nchunks, initial=done, disable=hidden, delay=1):
                array[block] = np.broadcast_to(function(block), np.broadcast_to(0, shape)[block].shape)
                done += 1
                if time.monotonic() - noted > _NOTE_SECONDS:
                    record.note(name, done)
                    noted = time.monotonic()
            array.update_attributes({})  # which writes the metadata, so that it opens only now
            record.note(name, True)
        return stored(record.group[name], list(sizes))

    def readable(self, name: str, x: Named, order: Sequence[str]) -> Named:
        """An input that NumPy steps read in blocks, copied into that order unless it is small.

        Its own chunks might otherwise be read for every block, and absent ones would pass unnoticed.
        """
        small = math.prod(x.values.shape) * x.values.dtype.itemsize <= BLOCK_BYTES
        if small and Options.parse(self.options).missing == "fill":
            return Named(np.asarray(x.values), x.axes) if self.record else x
        sizes = {axis: x.sizes[axis] for axis in order if axis in x.axes}
        axes = [x.axes.index(axis) for axis in sizes]
        copying = {"axes": axes, "dtype": None, "verify": False}
        return self.product(f"{WORK}/{name}", sizes, dcgemm.transpose, x.values, **copying)

    def coordinate(self, name: str, values: Named, units: str) -> None:
        self.derive(name, values.sizes, values.values.dtype, values.values.__getitem__, units=units)
        if self.record and name not in values.axes:
            attrs = self.record.group.attrs
            attrs["coordinates"] = " ".join(sorted({*str(attrs.get("coordinates", "")).split(), name}))


def _stand_in(sizes: Mapping[str, int], dtype: Any) -> Named:
    """Lets a dry run plan the next step."""
    return stored(np.broadcast_to(np.ones((), dtype), tuple(sizes.values())), list(sizes))
