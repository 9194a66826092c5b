"""Asks workers what they have to offer, and whether they can see the operands."""

import asyncio
import concurrent.futures
import os
import time
import uuid
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dask.system import CPU_COUNT
from distributed import Status, Worker
from distributed.system import MEMORY_LIMIT

from dcgemm.backends.cpu.target import Target, host_target
from dcgemm.backends.cuda.gpu import NoGpuError
from dcgemm.core.resources import Resources, budget_within
from dcgemm.errors import ClusterError, DcgemmError
from dcgemm.io.source import Source
from dcgemm.runtime.chunk_cache import kept_bytes
from dcgemm.runtime.dask.client import in_background
from dcgemm.runtime.dask.demand import Demand
from dcgemm.runtime.dask.health import Roster
from dcgemm.runtime.gpus import GpuInfo, offer_gpu
from dcgemm.runtime.stage import Needs
from dcgemm.runtime.workspace import Sealed, Terms, has_room, reserved_bytes, seen_from
from dcgemm.version import __version__

CALLER_MEMORY = MEMORY_LIMIT

_PROCESS = uuid.uuid4().hex
_GATHERING = 0.5  # seconds: workers that start together arrive one by one


@dataclass(frozen=True)
class WorkerInfo:
    address: str
    worker_id: str
    version: str
    process: tuple[str, int]
    running: bool  # neither paused nor retiring
    slots: int
    memory_limit: int  # Dask's; 0 for none
    share: int  # its part of the machine's or the cgroup's memory
    reserved: int  # by other jobs
    target: Target
    gpu: GpuInfo | None = None  # if it was asked, and has one
    no_gpu: str = ""  # or why not
    kept: int = 0  # bytes that operators may keep there between their products

    @property
    def local(self) -> bool:
        return self.process == (_PROCESS, os.getpid())

    @property
    def capacity(self) -> int:
        """Bytes for all jobs together."""
        whole = budget_within(self.memory_limit) if self.memory_limit else self.share // 2
        return max(whole - self.kept, whole // 16)

    def budget(self, memory: int | None) -> int:
        if memory is None:
            return self.capacity
        return min(memory, self.capacity) if self.memory_limit else memory

    def suits(self, needs: Needs) -> bool:
        """Whether it could take part, once other jobs have left."""
        fits = not self.memory_limit or needs.memory.total <= self.capacity
        return self.running and fits and (not needs.gpu or bool(self.gpu and self.gpu.suits(needs)))

    def has_room(self, needs: Needs) -> bool:
        gpu = self.gpu if needs.gpu else None
        if gpu and not has_room(gpu.reserved, needs.memory.device, gpu.capacity):
            return False
        return has_room(self.reserved, needs.memory.total, self.capacity)

    def terms(self, token: str, needs: Needs) -> Terms:
        return Terms(token, self.worker_id, self.capacity, needs, self.gpu.capacity if self.gpu else 0)


async def make_offer(
    sources: Sealed[list[Source]] | None, gpus: bool, dask_worker: Worker
) -> WorkerInfo | DcgemmError:
    """Slow parts run in a thread, or the worker would fall silent and its answer be given up."""
    try:
        with seen_from(dask_worker.address):
            for source in sources.open() if sources else ():
                await asyncio.to_thread(source.check)
    except DcgemmError as error:
        return error
    gpu, no_gpu = None, ""
    try:
        gpu = await asyncio.to_thread(offer_gpu, dask_worker) if gpus else None
    except NoGpuError as error:
        no_gpu = str(error)
    slots, embedded = dask_worker.state.nthreads, dask_worker.address.startswith("inproc")
    return WorkerInfo(
        dask_worker.address,
        dask_worker.id,
        __version__,
        (_PROCESS, os.getpid()),
        dask_worker.status == Status.running,
        slots,
        dask_worker.memory_manager.memory_limit or 0,
        MEMORY_LIMIT if embedded else MEMORY_LIMIT * min(slots, CPU_COUNT) // CPU_COUNT,
        reserved_bytes(dask_worker.id),
        host_target(),
        gpu,
        no_gpu,
        kept_bytes(dask_worker.id),
    )


def own_offer(threads: int | None) -> WorkerInfo:
    """What the embedded cluster would offer, without starting it."""
    process = _PROCESS, os.getpid()
    return WorkerInfo(
        "", "", __version__, process, True, threads or CPU_COUNT, 0, MEMORY_LIMIT, 0, host_target()
    )


class Survey:
    """Asks each worker apart, so that one that is frozen does not hold up the others."""

    def __init__(self, roster: Roster, sources: Sequence[Source] = (), gpus: bool = False) -> None:
        stored = [source for source in sources if not source.layout.resident]
        self._client, self._gpus = roster.client, gpus
        self._sources = Sealed.of(stored) if stored and not roster.embedded else None
        self.unanswered: dict[str, concurrent.futures.Future[dict[str, Any]]] = {}

    def offers(self, addresses: Set[str], patience: float) -> list[WorkerInfo]:
        """Of those that answer in time. The others' answers are kept for the next call."""
        self.unanswered = {
            address: self.unanswered.get(address) or self._ask(address) for address in addresses
        }
        answered = concurrent.futures.wait(self.unanswered.values(), patience).done
        addresses = {address for address, asked in self.unanswered.items() if asked in answered}
        return list(filter(None, (_accepted(address, self.unanswered.pop(address)) for address in addresses)))

    def _ask(self, address: str) -> "concurrent.futures.Future[dict[str, Any]]":
        call = partial(
            self._client.run, make_offer, self._sources, self._gpus, workers=[address], on_error="return"
        )
        return in_background(self._client, call)


def _accepted(address: str, asked: "concurrent.futures.Future[dict[str, Any]]") -> WorkerInfo | None:
    answer = asked.exception() or asked.result().get(address)
    if isinstance(answer, DcgemmError):
        raise answer
    if answer is None or isinstance(answer, OSError):  # it has just gone
        return None
    if isinstance(answer, BaseException) or answer.version != __version__:
        cause = repr(answer) if isinstance(answer, BaseException) else f"it has version {answer.version}"
        raise ClusterError(
            f"worker {address} cannot run dcgemm {__version__}: {cause}. Install that version there"
        )
    offer: WorkerInfo = answer
    return offer


def wait_for_offers(
    roster: Roster, sources: Sequence[Source], timeout: float, gpus: bool = False
) -> list[WorkerInfo]:
    """Of all workers that are in working order, in a fixed order. At least one."""
    survey, offers, deadline = (
        Survey(roster, sources, gpus),
        dict[str, WorkerInfo](),
        time.monotonic() + timeout,
    )
    demand = Demand(roster.client, 1)
    try:
        while True:
            working = roster.working()
            offers |= {
                offer.address: offer for offer in survey.offers(working - offers.keys(), roster.interval)
            }
            if offers and not survey.unanswered:
                return sorted(offers.values(), key=lambda offer: (-offer.slots, offer.address))
            if not survey.unanswered:
                if time.monotonic() >= deadline:
                    raise no_worker(roster, timeout)
                demand.adjust(wanted=True)
                while not roster.working() and time.monotonic() < deadline:
                    time.sleep(0.1)
                time.sleep(_GATHERING)
    finally:
        demand.withdraw()


def no_worker(roster: Roster, timeout: float) -> ClusterError:
    return ClusterError(
        f"no usable worker came to the scheduler at {roster.scheduler} in {timeout:g} s. "
        "Start workers, or raise timeout"
    )


def resources_of(offers: Sequence[WorkerInfo], memory: int | None) -> Resources:
    """One plan serves all workers, so it is made for the one with the least memory."""
    budgets = [offer.budget(memory) for offer in offers]
    # Workers in the caller's process share one budget.
    if memory and (sharing := sum(offer.local for offer in offers)):
        budgets.append(memory // sharing)
    return Resources(
        tuple(offer.slots for offer in offers), min(budgets), not all(offer.local for offer in offers)
    )


def gpu_resources_of(
    offers: Sequence[WorkerInfo], memory: int | None, device_memory: int | None
) -> Resources:
    """Of workers that all have a GPU. Those on one machine share its cores, and perhaps a GPU."""
    gpus = [offer.gpu for offer in offers if offer.gpu]
    per_host, per_gpu = Counter(gpu.host for gpu in gpus), Counter(gpu.uuid for gpu in gpus)
    cores = max(min(gpu.cores // per_host[gpu.host] for gpu in gpus), min(offer.slots for offer in offers))
    budget = min(gpu.budget(device_memory, per_gpu[gpu.uuid]) for gpu in gpus)
    return replace(resources_of(offers, memory), slots=(cores,) * len(gpus), device_memory=budget)
