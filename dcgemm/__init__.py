"""Products of complex matrices too large for memory: Zarr in, Dask and Numba, Zarr out.

The names below are the whole public interface. The modules behind them may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcgemm.errors import DcgemmError
from dcgemm.version import __version__

if TYPE_CHECKING:
    from dcgemm.ops.gemm import gemm
    from dcgemm.ops.hemm import hemm, symm
    from dcgemm.ops.herk import herk
    from dcgemm.ops.operator import operator
    from dcgemm.ops.result import Result
    from dcgemm.ops.transpose import transpose
    from dcgemm.ops.verdict import Verdict
    from dcgemm.ops.verify import verify

__all__ = [
    "DcgemmError",
    "Result",
    "Verdict",
    "__version__",
    "gemm",
    "hemm",
    "herk",
    "operator",
    "symm",
    "transpose",
    "verify",
]

# Imported on first use: Dask, Zarr and Numba take a second, and `dcgemm --help` needs none of them.
_MODULES = {
    name: f"dcgemm.ops.{name.lower()}"
    for name in ("Result", "Verdict", "gemm", "hemm", "herk", "operator", "transpose", "verify")
}
_MODULES["symm"] = _MODULES["hemm"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dcgemm' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
