"""What a workflow returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Outcome:
    """`group` is the `zarr.Group` of the result's arrays. A dry run has only `plans`."""

    group: Any = None
    summary: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, Any] = field(default_factory=dict)  # of the products that this call computed
    plans: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.group[name]

    def __str__(self) -> str:
        lines = [f"{name}: {step}" for name, step in (self.plans | self.reports).items()]
        for name, array in self._arrays().items():
            axes = ", ".join(f"{axis}: {length}" for axis, length in array["axes"].items())
            lines.append(f"{name} ({axes}) {array['dtype']}")
        return "\n".join([*lines, *(f"{name}: {_text(value)}" for name, value in self.summary.items())])

    def to_dict(self) -> dict[str, Any]:
        return {
            "arrays": self._arrays(),
            "summary": self.summary,
            "reports": {name: report.to_dict() for name, report in self.reports.items()},
            "plans": {name: plan.to_dict() for name, plan in self.plans.items()},
        }

    def to_xarray(self) -> Any:
        """A lazy `xarray.Dataset`."""
        import xarray

        return xarray.open_zarr(self.group.store)

    def _arrays(self) -> dict[str, Any]:
        arrays = {} if self.group is None else dict(sorted(self.group.arrays()))
        return {
            name: {
                "axes": dict(zip(a.metadata.dimension_names or (), a.shape, strict=False)),
                "dtype": a.dtype.name,
            }
            for name, a in arrays.items()
        }


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(part)}" for name, part in value.items())
    if isinstance(value, list):
        return "; ".join(map(_text, value if len(value) < 7 else [*value[:3], "…", *value[-3:]]))
    return f"{value:z.6g}" if isinstance(value, float) else str(value)
