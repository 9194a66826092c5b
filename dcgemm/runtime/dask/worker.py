"""The functions that a job calls on a Dask worker."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import cloudpickle
from distributed import Status, Worker, get_worker, secede

from dcgemm.errors import DcgemmError, WorkerUnavailableError
from dcgemm.io.source import Source
from dcgemm.runtime.dask import profiler
from dcgemm.runtime.dask.internals import add_to_heartbeats, slots_and_memory_limit
from dcgemm.runtime.stage import StageSpec
from dcgemm.runtime.workers.info import Inquiry, WorkerInfo, describe_worker
from dcgemm.runtime.workers.workspace import Terms, Workspace, close_workspaces, open_workspace, readings_on

T = TypeVar("T")

LOCAL_SPECS: dict[str, StageSpec] = {}
"""By token, for workers in the caller's process, which share its arrays instead of copying them."""


@dataclass(frozen=True, repr=False)
class Sealed(Generic[T]):
    """A value on its way to a worker. It may hold credentials, and Dask logs a failed call's arguments."""

    pickled: bytes

    @classmethod
    def of(cls, value: T) -> "Sealed[T]":
        return cls(cloudpickle.dumps(value))

    def open(self) -> T:
        value: T = pickle.loads(self.pickled)
        return value


async def describe(
    sources: Sealed[list[Source]] | None, about: Inquiry, dask_worker: Worker
) -> WorkerInfo | DcgemmError:
    """Check the sources and describe the worker. That runs in a thread, or the worker would fall silent."""

    def look() -> WorkerInfo:
        with _seen_from(dask_worker.address):
            for source in sources.open() if sources else ():
                source.check()
        (slots, limit), running = slots_and_memory_limit(dask_worker), dask_worker.status == Status.running
        return describe_worker(slots, about, dask_worker.address, dask_worker.id, limit, running)

    try:
        return await asyncio.to_thread(look)
    except DcgemmError as error:
        return error


def open_on_worker(terms: Terms, sealed: Sealed[StageSpec] | None) -> Workspace[StageSpec]:
    profiler.make_safe()
    worker = get_worker()
    if worker.id != terms.worker_id:  # restarted on the same port; Dask would redo all its tasks at once
        raise WorkerUnavailableError("the worker was replaced")
    spec = LOCAL_SPECS[terms.token] if sealed is None else sealed.open()
    if sealed:
        with _seen_from(worker.address):
            spec.check()
    add_to_heartbeats(worker, "dcgemm", _readings)
    return open_workspace(spec, terms, secede)


async def close_on_worker(tokens: set[str], dask_worker: Worker) -> None:
    await asyncio.to_thread(close_workspaces, dask_worker.id, tokens)


def make_on_worker(make: Callable[[str], object]) -> object:
    return make(get_worker().id)


def _readings(worker: Worker) -> dict[str, dict[str, int]]:
    return readings_on(worker.id)


@contextlib.contextmanager
def _seen_from(address: str) -> Iterator[None]:
    try:
        yield
    except DcgemmError as error:
        raise type(error)(
            f"{error}, as worker {address} sees it. Use storage that all workers share"
        ) from None
