"""What an operation returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.planned import PlannedSource
from dcgemm.io.opening import ZarrGroup
from dcgemm.io.zarr.coordinates import Coordinates
from dcgemm.runtime.plan import Plan
from dcgemm.runtime.reporting.report import Report


@dataclass(frozen=True, eq=False)
class Result:
    """`array` is a `zarr.Array`, or a NumPy array if no `out` was given. A dry run has only a `plan`."""

    array: Any
    report: Report | None
    plan: Plan
    _dims: tuple[str, ...] | None = field(repr=False)
    _coordinates: Coordinates = field(repr=False)
    _planned: PlannedSource | None = field(default=None, repr=False)  # stands in for the array in a dry run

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
        return np.asarray(self._computed()[...], dtype=dtype, copy=copy)

    def to_dask(self) -> Any:
        """The result as a lazy Dask array."""
        import dask.array  # slow to import, and most calls never need it

        array = self._computed()
        return dask.array.from_array(array) if isinstance(array, np.ndarray) else dask.array.from_zarr(array)

    def to_xarray(self) -> Any:
        """An `xarray.DataArray` with the operands' names and coordinates, lazy if the result is stored."""
        import xarray

        data = self.array if isinstance(self.array, np.ndarray) else self.to_dask()
        return xarray.DataArray(data, dims=self._dims, coords=self._coordinates)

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
