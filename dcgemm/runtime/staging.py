"""Has the workers compute what is read of the Dask operands, and store it in scratch."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable

from dcgemm.core.region import Region, Shape, whole
from dcgemm.errors import ComputeError, InputError, InputNotFoundError
from dcgemm.io.formats.lazy import DaskSource
from dcgemm.io.operand import Operand
from dcgemm.io.views.base import reached
from dcgemm.io.zarr.scratch import StoreTarget, created
from dcgemm.runtime.cluster import Cluster

Chunk = tuple[int, ...]
"""The index of a chunk in its grid."""


class Staging:
    """Stores each chunk once, however many operands and steps read it. `stack` removes them."""

    def __init__(self, stack: contextlib.ExitStack, timeout: float) -> None:
        self._stack, self._timeout = stack, timeout
        self._targets: dict[DaskSource, StoreTarget] = {}
        self._stored: dict[DaskSource, set[Chunk]] = defaultdict(set)

    def store(self, operands: Iterable[Operand], cluster: Cluster) -> None:
        """Compute them in one graph, so that the tasks which two arrays share run once."""
        wanted: dict[DaskSource, set[Chunk]] = defaultdict(set)
        for operand in operands:
            for source, region in reached(operand.stored, whole(operand.shape)):
                if isinstance(source, DaskSource):
                    wanted[source] |= _chunks_in(region, source.layout.unit) - self._stored[source]
        for source in wanted.keys() - self._targets.keys():
            self._targets[source] = self._stack.enter_context(created(source.stored))
            try:
                cluster.wait_for_workers([source.stored], self._timeout)
            except InputNotFoundError as error:
                raise InputNotFoundError(f"{error}, and name a folder on it as scratch") from None
        left = {source: sorted(chunks) for source, chunks in wanted.items() if chunks}
        try:
            if left:
                cluster.compute([x.storing(chunks, self._targets[x]) for x, chunks in left.items()])
        except InputError:
            raise
        except Exception as error:
            names = " or ".join(source.stored.name for source in left)
            raise ComputeError(f"{names}: computing the Dask array failed: {error!r}") from error
        for source, chunks in left.items():
            self._stored[source].update(chunks)


def _chunks_in(region: Region, grid: Shape) -> set[Chunk]:
    def along(span: range, extent: int) -> Iterable[int]:
        if span and span.step <= extent:
            return range(span[0] // extent, span[-1] // extent + 1)
        return (at // extent for at in span)

    return set(itertools.product(*map(along, region, grid)))
