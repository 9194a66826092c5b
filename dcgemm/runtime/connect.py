"""Finds the cluster that a job runs on."""

import contextlib
from collections.abc import Iterator

from dask.system import CPU_COUNT

from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.dask.cluster import DaskCluster
from dcgemm.runtime.dask.connection import address_in, client_for, current_client, outside_slot
from dcgemm.runtime.threads import ThreadCluster


@contextlib.contextmanager
def connect(options: Options) -> Iterator[Cluster]:
    """Use the cluster that the options name, else the current one, else this process's threads."""
    given = options.client
    if options.scheduler_file is not None:
        if given is not None or options.threads:
            raise InputValueError("scheduler_file cannot be given with a client, a scheduler or threads")
        given = address_in(options.scheduler_file, options.timeout)
    if given is not None and options.threads:
        raise InputValueError(
            "threads runs the job in this process, so it cannot be given with a client or scheduler"
        )
    if given is None and not options.threads:
        given = current_client()
    with contextlib.ExitStack() as stack:
        stack.enter_context(outside_slot())
        if given is None:
            yield ThreadCluster(options.threads or CPU_COUNT)
        else:
            yield DaskCluster(stack.enter_context(client_for(given, options.timeout)))
