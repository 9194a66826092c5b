"""An operand: a source, with its labels and the place where it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dcgemm.core.layout import Axes
from dcgemm.core.region import Shape
from dcgemm.core.units import Units, units_in
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.labels import AxisLabel, Labels, view_labels
from dcgemm.io.lazy.staged import DaskSource
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView, leaves
from dcgemm.io.views.decoded import APPLIED, decoded
from dcgemm.io.views.elementwise import unexpanded
from dcgemm.io.views.masked import narrowed


@dataclass(frozen=True)
class Operand:
    """An operand as the caller gave it, and the view of it that the operation needs."""

    name: str
    stored: Source
    place: str | None  # where it is stored, if anywhere
    stored_labels: Labels
    axes: Axes
    conjugate: bool = False
    view: Source | None = None  # what the operation reads, if more is done to it than `axes` say
    steps: str = ""  # by which the caller made `stored` a view, as text
    deliberate: bool = False  # the caller opened it as a view
    other_places: tuple[str, ...] = ()  # of its other files, and of that view's weights
    units: Units = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    format: str = ""  # of its files, unless that is Zarr

    @property
    def source(self) -> Source:
        return self.view or AxesView(self.stored, self.axes)

    @property
    def for_pads(self) -> tuple[Source, bool]:
        """With samples as they are stored, and whether to conjugate it."""
        samples, conjugate = unexpanded(self.stored)
        if self.view:
            return self.view, self.conjugate
        return AxesView(narrowed(samples), self.axes), conjugate != self.conjugate

    @property
    def shape(self) -> Shape:
        return self.stored.layout.shape

    @property
    def labels(self) -> Labels:
        return view_labels(self.stored_labels, self.axes)

    @property
    def lazy(self) -> list[DaskSource]:
        """The Dask arrays that must be computed before it can be read."""
        return [leaf for leaf in leaves(self.stored) if isinstance(leaf, DaskSource)]

    @property
    def places(self) -> tuple[str, ...]:
        """All that the output must keep clear of."""
        origins = (origin.place for source in self.lazy for origin in source.origins)
        return (*filter(None, [self.place]), *self.other_places, *origins)

    @classmethod
    def of(cls, name: str, source: Source, place: str | None = None, steps: str = "") -> "Operand":
        """Make one that has no labels."""
        axes = tuple(range(len(source.layout.shape)))
        return cls(name, source, place, (AxisLabel(),) * len(axes), axes, steps=steps)

    def decoded(self) -> "Operand":
        """Apply what its attributes say of its numbers."""
        values = decoded(self.name, self.stored, self.attrs) or self.stored
        attrs = {
            key: value for key, value in self.attrs.items() if key not in (*APPLIED, "_ARRAY_DIMENSIONS")
        }
        return replace(self, stored=values, units=self.units or units_in(attrs), attrs=attrs)

    def describe(self) -> dict[str, Any]:
        viewed = {"view": self.steps} if self.steps else {}
        return {"path": self.place, "shape": list(self.shape), "dtype": self.stored.dtype.name} | viewed

    def identify(self, fingerprint: str | None) -> str | None:
        """Extend the fingerprint of its values to where they are and how they are viewed."""
        return fingerprint and digest([fingerprint, self.describe()])

    def through(self, view: Source, step: str, labels: Labels | None = None) -> "Operand":
        """With one more of the caller's steps."""
        labels, axes = self.stored_labels if labels is None else labels, tuple(range(len(view.layout.shape)))
        return replace(self, stored=view, stored_labels=labels, axes=axes, steps=self.steps + step)
