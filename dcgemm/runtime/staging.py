"""Has the workers compute what is read of the Dask operands, and store it in scratch."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterable

from dcgemm.core.region import ceil_div, size_of, whole
from dcgemm.errors import ComputeError, InputError, InputNotFoundError
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.views.base import reached
from dcgemm.io.zarr.scratch import StoreTarget, created
from dcgemm.runtime.cluster import Cluster

Chunks = list[set[int]]
"""The chunks that have any of these indices along each axis."""


class Staging:
    """Keeps what it has stored for later operands and steps. `stack` removes it."""

    def __init__(self, stack: contextlib.ExitStack, timeout: float) -> None:
        self._stack, self._timeout = stack, timeout
        self._targets: dict[DaskSource, StoreTarget] = {}
        self._stored: dict[DaskSource, list[Chunks]] = defaultdict(list)

    def store(self, operands: Iterable[Operand], cluster: Cluster) -> None:
        """Compute them in one graph, so that the tasks which two of them share run once."""
        left = []
        for source, chunks in (item for operand in operands for item in _chunks_read(operand).items()):
            if source not in self._targets:
                self._create(source, cluster)
            if all(chunks) and not any(all(map(operator.le, chunks, x)) for x in self._stored[source]):
                left.append((source, chunks))
        try:
            if left:
                cluster.compute([x.storing([*map(sorted, chunks)], self._targets[x]) for x, chunks in left])
        except InputError:
            raise
        except Exception as error:
            names = " or ".join(sorted({source.stored.name for source, _ in left}))
            raise ComputeError(f"{names}: computing the Dask array failed: {error!r}") from error
        for source, chunks in left:
            self._stored[source].append(chunks)

    def _create(self, source: DaskSource, cluster: Cluster) -> None:
        self._targets[source] = self._stack.enter_context(created(source.stored))
        try:
            cluster.wait_for_workers([source.stored], self._timeout)
        except InputNotFoundError as error:
            raise InputNotFoundError(f"{error}, and name a folder on it as scratch") from None


def _chunks_read(operand: Operand) -> dict[DaskSource, Chunks]:
    found: dict[DaskSource, Chunks] = {x: [set() for _ in x.layout.shape] for x in operand.lazy}
    for source, region in reached(operand.stored, whole(operand.shape)):
        if isinstance(source, DaskSource) and size_of(region):
            for indices, span, extent in zip(found[source], region, source.layout.unit, strict=True):
                indices.update(range(span.start // extent, ceil_div(span.stop, extent)))
    return found
