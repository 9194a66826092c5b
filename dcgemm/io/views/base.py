"""The base of all views, and the view that reorders axes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Axes, Layout
from dcgemm.core.region import Region, unbroadcast, whole
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source


@dataclass(frozen=True)
class SourceView:
    """The base of a source that shows other sources in its own way."""

    source: Source

    @property
    def sources(self) -> tuple[Source, ...]:
        """All that it reads."""
        return (self.source,)

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def layout(self) -> Layout:
        return self.source.layout

    @property
    def unguarded(self) -> bool:
        return any(source.unguarded for source in self.sources)

    def check(self) -> None:
        for source in self.sources:
            source.check()

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        """Yield regions of its sources that hold all that any read within `region` may touch."""
        return ((source, whole(source.layout.shape)) for source in self.sources)

    def fingerprint(self) -> str | None:
        return self.combine([source.fingerprint() for source in self.sources])

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        """Make its fingerprint from those of its sources."""
        if len(fingerprints) == 1:
            return fingerprints[0]
        return digest(fingerprints) if all(fingerprints) else None


@dataclass(frozen=True)
class Elementwise(SourceView):
    """The base of a view whose sources have as many axes as it has, and broadcast to it."""

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((source, unbroadcast(region, source.layout.shape)) for source in self.sources)


@dataclass(frozen=True)
class Keyed(Elementwise):
    """A source whose values the caller vouches for with a key, where nothing else identifies them."""

    key: str

    def combine(self, fingerprints: Sequence[str | None]) -> str:
        return digest([*fingerprints, self.key])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        return self.source.read(region, context)


def reached(source: Source, region: Region) -> Iterator[tuple[Source, Region]]:
    """Follow a region through any number of views, to the sources behind them."""
    if isinstance(source, SourceView):
        for inner in source.reads(region):
            yield from reached(*inner)
    else:
        yield source, region


def leaves(source: Source) -> Iterator[Source]:
    """Find the sources behind any number of views."""
    if isinstance(source, SourceView):
        for inner in source.sources:
            yield from leaves(inner)
    else:
        yield source


@dataclass(frozen=True)
class AxesView(SourceView):
    """A source with its axes permuted, and new ones of length 1 among them."""

    axes: Axes

    @property
    def layout(self) -> Layout:
        return self.source.layout.viewed(self.axes)

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        yield self.source, stored_region(region, self.axes)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part, values in self.source.read(stored_region(region, self.axes), context):
            yield viewed_region(part, self.axes), viewed(values, self.axes)


def stored_region(region: Region, axes: Axes) -> Region:
    spans = {axis: span for axis, span in zip(axes, region, strict=True) if axis is not None}
    return tuple(spans[axis] for axis in range(len(spans)))


def viewed_region(region: Region, axes: Axes) -> Region:
    return tuple(range(1) if axis is None else region[axis] for axis in axes)


def viewed(values: Array, axes: Axes) -> Array:
    ordered = values.transpose([axis for axis in axes if axis is not None])
    return ordered[(*(None if axis is None else slice(None) for axis in axes), ...)]
