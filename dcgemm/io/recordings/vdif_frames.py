"""Reads VDIF frames by their times. There is no index of them, since making one would read the whole file."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import BYTE, Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, ceil_div, cut, groups_in, index, shape_of
from dcgemm.core.samples import code_table, decode, pair_type
from dcgemm.errors import DamagedChunkError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.absent import missing_frames
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView, reached

REACH = 1024  # frames by which one may be out of its place

_BATCH_BYTES = 4 << 20  # of decoded samples
_PROBED = 5  # frames, whose median time one damaged header does not move
_FILL = 0x11223344  # with which recorders stand in for a lost packet
# The bits of the first four words that are the same in every frame, and their names.
_CONSTANT = {
    "legacy mode": (0, 1 << 30),
    "reference epoch": (1, 0x3F << 24),
    "frame length": (2, 0xFFFFFF),
    "number of channels": (2, 0x1F << 24),
    "data type": (3, 1 << 31),
    "bits per sample": (3, 0x1F << 26),
    "station": (3, 0xFFFF),
}
_MASKS = np.array(
    [sum(bits for at, bits in _CONSTANT.values() if at == word) for word in range(4)], np.uint32
)


@dataclass(frozen=True)
class Headers:
    """What the headers of consecutive frames say. A tick counts the frames of one thread."""

    ticks: Array
    threads: Array
    sound: Array  # it is like the first, even if its samples are marked invalid
    valid: Array


@dataclass(frozen=True)
class Frames:
    """A stream of frames, as (frame, byte)."""

    source: Source
    first: tuple[int, ...]  # the first words of the first header
    per_second: int

    def __len__(self) -> int:
        return self.source.layout.shape[0]

    def read(self, span: range, nbytes: int, context: IOContext) -> Iterator[tuple[Headers, Array]]:
        """Yield some frames' headers, and their first `nbytes`."""
        span = range(max(span.start, 0), min(span.stop, len(self)))
        size = self.source.layout.shape[1]
        for part in cut(span, max(1, (1 << 20) // size)):
            frames = context.buffer("frames of VDIF", (len(part), nbytes), BYTE)
            for (rows, columns), values in self.source.read((part, range(nbytes)), context):
                frames[rows.start - part.start : rows.stop - part.start, columns.start : columns.stop] = (
                    values
                )
            yield self._headers(frames[:, :16].view("<u4"), part), frames

    def headers(self, span: range) -> Headers:
        found = [vars(headers).values() for headers, _ in self.read(span, 16, IOContext())]
        return Headers(*map(np.concatenate, zip(*found, strict=True)))

    def position(self, tick: int) -> int:
        """Find about where the frames of a tick begin."""
        return bisect.bisect_left(range(len(self)), float(tick), key=self._tick_near)

    def damaged(self, frame: int, fault: str) -> DamagedChunkError:
        [(file, (own, _))] = reached(self.source, (range(frame, frame + 1), range(1)))
        assert isinstance(file, FileSource)
        return DamagedChunkError(
            f"{file.file}: the VDIF header at byte {own.start * file.shape[1]:,} {fault}"
        )

    def _tick_near(self, frame: int) -> float:
        count = _PROBED
        while frame < len(self):
            headers = self.headers(range(frame, frame + count))
            if (ticks := headers.ticks[headers.valid][:_PROBED]).size:
                return int(np.sort(ticks)[(ticks.size - 1) // 2])
            frame, count = frame + count, min(2 * count, REACH)
        return math.inf

    def _headers(self, words: Array, span: range) -> Headers:
        differing = (words ^ np.array(self.first[:4], np.uint32)) & _MASKS
        valid = (words[:, 0] >> 31 == 0) & words.any(axis=1) & (words[:, 0] != _FILL)
        if (bad := np.flatnonzero(valid & differing.any(axis=1))).size:
            field = next(name for name, (at, bits) in _CONSTANT.items() if differing[bad[0], at] & bits)
            raise self.damaged(span[bad[0]], f"has another {field} than the first")
        numbers = words[:, 1] & 0xFFFFFF
        if (bad := np.flatnonzero(valid & (numbers >= self.per_second))).size:
            fault = f"has the frame number {numbers[bad[0]]}, but a second has {self.per_second} frames"
            raise self.damaged(span[bad[0]], f"{fault}. Check sample_rate")
        ticks = (words[:, 0] & 0x3FFFFFFF).astype(np.int64) * self.per_second + numbers
        if (bad := np.flatnonzero(_too_early(ticks[valid]))).size:
            raise self.damaged(
                span[np.flatnonzero(valid)[bad[0]]],
                "has a time far before that of an earlier frame. dcgemm cannot read threads that are not "
                "synchronous, or files that are out of order",
            )
        return Headers(ticks, words[:, 3] >> 16 & 0x3FF, np.asarray(~differing.any(axis=1)), valid)


def _too_early(ticks: Array) -> Array:
    return np.asarray(np.maximum.accumulate(ticks) - ticks > REACH)


@dataclass(frozen=True)
class VdifSamples(SourceView):
    """The samples of a stream of frames, as (time, thread, channel). Without `levels`, whether they exist."""

    first: tuple[int, ...]
    per_second: int
    ticks: range
    threads: tuple[int, ...]
    header_bytes: int
    frame_shape: tuple[int, int, int]  # time, channel, part
    levels: tuple[float, ...] | None
    missing: str

    @functools.cached_property
    def _frames(self) -> Frames:
        return Frames(self.source, self.first, self.per_second)

    @functools.cached_property
    def _table(self) -> Array:
        return code_table(self.levels or (0, 1), high_first=False)

    @property
    def dtype(self) -> DType:
        if not self.levels:
            return np.dtype(bool)
        return pair_type(self._table.dtype) if self.frame_shape[-1] == 2 else self._table.dtype

    @functools.cached_property
    def layout(self) -> Layout:
        (times, channels, _), threads, size = self.frame_shape, len(self.threads), self.source.layout.shape[1]
        itemsize, batch = self.dtype.itemsize, self._batch * threads
        return Layout(
            (len(self.ticks) * times, threads, channels),
            itemsize,
            (self._batch * times, threads, channels),
            byte_seconds=2e-9,
            unit_seconds=2e-3,
            scratch=self.source.layout.scratch
            + 3 * max(size, 1 << 20)
            + batch * (size + 2 * times * channels * itemsize),
            stored_ratio=size / (times * channels * itemsize),
        )

    @property
    def _batch(self) -> int:
        """The ticks that are read together."""
        return (
            1
            << max(_BATCH_BYTES // (4 * math.prod(self.frame_shape) * len(self.threads)), 1).bit_length() - 1
        )

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        return digest([*fingerprints, self.per_second, self.levels])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        (span, threads, channels), times = region, self.frame_shape[0]
        for part in cut(span, self._batch * times):
            ticks = range(part.start // times, ceil_div(part.stop, times))
            payloads, found = self._gather(self.ticks[ticks.start : ticks.stop], threads, context)
            if not self.levels:
                for (some, places), at in groups_in(part, times):
                    exists = found[:, some.start - ticks.start : some.stop - ticks.start].repeat(
                        len(places), 1
                    )
                    yield (
                        (piece := (part[at], threads, channels)),
                        np.broadcast_to(exists.T[..., None], shape_of(piece)),
                    )
                continue
            if not found.all() and self.missing == "error":
                near = min(self._frames.position(self.ticks[ticks.start]), len(self._frames) - 1)
                raise missing_frames(str(self._frames.damaged(near, "is followed by frames that")))
            context.counts["absent_chunks"] += int(found.size - found.sum())
            values = context.buffer("decoded", (*payloads.shape, self._table.shape[1]), self._table.dtype)
            decode(payloads, self._table, values)[~found] = 0
            samples = values.reshape(len(threads), -1, math.prod(self.frame_shape[1:])).view(self.dtype)
            inside = range(part.start % times, part.start % times + len(part))
            yield (
                (part, threads, channels),
                samples[index((range(len(threads)), inside, channels))].swapaxes(0, 1),
            )

    def _gather(self, ticks: range, threads: range, context: IOContext) -> tuple[Array, Array]:
        """Give the payloads as (thread, tick, byte), and which of them are stored and valid."""
        frames, size = self._frames, self.source.layout.shape[1] if self.levels else self.header_bytes
        payloads = context.buffer("payloads", (len(threads), len(ticks), size - self.header_bytes), BYTE)
        found, known = np.zeros(payloads.shape[:2], bool), np.array(self.threads)
        start, stop = frames.position(ticks.start) - _PROBED, frames.position(ticks.stop) + _PROBED
        for span in range(start, stop), range(start - REACH, start), range(stop, stop + REACH):
            for headers, data in () if found.all() else frames.read(span, size, context):
                if (strange := headers.valid & ~np.isin(headers.threads, known)).any():
                    fault = f"is followed by thread {headers.threads[strange][0]}, which neither end has"
                    raise frames.damaged(max(span.start, 0), fault)
                tick, thread = (
                    headers.ticks - ticks.start,
                    np.searchsorted(known, headers.threads) - threads.start,
                )
                wanted = (
                    headers.valid
                    & (tick >= 0)
                    & (tick < len(ticks))
                    & (thread >= 0)
                    & (thread < len(threads))
                )
                payloads[thread[wanted], tick[wanted]] = data[wanted, self.header_bytes :]
                found[thread[wanted], tick[wanted]] = True
        return payloads, found
