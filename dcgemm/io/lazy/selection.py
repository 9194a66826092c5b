"""What a lazy array shows of the object that it was opened from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dcgemm.core.arrays import Array, DType
from dcgemm.core.layout import Axes
from dcgemm.core.region import Shape, whole
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.decoded import Mapped
from dcgemm.io.views.slicing import Sliced, Squeezed


class OpaqueError(Exception):
    """A lazy array does more than select, so it must be computed."""


@dataclass(frozen=True)
class Selection:
    base: Any
    picked: tuple[range, ...]  # along each axis of the base
    axes: Axes  # an axis of the base that is not among them has one index picked
    functions: tuple[
        tuple[Callable[[Array], Any], str, DType], ...
    ] = ()  # of each element, as `Mapped` has it

    @classmethod
    def of(cls, base: Any) -> "Selection":
        return cls(base, whole(base.shape), tuple(range(len(base.shape))))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else len(self.picked[axis]) for axis in self.axes)

    def then(self, picked: Sequence[range], axes: Axes) -> "Selection":
        """Select from what it shows, in the same terms."""
        ours = list(self.picked)
        for axis, span in zip(self.axes, picked, strict=True):
            if not span:
                raise OpaqueError
            if axis is not None:
                first, step = ours[axis][span[0]], ours[axis].step * span.step
                ours[axis] = range(first, first + step * len(span), step)
        return replace(
            self, picked=tuple(ours), axes=tuple(None if at is None else self.axes[at] for at in axes)
        )

    def applied(self, source: Source) -> Source:
        """Make the same of the base as a source."""
        kept = sorted(axis for axis in self.axes if axis is not None)
        for axis, length in reversed(list(enumerate(source.layout.shape))):
            source = source if self.picked[axis] == range(length) else Sliced(source, axis, self.picked[axis])
            source = source if axis in kept else Squeezed(source, axis)
        if (axes := tuple(None if axis is None else kept.index(axis) for axis in self.axes)) != tuple(
            range(len(kept))
        ):
            source = AxesView(source, axes)
        for function, text, kind in self.functions:
            source = Mapped(source, kind, function, text)
        return source

    def __str__(self) -> str:
        spans = ",".join(f"{span.start}:{span.stop}:{span.step}" for span in self.picked)
        return f".select({spans};{','.join(map(str, self.axes))})"


def as_range(indices: Sequence[int] | Array) -> range:
    """Recognise evenly spaced indices."""
    listed = list(map(int, indices))
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    if not listed or not step or list(found := range(listed[0], listed[-1] + step, step)) != listed:
        raise OpaqueError
    return found
