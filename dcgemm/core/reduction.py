"""A sum over the columns of a product, which is stored in place of the product."""

from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import DType
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, ceil_div


@dataclass(frozen=True)
class Reduction:
    """Sums C·conj(C), or C·conj(A), over each `length` columns of a product C."""

    length: int
    with_a: bool = False

    def result_type(self, arithmetic: DType) -> DType:
        return arithmetic if self.with_a else np.finfo(arithmetic).dtype

    def sum_type(self, arithmetic: DType) -> DType:
        return np.result_type(self.result_type(arithmetic), np.float64)

    def groups(self, region: Region) -> Region:
        """Give the region of the result to which a region of the product adds."""
        columns = region[-1]
        return (*region[:-1], range(columns.start // self.length, ceil_div(columns.stop, self.length)))

    def columns(self, region: Region) -> Region:
        """Give the region of the product that adds to a region of the result."""
        return (*region[:-1], range(region[-1].start * self.length, region[-1].stop * self.length))

    def stretched(self, result: Layout) -> Layout:
        """Give the result's layout as if each element were spread over the columns that it sums."""
        shape, unit = ((*extents[:-1], extents[-1] * self.length) for extents in (result.shape, result.unit))
        return replace(result, shape=shape, unit=unit, stored_ratio=1 / self.length)
