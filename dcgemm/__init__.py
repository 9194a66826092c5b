"""Products of complex matrices too large for memory: Zarr in, Dask and Numba, Zarr out.

The names below are the whole public interface. The modules behind them may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcgemm.errors import DcgemmError
from dcgemm.version import __version__

if TYPE_CHECKING:
    from dcgemm.ops.gemm import gemm
    from dcgemm.ops.generated import fourier, generated
    from dcgemm.ops.hemm import hemm, symm
    from dcgemm.ops.herk import herk
    from dcgemm.ops.operator import operator
    from dcgemm.ops.quadform import quadform
    from dcgemm.ops.result import Result
    from dcgemm.ops.samples import samples
    from dcgemm.ops.series import series
    from dcgemm.ops.steering import steering
    from dcgemm.ops.transpose import transpose
    from dcgemm.ops.verdict import Verdict
    from dcgemm.ops.verify import verify
    from dcgemm.ops.views import View, open

__all__ = [
    "DcgemmError",
    "Result",
    "Verdict",
    "View",
    "__version__",
    "fourier",
    "gemm",
    "generated",
    "hemm",
    "herk",
    "open",
    "operator",
    "quadform",
    "samples",
    "series",
    "steering",
    "symm",
    "transpose",
    "verify",
]

# Imported on first use: Dask, Zarr and Numba take a second, and `dcgemm --help` needs none of them.
# Each is in the module of its own name, but for these.
_MODULES = {"View": "views", "open": "views", "fourier": "generated", "symm": "hemm"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dcgemm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dcgemm.ops.{_MODULES.get(name, name.lower())}"), name)


def __dir__() -> list[str]:
    return __all__
