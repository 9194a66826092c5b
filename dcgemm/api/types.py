"""The types of the public functions' arguments, for editors and type checkers."""

import os
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias, TypedDict

from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    import dask.array
    import scipy.sparse
    import zarr
    from distributed import Client
    from distributed.deploy.cluster import Cluster

    from dcgemm.api.result import Result
    from dcgemm.api.views.view import View

PathLike: TypeAlias = str | os.PathLike[str]
"""A path or a URL."""

OperandLike: TypeAlias = "PathLike | zarr.Array[Any] | dask.array.Array | ArrayLike | View | Result"
"""A dense operand. An `xarray.DataArray` is an `ArrayLike`."""

SparseLike: TypeAlias = "scipy.sparse.csr_array | scipy.sparse.csr_matrix | zarr.Group"
"""A CSR matrix, in memory or as a group in AnnData's layout. A path may lead to such a group too."""

OutLike: TypeAlias = "PathLike | zarr.Array[Any] | None"
"""Where a result goes: a Zarr array to create, one to fill, or the caller's memory."""

Op: TypeAlias = Literal["N", "T", "C", "H", "n", "t", "c", "h"]
"""As it is, transposed, or conjugate transposed ("C" or "H")."""

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
"""What a view takes as the index of one axis."""


class JobOptions(TypedDict, total=False):
    """The options that concern a whole job. None stands for the default."""

    memory: int | str | None
    client: "Client | Cluster | str | None"
    scheduler_file: PathLike | None
    threads: int | None
    device: Literal["auto", "cpu", "cuda"] | None
    device_memory: int | str | None
    precision: Literal["full", "fast"] | None
    method: Literal["auto", "4m", "3m", "residues"] | None
    compressors: Any
    attrs: Mapping[str, Any] | None
    overwrite: bool | None
    missing: Literal["fill", "error"] | None
    verify: bool | None
    dry_run: bool | None
    progress: bool | None
    report: PathLike | None
    storage_options: Mapping[str, Any] | None
    scratch: PathLike | None
    timeout: float | None


class CallOptions(JobOptions, total=False):
    """The options of an operation: those of a job, and those that describe one array."""

    dtype: DTypeLike | None
    chunks: int | Sequence[int] | None
    shards: int | Sequence[int] | None
    dims: Sequence[str] | None
    run_id: str | int | None
