"""Makes an adaptive cluster grow."""

import secrets
from typing import Any

from dask.task_spec import Task
from distributed import Client, Future

_MOST_DEMAND = 2000


class Demand:
    """Tells an adaptive cluster that there is more work than the windows show, with tasks that cannot run."""

    def __init__(self, client: Client, count: int) -> None:
        """Dask expects each of `count` unknown tasks to take half a second."""
        self._client, self._count, self._futures = client, min(count, _MOST_DEMAND), list[Future[Any]]()

    def adjust(self, wanted: bool) -> None:
        if not wanted:
            self.withdraw()
        elif self._count and not self._futures:
            key = f"demand-0{secrets.token_hex(8)}"
            keys = [(key, index) for index in range(self._count)]
            self._futures = self._client.get(
                {k: Task(k, int) for k in keys}, keys, resources={key: 1}, sync=False
            )

    def withdraw(self) -> None:
        for future in self._futures:
            future.release()
        self._futures = []
