"""Which workers are in working order. No wait here is without an end, whoever has frozen."""

import concurrent.futures
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from distributed import Client

from dcgemm.errors import ClusterError, WorkerUnavailableError
from dcgemm.runtime.dask.internals import in_background, scheduler_address, worker_states

_SCHEDULER_PATIENCE = 20  # seconds
_WORKER_PATIENCE = 10
_GLANCE = 0.25


class WorkerHealth:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.scheduler = scheduler_address(client)
        self.readings: dict[str, dict[str, int]] = {}  # of the workspaces' meters, by token, as last heard
        self._signs_of_life: dict[str, tuple[float, float]] = {}  # the scheduler's time of the last, and ours

    @property
    def in_process(self) -> bool:
        return self.scheduler.startswith("inproc")

    @property
    def interval(self) -> float:
        """The seconds between polls. Like Dask's heartbeats, they slow down on a large cluster."""
        return max(0.5, len(self._signs_of_life) / 200)

    def working(self) -> set[str]:
        """The workers that have not been paused, retiring or silent for long."""
        workers = self._from_scheduler(partial(worker_states, self.client))
        now, signs = time.monotonic(), {}
        for address, worker in workers.items():
            beat, heard = self._signs_of_life.get(address, (worker["last_seen"], now))
            # A worker in this process is silent only while it is busy.
            alive = worker["status"] == "running" and (worker["last_seen"] != beat or self.in_process)
            signs[address] = worker["last_seen"], now if alive else heard
        self._signs_of_life = signs
        meters = (worker["metrics"].get("dcgemm", {}) for worker in workers.values())
        self.readings = {token: reading for by_token in meters for token, reading in by_token.items()}
        patience = _WORKER_PATIENCE + 2 * self.interval
        return {address for address, (_, heard) in signs.items() if now - heard < patience}

    def from_worker(self, address: str, answer: "concurrent.futures.Future[Any]") -> Any:
        """Wait for as long as the worker is in working order."""
        while not concurrent.futures.wait([answer], self.interval).done:
            if address not in self.working():
                raise WorkerUnavailableError(f"worker {address} does not answer")
        try:
            return answer.result()
        except (KeyError, OSError) as error:  # the scheduler does not know the worker, or cannot reach it
            raise WorkerUnavailableError(f"worker {address} has gone") from error

    def _from_scheduler(self, call: Callable[[], Awaitable[Any]]) -> Any:
        # Glances are counted, not timed: this process may be the one that was frozen.
        answer = None
        try:
            for _ in range(int(_SCHEDULER_PATIENCE / _GLANCE)):
                if self.client.status != "running":
                    raise OSError("the connection is closed")
                answer = answer or in_background(self.client, call)
                if concurrent.futures.wait([answer], _GLANCE).done:
                    return answer.result()
            raise OSError(f"it has not answered for {_SCHEDULER_PATIENCE} s")
        except OSError as error:
            raise ClusterError(f"lost the scheduler at {self.scheduler}: {error}") from error
        finally:
            if answer:
                answer.cancel()
