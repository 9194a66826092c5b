"""Puts the frames of a recording in their places in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.errors import InputValueError
from dcgemm.io.formats.absent import Gap
from dcgemm.io.formats.files import InputFile
from dcgemm.io.recordings.header import Header
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.joining import concatenated
from dcgemm.io.views.slicing import Sliced, Squeezed

AXES = "time", "antenna", "thread", "channel", "polarisation"
MOST_MISSING = 1000  # samples for each that is stored: more is likelier a damaged header than a pause


@dataclass(frozen=True)
class Reading:
    """What the caller says of a recording."""

    missing: str = "fill"
    sample_rate: float | None = None
    levels: tuple[float, ...] | None = None
    polarisations: int | None = None


@dataclass(frozen=True)
class Recording:
    source: Source
    dims: tuple[str, ...]
    attrs: Mapping[str, Any]
    gaps: bool = False  # frames may be missing
    other_files: Sequence[InputFile] = ()

    def ordered(self) -> tuple[Source, tuple[str, ...]]:
        """Give its samples with their axes in the usual order, and none of length 1 but time."""
        dims = sorted(self.dims, key=AXES.index)
        source: Source = AxesView(self.source, tuple(map(self.dims.index, dims)))
        for axis in reversed(range(1, len(dims))):
            if source.layout.shape[axis] == 1:
                source = Squeezed(source, axis)
                del dims[axis]
        return source, tuple(dims)


@dataclass(frozen=True)
class Segment:
    """Consecutive samples."""

    header: Header
    start: int  # in samples, from any origin
    source: Source


def in_time(
    segments: Sequence[Segment], axis: int, key: str, overlap: int, missing: str
) -> tuple[Source, bool]:
    """Join segments along an axis, and say whether there are gaps between them.

    Each may repeat `overlap` samples of the one before. `key` is the field that gave their starts.
    """
    ordered = sorted(segments, key=lambda segment: segment.start)
    parts: list[Source] = []
    end, before = ordered[0].start, ordered[0]
    layouts = [segment.source.layout for segment in ordered]
    allowed = MOST_MISSING * sum(layout.shape[axis] for layout in layouts)
    for segment, layout in zip(ordered, layouts, strict=True):
        source, length, late = segment.source, layout.shape[axis], segment.start - end
        if -late > overlap:
            raise segment.header.wrong(
                key,
                f"a time that {before.header.file.path} covers too. If they are different antennas or bands, "
                "join them with dcgemm.stack or --input-join",
            )
        if (allowed := allowed - max(late, 0)) < 0:
            raise segment.header.wrong(
                key, f"which leaves over {MOST_MISSING} missing samples for each one stored"
            )
        if late > 0:
            shape = (*layout.shape[:axis], late, *layout.shape[axis + 1 :])
            where = f"{segment.header.file}: the {late:,} samples before {key} {segment.header.text(key)}"
            parts.append(Gap(np.zeros(1, source.dtype)[0], shape, where, missing))
        parts.append(Sliced(source, axis, range(length)[-late:]) if late < 0 else source)
        end, before = max(end, segment.start + length), segment
    return concatenated(parts, axis), len(parts) > len(segments)


def no_whole_frame(file: InputFile, format: str) -> InputValueError:
    return InputValueError(f"{file} holds no whole frame of {format} samples")
