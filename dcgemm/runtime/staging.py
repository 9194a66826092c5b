"""Has the workers compute a Dask operand and store it in scratch."""

import contextlib
from collections.abc import Iterator

from dcgemm.errors import ComputeError, InputNotFoundError
from dcgemm.io.formats.lazy import DaskSource
from dcgemm.io.zarr.scratch import created
from dcgemm.runtime.cluster import Cluster


@contextlib.contextmanager
def staged(source: DaskSource, cluster: Cluster, timeout: float) -> Iterator[None]:
    """The source can be read inside this block."""
    with created(source.stored) as target:
        try:
            cluster.wait_for_workers([source.stored], timeout)
        except InputNotFoundError as error:
            raise InputNotFoundError(f"{error}, and name a folder on it as scratch") from None
        try:
            if source.array.size:
                cluster.compute(
                    source.array.rechunk(source.layout.unit).store(target, lock=False, compute=False)
                )
        except Exception as error:
            raise ComputeError(f"{source.stored.name}: computing the Dask array failed: {error!r}") from error
        yield
