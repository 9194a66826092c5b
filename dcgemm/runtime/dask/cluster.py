"""A Dask cluster, as the executor sees it. `runtime/cluster.py` says what each method does."""

import concurrent.futures
import secrets
import time
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any

from distributed import Client

from dcgemm.errors import ClusterError, DcgemmError
from dcgemm.io.source import Source
from dcgemm.runtime.cluster import Notify
from dcgemm.runtime.dask import worker as on_worker
from dcgemm.runtime.dask.demand import Demand
from dcgemm.runtime.dask.health import WorkerHealth
from dcgemm.runtime.dask.internals import in_background
from dcgemm.runtime.dask.link import DaskLink
from dcgemm.runtime.dask.worker import LOCAL_SPECS, Sealed, close_on_worker, make_on_worker
from dcgemm.runtime.stage import StageSpec
from dcgemm.runtime.workers.info import Inquiry, WorkerInfo
from dcgemm.runtime.workers.workspace import Terms
from dcgemm.version import __version__

_GATHERING = 0.5  # seconds: workers that start together arrive one by one
_GLANCE = 0.05

_Asked = dict[str, "concurrent.futures.Future[dict[str, Any]]"]


class DaskCluster:
    def __init__(self, client: Client) -> None:
        self.client, self.health, self._demand = client, WorkerHealth(client), Demand(client)
        self._asked: dict[Inquiry, _Asked] = {None: {}, "gpu": {}}

    @property
    def interval(self) -> float:
        return self.health.interval

    @property
    def options(self) -> dict[str, Any]:
        return {"client": self.client}

    def wait_for_workers(
        self, sources: Sequence[Source], timeout: float, about: Inquiry = None
    ) -> list[WorkerInfo]:
        stored = [source for source in sources if not source.layout.resident]
        sealed = Sealed.of(stored) if stored and not self.health.in_process else None
        found, deadline = dict[str, WorkerInfo](), time.monotonic() + timeout
        asked: _Asked = {}
        try:
            while True:
                answers = self._ask(self.working() - found.keys(), asked, self.interval, sealed, about)
                found |= {info.address: info for info in answers}
                if found and not asked:
                    return sorted(found.values(), key=lambda info: (-info.slots, info.address))
                if not asked:
                    if time.monotonic() >= deadline:
                        raise self.no_worker(timeout)
                    self.ask_for_workers(1)
                    while not self.working() and time.monotonic() < deadline:
                        time.sleep(0.1)
                    time.sleep(_GATHERING)
        finally:
            self.ask_for_workers(0)

    def no_worker(self, timeout: float) -> ClusterError:
        return ClusterError(
            f"no usable worker came to the scheduler at {self.health.scheduler} in {timeout:g} s. "
            "Start workers, or raise timeout"
        )

    def working(self) -> set[str]:
        return self.health.working()

    def describe(self, addresses: Set[str], about: Inquiry) -> list[WorkerInfo]:
        return self._ask(addresses, self._asked[about], _GLANCE, None, about)

    def reading(self, token: str) -> Mapping[str, int] | None:
        return self.health.readings.get(token)

    def ask_for_workers(self, tasks: int) -> None:
        self._demand.set(tasks)

    def connect(self, worker: WorkerInfo, terms: Terms, spec: StageSpec, notify: Notify) -> DaskLink:
        return DaskLink(self.health, worker, terms, spec, notify)

    def disconnect(self, links: Sequence[DaskLink], patience: float) -> None:
        tokens, addresses = {link.token for link in links}, [link.address for link in links]
        for link in links:
            link.release_all()
        if links and self.client.status == "running":
            close = partial(self.client.run, close_on_worker, tokens, workers=addresses, on_error="ignore")
            concurrent.futures.wait([in_background(self.client, close)], patience)
        for token in tokens:
            LOCAL_SPECS.pop(token, None)

    def compute(self, collections: Sequence[Any]) -> None:
        self.client.compute(list(collections), sync=True)

    def hold(self, address: str, make: Callable[[str], object]) -> object:
        return self.client.submit(
            make_on_worker, make, key=f"cache-0{secrets.token_hex(8)}", workers=[address]
        )

    def _ask(
        self,
        addresses: Set[str],
        asked: _Asked,
        patience: float,
        sources: Sealed[list[Source]] | None,
        about: Inquiry,
    ) -> list[WorkerInfo]:
        """Ask each worker apart, so that a frozen one holds up no other. `asked` keeps the unanswered."""
        for address in asked.keys() - addresses:
            del asked[address]
        for address in addresses - asked.keys():
            call = partial(
                self.client.run, on_worker.describe, sources, about, workers=[address], on_error="return"
            )
            asked[address] = in_background(self.client, call)
        concurrent.futures.wait(asked.values(), patience)
        answered = [address for address, answer in asked.items() if answer.done()]
        return list(filter(None, (_accepted(address, asked.pop(address)) for address in answered)))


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
    info: WorkerInfo = answer
    return info
