"""Kernels loop over one batch axis. Their callers loop over the others."""

from collections.abc import Iterator

import numpy as np

from dcgemm.core.region import Shape


def stacks(batch: Shape) -> Iterator[tuple[int | slice | None, ...]]:
    """Indices that leave one batch axis, the longest."""
    if not batch:
        yield (np.newaxis,)
        return
    kept = batch.index(max(batch))
    for others in np.ndindex(batch[:kept] + batch[kept + 1 :]):
        yield (*others[:kept], slice(None), *others[kept:])
