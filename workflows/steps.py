"""A job's steps, for arrays whose axes are known by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import dcgemm

from .named import Named, stored


@dataclass(frozen=True)
class Steps:
    """Each step stores one array. Those named `work/…` last only until the workflow is finished."""

    job: dcgemm.Job
    products: set[str] = field(default_factory=set)  # the names of the steps that are products

    def product(self, name: str, axes: Sequence[str], operation: Any, *operands: Any, **more: Any) -> Named:
        """Store `operation`, a method of `dcgemm.Job`. `axes` name those of its result."""
        self.products.add(name)
        return stored(operation(self.job, *operands, name, dims=_dims(name, axes), **more), axes)

    def map(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Mapping[Named, Sequence[str]] | Sequence[Named],
        sizes: Mapping[str, int],
        dtype: Any,
        core: Sequence[str] = (),
        **more: Any,
    ) -> Named:
        """Store `function` of the operands, on the workers. The result has these `sizes`.

        Its last axes, `core`, are whole in each call, and the operands broadcast along the others. A mapping
        names each operand's own whole axes, which are otherwise the result's.
        """
        cores = operands if isinstance(operands, Mapping) else dict.fromkeys(operands, core)
        leading = [axis for axis in sizes if axis not in core]
        result = self.job.map(
            function,
            tuple(x.along(*leading, *own) for x, own in cores.items()),
            name,
            core=list(map(len, cores.values())),
            key=name,  # the job's parameters say the rest
            shape=tuple(sizes.values()),
            dtype=dtype,
            dims=_dims(name, list(sizes)),
            **more,
        )
        return stored(result, list(sizes))

    def coordinate(self, name: str, values: Named, units: str, dtype: Any = float) -> None:
        function = np.dtype(dtype).type
        self.map(name, function, [values], values.sizes, dtype, attrs={"units": units})
        if name not in values.axes:  # the CF convention, which xarray follows
            self.job.attrs["coordinates"] = " ".join(
                sorted({*self.job.attrs.get("coordinates", "").split(), name})
            )


def _dims(name: str, axes: Sequence[str]) -> list[str]:
    """Give a temporary array's axes names of its own, since their lengths need not be the result's."""
    return [f"{name.removeprefix('work/')}_{axis}" if name.startswith("work/") else axis for axis in axes]
