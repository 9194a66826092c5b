"""A polyphase filter bank as a view, so that it runs in the pads and its spectra are never stored."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft

from dcgemm.backends.cpu.filter_bank import rotate_kernel, weigh_kernel
from dcgemm.backends.cpu.phasors import phasors
from dcgemm.core.arrays import Array, DType, Piece, Reused
from dcgemm.core.layout import Layout
from dcgemm.core.region import (
    Region,
    along,
    ceil_div,
    cells,
    cut,
    index,
    leading,
    round_up,
    shape_of,
    size_of,
    unbroadcast,
    within,
)
from dcgemm.core.samples import expand_into, narrowest, numeric_type, parts_of
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView
from dcgemm.io.views.elementwise import IsZero
from dcgemm.io.views.joining import repeated
from dcgemm.io.views.presence import presence

_STRIP = 1 << 18  # spectral values that are made together: several spectra, and yet within the cache
_HELD = 1 << 20  # samples that are read together
_DELAY_BYTES = 96  # of the temporaries for one lane's delay in one spectrum


@dataclass(frozen=True, eq=False)
class Delays:
    """By how many samples each lane is late. Both arrays have time first, and broadcast along the lanes."""

    samples: Array  # at each of `times`, and linear between them
    times: Array
    carrier: Array  # in turns per sample

    @functools.cached_property
    def reach(self) -> range:
        """All the whole shifts."""
        return range(math.floor(self.samples.min()), math.ceil(self.samples.max()) + 1)

    def at(self, moments: Array, lanes: Region) -> tuple[Array, Array]:
        """Give the delays and the carriers, each as (moment, lane)."""
        table, carrier = (
            x[index((range(len(x)), *unbroadcast(lanes, x.shape[1:])))] for x in (self.samples, self.carrier)
        )
        place = np.interp(moments, self.times, np.arange(len(self.times)))
        before, share = place.astype(int), (place % 1).reshape(-1, *[1] * len(lanes))
        values = table[before] + share * (table[np.minimum(before + 1, len(table) - 1)] - table[before])
        shape = len(moments), *shape_of(lanes)
        delays, carriers = (np.broadcast_to(x, shape).reshape(len(moments), -1) for x in (values, carrier))
        return delays, carriers


@dataclass(frozen=True)
class Strip:
    """The samples of some spectra of some lanes."""

    spectra: range
    lanes: Region
    samples: Array  # (time, lane), with more of both
    first: int  # of these lanes in there
    starts: Array  # (spectrum, lane): of each one's window in there, or −1 if it leaves the data
    delays: tuple[Array, Array] | None  # as `Delays.at` gives them


@dataclass(frozen=True, eq=False)
class Windowed(SourceView):
    """The base of a view that has a spectrum for each `length` samples, made of `taps` times as many."""

    axis: int
    length: int
    taps: int
    delays: Delays | None

    @property
    def channels(self) -> int:
        return 1

    @property
    def seconds(self) -> float:
        """Of a core, for each value."""
        return 0

    @property
    def held(self) -> DType:
        """The type in which samples wait."""
        return self.dtype

    @functools.cached_property
    def layout(self) -> Layout:
        stored, axis, length = self._stored, self.axis, self.length
        chunk, overlap = stored.unit[axis], self.taps - 1 + ceil_div(self._spread, length)
        skewed = bool(overlap) or axis in stored.skewed or max(chunk, length) % min(chunk, length) > 0
        spectra = (
            max(stored.shape[axis] // length - self.taps + 1, 0),
            max(ceil_div(chunk, length), overlap),
            skewed,
        )
        layout = stored.with_axis(axis, spectra, (self.channels, self.channels, False))
        share = length * stored.itemsize / (self.channels * self.dtype.itemsize)
        strip = max(_STRIP, length)
        scratch = 2 * self._most_held * self.held.itemsize + 3 * strip * self.dtype.itemsize
        scratch += strip // length * (_DELAY_BYTES if self.delays else 16)
        return replace(
            layout,
            itemsize=self.dtype.itemsize,
            exact=False,
            stored_ratio=stored.stored_ratio * share,
            unit_seconds=stored.unit_seconds * ceil_div(length * spectra[1], chunk)
            + self.seconds * math.prod(layout.unit),
            scratch=stored.scratch + scratch,
        )

    @functools.cached_property
    def _stored(self) -> Layout:
        stored = self.source.layout
        # An array in memory is best crossed in short, wide strips, as a file is.
        return replace(stored, unit=leading(stored.shape, 1 << 13)) if math.prod(stored.unit) == 1 else stored

    @property
    def _spread(self) -> int:
        return len(self.delays.reach) if self.delays else 0

    @property
    def _least_rows(self) -> int:
        """Of the samples that are held: one window of every lane, and the chunks in which that ends."""
        return self.taps * self.length + self._spread + self._stored.unit[self.axis]

    @property
    def _most_held(self) -> int:
        return max(_HELD, self._least_rows * math.prod(along(self._stored.unit, self.axis)))

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        return fingerprints[0] and digest([fingerprints[0], self._settings])

    @functools.cached_property
    def _settings(self) -> list[str]:
        return [ArraySource(x).fingerprint() for x in self._arrays()]

    def _arrays(self) -> list[Array]:
        return [self.delays.samples, self.delays.times, self.delays.carrier] if self.delays else []

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        yield self.source, along(along(region, self.axis), self.axis, self._needed(region[self.axis]))

    def _needed(self, spectra: range) -> range:
        """Give the samples that some spectra may take."""
        reach, total = self.delays.reach if self.delays else range(1), self._stored.shape[self.axis]
        start, stop = (
            spectra.start * self.length + reach[0],
            (spectra.stop + self.taps - 1) * self.length + reach[-1],
        )
        return range(min(max(start, 0), total), min(max(stop, 0), total))

    def strips(self, region: Region, context: IOContext) -> Iterator[Strip]:
        """Go through a region in time, for a few chunks' lanes at once. Each sample is read once."""
        spectra, lanes = region[self.axis], along(along(region, self.axis), self.axis)
        unit = along(self._stored.unit, self.axis)
        grid = tuple(ceil_div(span.stop, n) - span.start // n for span, n in zip(lanes, unit, strict=True))
        together = leading(grid, self._most_held // (self._least_rows * math.prod(unit)))
        extents = [
            span.stop if n == most else n * one
            for span, n, most, one in zip(lanes, together, grid, unit, strict=True)
        ]
        for cell in cells(lanes, extents) if all(region) else ():
            yield from self._strips_of(spectra, cell, context)

    def _strips_of(self, spectra: range, cell: Region, context: IOContext) -> Iterator[Strip]:
        length, lanes, end = self.length, size_of(cell), self._needed(spectra).stop
        rows = max(self._least_rows, 2 * self._most_held // lanes)
        samples = context.buffer("samples", (rows, *shape_of(cell)), self.held)
        box = leading(shape_of(cell), max(_STRIP // length, 1))
        count = max(1, min(_STRIP // (length * math.prod(box)), 1 + (rows - self._least_rows) // length))
        held = range(0)
        for some in cut(spectra, count):
            if (needed := self._needed(some)).stop > held.stop:
                stop = min(round_up(needed.stop, self._stored.unit[self.axis]), end)
                held = self._advance(
                    samples, held, range(needed.start, stop), cell, context.beside("samples")
                )
            for local in cells(tuple(range(len(span)) for span in cell), box):
                own = tuple(span[at.start : at.stop] for span, at in zip(cell, local, strict=True))
                starts, delays = self._starts(some, own, held.start)
                first = int(np.ravel_multi_index([at.start for at in local], shape_of(cell))) if cell else 0
                yield Strip(some, own, samples.reshape(rows, lanes), first, starts, delays)

    def _advance(self, samples: Array, held: range, wanted: range, cell: Region, context: IOContext) -> range:
        """Keep the samples that are still needed, and read those after them."""
        word = (
            f"u{samples.itemsize}" if samples.dtype.names else samples.dtype
        )  # NumPy copies records by field
        kept = len(range(wanted.start, held.stop))
        samples.view(word)[:kept] = samples.view(word)[len(held) - kept : len(held)]
        region, target = ((*cell[: self.axis], span, *cell[self.axis :]) for span in (wanted[kept:], wanted))
        for part, values in self.source.read(region, context) if wanted[kept:] else ():
            place = np.moveaxis(samples, 0, self.axis)[index(within(part, target))]
            if values.dtype == place.dtype:
                place.view(word)[...] = values.view(word)
            else:
                expand_into(place, values)
        return wanted

    def _starts(self, spectra: range, lanes: Region, origin: int) -> tuple[Array, tuple[Array, Array] | None]:
        starts, window = np.arange(spectra.start, spectra.stop) * self.length, self.taps * self.length
        if not self.delays:
            return np.repeat(starts[:, None] - origin, size_of(lanes), 1), None
        delays = self.delays.at(starts + (window - 1) / 2, lanes)
        starts = starts[:, None] + np.rint(delays[0]).astype(np.int64)
        inside = (starts >= 0) & (starts + window <= self._stored.shape[self.axis])
        return np.ascontiguousarray(np.where(inside, starts - origin, -1)), delays

    def piece(self, strip: Strip, channels: range, values: Array) -> Piece:
        """Put values of (spectrum, channel, lane) in their place."""
        axis, values = self.axis, values[:, channels.start : channels.stop]
        region = (*strip.lanes[:axis], strip.spectra, channels, *strip.lanes[axis:])
        shaped = values.reshape(*values.shape[:2], *shape_of(strip.lanes))
        return region, np.moveaxis(shaped, (0, 1), (axis, axis + 1))


@dataclass(frozen=True, eq=False)
class Touched(Windowed):
    """Whether a spectrum takes a sample that is true, or one from outside the data."""

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        window = self.taps * self.length
        for strip in self.strips(region, context):
            starts, touched = strip.starts, strip.starts < 0
            if not touched.all():
                low = starts[~touched].min()
                flags = strip.samples[
                    low : starts.max() + window, strip.first : strip.first + starts.shape[1]
                ]
                for lane in np.flatnonzero(flags.any(axis=0)) if flags.any() else ():
                    at = np.flatnonzero(flags[:, lane]) + low
                    touched[:, lane] |= at.searchsorted(starts[:, lane]) < at.searchsorted(
                        starts[:, lane] + window
                    )
            yield self.piece(strip, range(1), touched[:, None])


@dataclass(frozen=True, eq=False)
class Channelised(Windowed):
    """The unitary DFT of each window, weighted and summed over its taps."""

    window: Array

    @property
    def _is_complex(self) -> bool:
        return numeric_type(self.source.dtype).kind == "c"

    @functools.cached_property
    def dtype(self) -> DType:
        single = np.result_type(numeric_type(self.source.dtype), np.complex64) == np.complex64
        return np.dtype(np.complex64 if single else np.complex128)

    @property
    def channels(self) -> int:
        return self.length if self._is_complex else self.length // 2

    @functools.cached_property
    def held(self) -> DType:
        return narrowest(self.source.dtype, self.dtype if self._is_complex else np.finfo(self.dtype).dtype)

    @property
    def seconds(self) -> float:
        return (2 + self.taps / 4 + math.log2(self.length) / 4 + 4 * bool(self.delays)) * 1e-9

    def _arrays(self) -> list[Array]:
        return [self.window, *super()._arrays()]

    @functools.cached_property
    def _weights(self) -> Array:
        weights = self.window.reshape(self.taps, self.length) / math.sqrt(self.length)
        if self._is_complex and not self.length % 2:  # which moves frequency zero to the middle
            weights[:, 1::2] *= -1
        return weights.astype(np.finfo(self.dtype).dtype)

    def presence(self) -> Source:
        absent = Touched(IsZero(presence(self.source)), self.axis, self.length, self.taps, self.delays)
        return repeated(IsZero(absent), self.axis + 1, self.channels)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        length, parts, real, room = self.length, 1 + self._is_complex, np.finfo(self.dtype).dtype, Reused()
        for strip in self.strips(region, context):
            samples = parts_of(strip.samples).reshape(len(strip.samples), -1) if parts == 2 else strip.samples
            count, lanes = strip.starts.shape
            summed = room.empty((count, length, lanes * parts), real)
            weigh_kernel(samples.dtype, real, self.taps, parts)(
                samples, strip.first, strip.starts, self._weights, summed
            )
            if parts == 1:
                spectra = scipy.fft.rfft(summed, axis=1)
            else:
                spectra = scipy.fft.fft(summed.view(self.dtype), axis=1, overwrite_x=True)
                spectra = np.roll(spectra, length // 2, 1) if length % 2 else spectra
            if strip.delays:
                self._advance_phases(spectra, *strip.delays)
            yield self.piece(strip, region[self.axis + 1], spectra)

    def _advance_phases(self, spectra: Array, delays: Array, carriers: Array) -> None:
        """Remove what is left of each delay after its whole samples, and the carrier's phase."""
        slope = (delays - np.rint(delays)) / self.length
        turns = carriers * delays - slope * (self.length // 2 * self._is_complex)
        first, step = (phasors(np.ascontiguousarray(x), np.empty(x.shape, complex)) for x in (turns, slope))
        rotate_kernel(self.dtype)(spectra, first, step)
