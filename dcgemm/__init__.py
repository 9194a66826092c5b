"""Products of complex matrices too large for memory: Zarr in, Dask and Numba, Zarr out.

The names below are the whole public interface. The modules behind them may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dcgemm.errors import DcgemmError
from dcgemm.version import __version__

if TYPE_CHECKING:
    from dcgemm.api.algebra.cholesky import cholesky, solve
    from dcgemm.api.algebra.cov import cov
    from dcgemm.api.algebra.einsum import dot, einsum
    from dcgemm.api.algebra.expression import Expression
    from dcgemm.api.algebra.svd import Decomposition, svd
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
    "Decomposition",
    "Expression",
    "Job",
    "Result",
    "Verdict",
    "View",
    "__version__",
    "cholesky",
    "concatenate",
    "cov",
    "dot",
    "einsum",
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
    "solve",
    "stack",
    "steering",
    "svd",
    "symm",
    "transpose",
    "verify",
]


# Imported on first use: Dask, Zarr and Numba take a second, and `dcgemm --help` needs none of them.
# Each is in the module of `api` that has its name, but for these.
_ELSEWHERE = {
    "algebra.cholesky": "cholesky solve",
    "algebra.cov": "cov",
    "algebra.einsum": "dot einsum",
    "algebra.expression": "Expression",
    "algebra.svd": "Decomposition svd",
    "hemm": "symm",
    "verify": "Verdict",
    "views.files": "raw recording",
    "views.generated": "fourier generated",
    "views.joining": "concatenate stack",
    "views.samples": "samples",
    "views.steering": "steering",
    "views.view": "View open",
}
_MODULES = {name: module for module, names in _ELSEWHERE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dcgemm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dcgemm.api.{_MODULES.get(name, name.lower())}"), name)


def __dir__() -> list[str]:
    return __all__
