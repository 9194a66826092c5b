"""Makes an adaptive cluster grow."""

import secrets
from typing import Any

from dask.task_spec import Task
from distributed import Client, Future

_MOST_DEMAND = 2000


class Demand:
    """Tells an adaptive cluster that there is more work than the windows show, with tasks that cannot run."""

    def __init__(self, client: Client) -> None:
        self._client, self._futures = client, list[Future[Any]]()

    def set(self, count: int) -> None:
        """Ask for `count` tasks, each of which Dask expects to take half a second. Zero withdraws them."""
        if not count:
            while self._futures:
                self._futures.pop().release()
        elif not self._futures:
            key = f"demand-0{secrets.token_hex(8)}"
            keys = [(key, index) for index in range(min(count, _MOST_DEMAND))]
            self._futures = self._client.get(
                {k: Task(k, int) for k in keys}, keys, resources={key: 1}, sync=False
            )
