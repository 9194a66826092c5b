"""CuPy, imported on first use: a client plans for its workers' GPUs without it."""

import importlib
from typing import Any, TypeAlias

DeviceArray: TypeAlias = Any
"""A `cupy.ndarray`."""


class _Deferred:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("cupy"), name)


cupy = _Deferred()
