"""Products of complex matrices too large for memory: Zarr in, Dask and Numba, Zarr out.

The names below are the whole public interface. The modules behind them may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcgemm.errors import DcgemmError
from dcgemm.version import __version__

if TYPE_CHECKING:
    from dcgemm.api.gemm import gemm
    from dcgemm.api.hemm import hemm, symm
    from dcgemm.api.herk import herk
    from dcgemm.api.job import Job, job
    from dcgemm.api.operator import operator
    from dcgemm.api.quadform import quadform
    from dcgemm.api.result import Result
    from dcgemm.api.series import series
    from dcgemm.api.transpose import transpose
    from dcgemm.api.verify import verify
    from dcgemm.api.views.files import raw, recording
    from dcgemm.api.views.generated import fourier, generated
    from dcgemm.api.views.joining import concatenate, stack
    from dcgemm.api.views.samples import samples
    from dcgemm.api.views.steering import steering
    from dcgemm.api.views.view import View, open
    from dcgemm.runtime.reporting.verdict import Verdict

__all__ = [
    "DcgemmError",
    "Job",
    "Result",
    "Verdict",
    "View",
    "__version__",
    "concatenate",
    "fourier",
    "gemm",
    "generated",
    "hemm",
    "herk",
    "job",
    "open",
    "operator",
    "quadform",
    "raw",
    "recording",
    "samples",
    "series",
    "stack",
    "steering",
    "symm",
    "transpose",
    "verify",
]


# Imported on first use: Dask, Zarr and Numba take a second, and `dcgemm --help` needs none of them.
# Each is in the module of `api` that has its name, but for these.
_MODULES = {
    "Verdict": "verify",
    "View": "views.view",
    "concatenate": "views.joining",
    "fourier": "views.generated",
    "generated": "views.generated",
    "open": "views.view",
    "raw": "views.files",
    "recording": "views.files",
    "samples": "views.samples",
    "stack": "views.joining",
    "steering": "views.steering",
    "symm": "hemm",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dcgemm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dcgemm.api.{_MODULES.get(name, name.lower())}"), name)


def __dir__() -> list[str]:
    return __all__
