"""Tasks that only a worker unpickles, so that the scheduler needs no dcgemm and never loads Numba."""

import operator
import pickle
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed.protocol.pickle import dumps


def opaque(task: Task) -> Task:
    keys = list(task.dependencies)
    function = Task(None, pickle.loads, dumps(partial(_run, task, keys)))
    return Task(task.key, operator.call, function, *map(TaskRef, keys))


def _run(task: Task, keys: list[Key], *values: Any) -> Any:
    return task(dict(zip(keys, values, strict=True)))
