"""Every use of an interface that Dask does not document. tests/runtime/test_internals.py covers each."""

import asyncio
import concurrent.futures
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from dask.typing import Key
from distributed import Client, Scheduler, Worker
from distributed.threadpoolexecutor import thread_state
from distributed.utils import thread_state as task_state  # type: ignore[attr-defined]

from dcgemm.errors import WorkerUnavailableError


def in_task() -> bool:
    """Say whether this thread is running a task of a Dask worker."""
    return hasattr(task_state, "execution_state")


def holds_slot() -> bool:
    """Say whether this thread is one of a worker's pool, and has not seceded."""
    return bool(getattr(thread_state, "proceed", False))


def block_type(array: Any) -> type:
    """Give the type that a Dask array declares for its blocks."""
    return type(array._meta)


def wrapped_objects(array: Any) -> Iterator[Any]:
    """Yield what `from_array` and `from_zarr` have put in a Dask array's graph, among other things."""
    for name, layer in array.dask.layers.items():
        inlined = [argument for argument, _ in getattr(layer, "indices", ())]
        for item in (*(layer.values() if name.startswith("original-") else ()), *inlined):
            yield getattr(item, "value", item)


def scheduler_address(client: Client) -> str:
    return str(client.scheduler and client.scheduler.address)


def in_background(client: Client, call: Callable[[], Awaitable[Any]]) -> "concurrent.futures.Future[Any]":
    """Make a call on the client's event loop. One that involves a worker may hang if that worker dies."""

    async def wait() -> Any:
        return await call()

    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(wait(), loop.asyncio_loop)


async def call_scheduler(client: Any, handler: str, /, **arguments: Any) -> Any:
    return await getattr(client.scheduler, handler)(**arguments)


async def worker_states(client: Client) -> dict[str, Any]:
    """Give each worker's `status`, `last_seen` and `metrics`, as the scheduler has them now."""
    return dict((await call_scheduler(client, "identity", n_workers=-1))["workers"])


async def fetch_value(client: Client, key: Key) -> Any:
    """Fetch one value. `Client.gather` batches keys, so one frozen worker would hold up the others'."""
    answer = await call_scheduler(client, "gather", keys=[key])
    if answer["status"] != "OK":
        raise WorkerUnavailableError("it has left with the value")
    return answer["data"][key]


def slots_and_memory_limit(worker: Worker) -> tuple[int, int]:
    return worker.state.nthreads, worker.memory_manager.memory_limit or 0


def add_to_heartbeats(worker: Worker, name: str, measure: Callable[[Worker], Any]) -> None:
    worker.metrics = worker.metrics | {name: measure}  # not in place: a heartbeat may be reading it


def add_handler(scheduler: Scheduler, name: str, handler: Callable[..., Any]) -> bool:
    """Let clients call `handler` through `call_scheduler`. False if the scheduler has one of that name."""
    return bool(scheduler.handlers.setdefault(name, handler) is handler)


def has_client(scheduler: Scheduler, client: str) -> bool:
    return client in scheduler.clients


def add_routes(scheduler: Scheduler, routes: list[Any]) -> None:
    scheduler.http_application.add_handlers(".*", routes)


def http_address(scheduler: Scheduler) -> tuple[int, str]:
    """Give the dashboard's port, and its prefix such as "dask/", which only its routes record."""
    rules: list[Any] = scheduler.http_application.wildcard_router.rules
    paths: list[str] = [rule.matcher.regex.pattern for rule in rules]
    prefix = next((path[1:].removesuffix("health$") for path in paths if path.endswith("/health$")), "")
    return scheduler.services["dashboard"].port, prefix


def add_to_navigation(scheduler: Scheduler, page: str) -> bool:
    """Link a page from the dashboard. False if there is none, as without Bokeh or with `--no-dashboard`."""
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    if dashboard and scheduler.http_application.applications:
        dashboard.template_variables(scheduler)["pages"].append(page)
        return True
    return False
