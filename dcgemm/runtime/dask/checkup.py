"""Examines each worker apart, for `dcgemm doctor`. What is wrong with one is a finding, not an error."""

import asyncio
import contextlib
import pkgutil
import socket
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from dask.system import CPU_COUNT
from distributed import Client, Worker

from dcgemm.backends.cpu.target import host_target
from dcgemm.errors import DcgemmError
from dcgemm.io.access import Access, Trial
from dcgemm.runtime.dask.health import WorkerHealth
from dcgemm.runtime.dask.internals import in_background
from dcgemm.runtime.dask.worker import Sealed, describe
from dcgemm.runtime.workers.info import THIS_PROCESS, WorkerInfo, describe_worker
from dcgemm.version import __version__

# A call that any Python can load, unlike one of ours.
_VERSION = pkgutil.resolve_name, "dcgemm:__version__"


@dataclass(kw_only=True)
class Checkup(Access):
    """Of a worker, as far as it got."""

    address: str
    problem: str | None = None
    version: str | None = None
    host: str | None = None
    threads: int | None = None
    cores: int | None = None  # that it may use
    vectors: str | None = None
    vector_bits: int | None = None
    memory_limit: int | None = None  # Dask's
    budget: int | None = None
    gpu: str | None = None
    gpu_memory: int | None = None
    no_gpu: str | None = None  # why not


def scheduler_version(client: Client, timeout: float) -> str | None:
    """None if it lacks dcgemm, which only the live page needs."""
    with contextlib.suppress(AttributeError, ImportError, OSError):
        return str(in_background(client, lambda: client.run_on_scheduler(*_VERSION)).result(timeout))
    return None


def examine(health: WorkerHealth, count: int, trial: Trial | None, timeout: float) -> list[Checkup]:
    """The workers that are there once `count` of them have come, or the time is up."""
    deadline = time.monotonic() + timeout
    while len(addresses := health.working()) < count and time.monotonic() < deadline:
        time.sleep(0.1)
    steps = (partial(_examine, health.client, address, trial, timeout) for address in sorted(addresses))
    under_way = [in_background(health.client, step) for step in steps]
    return [checkup.result() for checkup in under_way]


async def _examine(client: Client, address: str, trial: Trial | None, timeout: float) -> Checkup:
    async def ask(*call: Any) -> Any:
        return (await client.run(*call, workers=[address]))[address]

    found = Checkup(address=address)
    try:
        async with asyncio.timeout(timeout):
            found.version = await ask(*_VERSION)
            if found.version != __version__:
                return replace(found, problem=f"it has dcgemm {found.version}. Install {__version__} there")
            found = replace(found, **await ask(_resources))
            if trial and not found.problem:
                found = replace(found, **await ask(_access, Sealed.of(trial)))
    except TimeoutError:
        found.problem = f"it did not {'finish with the store' if found.host else 'answer'} in {timeout:g} s"
    except ImportError as error:
        found.problem = f"it lacks {'a package' if found.version else 'dcgemm'} ({error})"
    except Exception as error:  # it has just gone, or its installation is broken
        found.problem = f"it failed: {error!r}"
    return found


def examine_threads(slots: int, trial: Trial | None) -> Checkup:
    """Examine this process, in which a job without a cluster runs."""
    found = Checkup(address=THIS_PROCESS, version=__version__, **_figures(describe_worker(slots, "gpu")))
    return replace(found, **asyncio.run(_access(Sealed.of(trial)))) if trial else found


async def _resources(dask_worker: Worker) -> dict[str, Any]:
    info = await describe(None, "gpu", dask_worker)
    assert not isinstance(info, DcgemmError), "it has no sources to find fault with"
    return _figures(info)


def _figures(info: WorkerInfo) -> dict[str, Any]:
    target = host_target()
    return {
        "host": socket.gethostname(),
        "threads": info.slots,
        "cores": CPU_COUNT,
        "vectors": target.name,
        "vector_bits": 8 * target.vector_bytes,
        "memory_limit": info.memory_limit or None,
        "budget": info.capacity,
        "gpu": info.gpu and info.gpu.kind.name,
        "gpu_memory": info.gpu and info.gpu.memory,
        "no_gpu": info.no_gpu or None,
        "problem": None if info.running else "it is paused or retiring",
    }


async def _access(trial: Sealed[Trial]) -> dict[str, Any]:
    found, problem = Access(), None
    try:
        await asyncio.to_thread(lambda: trial.open().run(found))
    except DcgemmError as error:
        problem = str(error)
    return asdict(found) | {"problem": problem}
