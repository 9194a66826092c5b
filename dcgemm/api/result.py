"""What an operation returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.units import Units, as_attributes
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.zarr.coordinates import Coordinates
from dcgemm.io.zarr.opening import ZarrGroup
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.report import Report
from dcgemm.runtime.workers.info import require_room

if TYPE_CHECKING:
    import dask.array
    import xarray


@dataclass(frozen=True, eq=False)
class Result:
    """What an operation returns. It may be an operand of the next, with its names and coordinates.

    Attributes
    ----------
    array
        A `zarr.Array`, or a NumPy array if no `out` was given. A sparse result is a `zarr.Group` or a SciPy
        CSR array. It is None after a dry run.
    report
        What the run did and how long it took, or None after a dry run. Its `to_dict()` is JSON.
    plan
        How the work was divided. It prints as a table, and its `to_dict()` is JSON.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> result = dcgemm.gemm(np.ones((2, 3)), np.ones((3, 2)), "c.zarr")
    >>> result.array.shape, result.report.flops
    ((2, 2), 24)
    >>> float(result.to_dask().sum())
    12.0
    """

    array: Any
    report: Report | None
    plan: Plan
    _dims: tuple[str, ...] | None = field(repr=False)
    _coordinates: Coordinates = field(repr=False)
    _planned: PlannedSource | None = field(default=None, repr=False)  # stands in for the array in a dry run
    _units: Units = field(default=(), repr=False)

    def __repr__(self) -> str:
        if self.report is None:
            return repr(self.plan)
        return f"<dcgemm.Result {shape_and_type(self.array)}: {self.report}>"

    def _repr_html_(self) -> str:
        if self.report is None:
            return self.plan._repr_html_()
        return (
            f"<p><b>dcgemm.Result</b> {shape_and_type(self.array)}</p>{self.report._repr_html_()}"
            f"<details><summary>plan</summary>{self.plan._repr_html_()}</details>"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self._computed()
        if not isinstance(array, np.ndarray):
            require_room("the result", array.nbytes, "Use its to_dask(), or pass it to dcgemm as it is")
        return np.asarray(array[...], dtype=dtype, copy=copy)

    def to_dask(self) -> "dask.array.Array":
        """Give the result as a lazy Dask array."""
        import dask.array  # slow to import, and most calls never need it

        array = self._computed()
        wrap = dask.array.from_array if isinstance(array, np.ndarray) else dask.array.from_zarr
        lazy: dask.array.Array = wrap(array)
        return lazy

    to_dask_array = to_dask  # which `dask.array.asarray` looks for

    def to_xarray(self) -> "xarray.DataArray":
        """Give the result with its names, coordinates and unit. It is lazy if the result is stored."""
        import xarray

        data = self.array if isinstance(self.array, np.ndarray) else self.to_dask()
        return xarray.DataArray(
            data, dims=self._dims, coords=self._coordinates, attrs=as_attributes(self._units)
        )

    def _computed(self) -> Any:
        if self.array is None:
            raise InputValueError("a dry run has a plan, but no array")
        if isinstance(self.array, ZarrGroup) or hasattr(self.array, "indptr"):
            raise InputTypeError("the result is sparse, and is not made dense unasked. Use its `array`")
        return self.array


def shape_and_type(array: Any) -> str:
    if isinstance(array, ZarrGroup):  # of a CSR matrix
        group: Any = array
        return f"{tuple(group.attrs['shape'])} {group['data'].dtype}"
    return f"{array.shape} {array.dtype}"
