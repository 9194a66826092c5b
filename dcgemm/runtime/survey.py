"""Asks workers what they have to offer, and whether they can see the operands."""

import os
import pickle
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from dask.system import CPU_COUNT
from distributed import Client, Status, Worker
from distributed.system import MEMORY_LIMIT

from dcgemm.errors import ClusterError, DcgemmError
from dcgemm.kernels.cpu.target import Target, host_target
from dcgemm.runtime.workspace import reserved_bytes, seen_from
from dcgemm.spec.resources import Fleet, budget_within
from dcgemm.store.source import Source
from dcgemm.version import __version__

CALLER_MEMORY = MEMORY_LIMIT

_PROCESS = uuid.uuid4().hex
_GATHERING = 0.5  # seconds: workers that start together arrive one by one


@dataclass(frozen=True)
class Offer:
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

    @property
    def local(self) -> bool:
        return self.process == (_PROCESS, os.getpid())

    @property
    def capacity(self) -> int:
        """Bytes for all jobs together."""
        return budget_within(self.memory_limit) if self.memory_limit else self.share // 2

    def budget(self, memory: int | None) -> int:
        if memory is None:
            return self.capacity
        return min(memory, self.capacity) if self.memory_limit else memory


def _offer(pickled_sources: bytes | None, dask_worker: Worker) -> Offer | DcgemmError:
    try:
        with seen_from(dask_worker.address):
            for source in pickle.loads(pickled_sources) if pickled_sources else ():
                source.check()
    except DcgemmError as error:
        return error
    slots, embedded = dask_worker.state.nthreads, dask_worker.address.startswith("inproc")
    return Offer(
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
    )


def survey(client: Client, addresses: list[str] | None = None, sources: Sequence[Source] = ()) -> list[Offer]:
    """The offers of the workers that answer, in a fixed order."""
    stored = [source for source in sources if not source.layout.resident]
    distant = stored and not _address(client).startswith("inproc")
    try:
        answers = client.run(
            _offer, pickle.dumps(stored) if distant else None, workers=addresses, on_error="return"
        )
    except OSError as error:
        raise ClusterError(f"lost the scheduler at {_address(client)}: {error}") from error
    offers = []
    for address, answer in answers.items():
        if isinstance(answer, DcgemmError):
            raise answer
        if isinstance(answer, OSError):  # it has just gone
            continue
        if isinstance(answer, Exception) or answer.version != __version__:
            cause = repr(answer) if isinstance(answer, Exception) else f"it has version {answer.version}"
            raise ClusterError(
                f"worker {address} cannot run dcgemm {__version__}: {cause}. Install that version there"
            )
        offers.append(answer)
    return sorted(offers, key=lambda offer: (-offer.slots, offer.address))


def wait_for_offers(client: Client, sources: Sequence[Source], timeout: float) -> list[Offer]:
    if offers := survey(client, sources=sources):
        return offers
    deadline = time.monotonic() + timeout
    # Makes an adaptive cluster start a worker. Named apart from `Demand`'s tasks, or Dask would learn from
    # this one that they take no time, and never grow for them.
    demand = client.submit(int, key=f"wake-{uuid.uuid4().hex}")
    try:
        while not client.nthreads() and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(_GATHERING)
        if offers := survey(client, sources=sources):
            return offers
    finally:
        demand.release()
    raise no_worker(client, timeout)


def _address(client: Client) -> str:
    return str(client.scheduler and client.scheduler.address)


def no_worker(client: Client, timeout: float) -> ClusterError:
    return ClusterError(
        f"no usable worker came to the scheduler at {_address(client)} in {timeout:g} s. "
        "Start workers, or raise timeout"
    )


def fleet_of(offers: Sequence[Offer], memory: int | None) -> Fleet:
    """One plan serves all workers, so it is made for the one with the least memory."""
    budgets = [offer.budget(memory) for offer in offers]
    # Workers in the caller's process share one budget.
    if memory and (sharing := sum(offer.local for offer in offers)):
        budgets.append(memory // sharing)
    return Fleet(
        tuple(offer.slots for offer in offers), min(budgets), not all(offer.local for offer in offers)
    )
