"""VDIF files: frames of one thread each, with a binary header that gives their time."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.core.arrays import BYTE, Array
from dcgemm.errors import DamagedChunkError, InputValueError
from dcgemm.io import sampling
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.raw import warn_of_cut
from dcgemm.io.recordings.header import Header
from dcgemm.io.recordings.timeline import MOST_MISSING, Reading, Recording, no_whole_frame
from dcgemm.io.recordings.vdif_frames import REACH, Frames, VdifSamples
from dcgemm.io.views.joining import concatenated

_MOST_FRAME_BYTES = 1 << 20
_MOST_PER_SECOND = 1 << 24
_SECONDS_TRIED = 8  # to count their frames, of which the last may be lost
# Those of Mark 5 Access and of baseband, with which noise has about the same power at 2, 4 and 8 bits.
_LEVELS = {
    1: (-1, 1),
    2: (-3.316505, -1, 1, 3.316505),
    4: tuple((code - 8) / 2.95 for code in range(16)),
    8: tuple((code - 127.5) / 35.5 for code in range(256)),
}
# The days before which UTC has had a leap second since 2000. VDIF's seconds count them.
_LEAPS = "2006-01-01", "2009-01-01", "2012-07-01", "2015-07-01", "2017-01-01"


def parse_header(file: InputFile) -> tuple[Header, tuple[int, ...]]:
    """Give the fields of the first header, and its words."""
    if len(data := file.head(32)) < 32:
        raise no_whole_frame(file, "VDIF")
    words = struct.unpack("<8I", data)
    legacy = words[0] >> 30 & 1
    fields = {
        "header length": 16 if legacy else 32,
        "frame length": 8 * (words[2] & 0xFFFFFF),
        "channels": 1 << (words[2] >> 24 & 0x1F),
        "parts": 1 + (words[3] >> 31),
        "bits per sample": 1 + (words[3] >> 26 & 0x1F),
        "extended data version": 0 if legacy else words[4] >> 24,
        "reference epoch": words[1] >> 24 & 0x3F,
    }
    header = Header(file, "VDIF", fields)
    if not fields["header length"] < fields["frame length"] <= _MOST_FRAME_BYTES:
        raise header.wrong(
            "frame length", f"but the limits are its own length and {_MOST_FRAME_BYTES:,} bytes"
        )
    header.choice("bits per sample", _LEVELS, fields["bits per sample"])
    if header.choice("extended data version", range(4), fields["extended data version"]) in (1, 3):
        # It is that of complex samples, or half that of real ones.
        fields["rate"] = (
            (words[4] & 0x7FFFFF) * (10**6 if words[4] >> 23 & 1 else 10**3) * 2 // fields["parts"]
        )
    return header, words


def open_vdif(files: Sequence[InputFile], reading: Reading) -> Recording:
    try:
        return _open(files, reading)
    except DamagedChunkError as error:  # found before the run, it is bad input
        raise InputValueError(str(error)) from None


def _open(files: Sequence[InputFile], reading: Reading) -> Recording:
    header, words = parse_header(files[0])
    keys = "frame length", "header length", "channels", "parts", "bits per sample"
    size, skipped, channels, parts, bits = map(header.integer, keys)
    times, left = divmod(8 * (size - skipped), channels * parts * bits)
    if left:
        raise header.wrong("frame length", f"which holds no whole number of samples of {channels} channels")
    if len(levels := reading.levels or _LEVELS[bits]) != 1 << bits:
        raise header.wrong("bits per sample", f"for which {len(levels)} levels cannot be given")
    for file in files:
        if file.size < size:
            raise no_whole_frame(file, "VDIF")
        if file.size % size:
            warn_of_cut(file, file.size % size)
    stored = [FileSource(file, BYTE, (file.size // size, size), 0) for file in files]

    frames = Frames(concatenated(stored, 0), words, _MOST_PER_SECOND)
    rate = reading.sample_rate or header.number("rate", 0) or _frames_per_second(frames) * times
    if rate % times or rate > times * _MOST_PER_SECOND:
        raise header.error(
            f"has frames of {times:,} samples, but the sample_rate {rate:g} is no whole number of them"
        )
    frames = replace(frames, per_second=int(rate // times) or _MOST_PER_SECOND)
    _check_order(frames, stored)
    (early, early_threads), (late, late_threads) = (_times(frames, at) for at in (0, len(frames) - REACH))
    ticks, threads = range(early.min(), late.max() + 1), np.union1d(early_threads, late_threads)
    if not 0 < len(ticks) * len(threads) <= MOST_MISSING * len(frames):
        raise header.error(
            f"and the last differ by {ticks.stop - ticks.start:,} frames in time, of {len(frames):,} stored"
        )

    layout = tuple(threads.tolist()), skipped, (times, channels, parts)
    source = VdifSamples(frames.source, words, frames.per_second, ticks, *layout, levels, reading.missing)
    attrs: dict[str, Any] = {"sample_rate": float(rate)} if rate else {}
    second, frame = divmod(ticks.start, frames.per_second)
    if rate or not frame:
        attrs["start_time"] = _utc(
            header.integer("reference epoch", least=0), second, frame / frames.per_second
        )
    return Recording(source, ("time", "thread", "channel"), attrs | {"threads": threads.tolist()}, gaps=True)


def _times(frames: Frames, start: int) -> tuple[Array, Array]:
    """Give the ticks and threads of `REACH` frames. An invalid one counts if its time is near the others'."""
    headers = frames.headers(range(start, start + REACH))
    known = headers.ticks[headers.valid if headers.valid.any() else headers.sound]
    if not known.size:
        raise frames.damaged(max(start, 0), f"and the {REACH} after it are all filler. Cut them off")
    near = headers.sound & (headers.ticks >= known.min() - REACH) & (headers.ticks <= known.max() + REACH)
    return headers.ticks[near], headers.threads[near]


def _frames_per_second(frames: Frames) -> int:
    """Count the frames before the first few seconds end, or give 0 if all lie in one."""
    numbers, second = [-1], int(_times(frames, 0)[0].min()) // _MOST_PER_SECOND
    for _ in range(_SECONDS_TRIED):
        at = frames.position((second + 1) * _MOST_PER_SECOND)
        seconds, found = np.divmod(_times(frames, min(at, len(frames)) - REACH // 2)[0], _MOST_PER_SECOND)
        if seconds.max() <= second:
            break
        numbers.append(int(found.max()))
        second = int(seconds.max())
    return max(numbers) + 1


def _check_order(frames: Frames, files: Sequence[FileSource]) -> None:
    """Refuse a file that goes back in time, as another antenna's does."""
    starts = itertools.accumulate(file.shape[0] for file in files)
    latest = None
    for start, file in zip([0, *starts], files, strict=False):
        headers = frames.headers(range(start, start + min(file.shape[0], 8)))
        if (ticks := headers.ticks[headers.valid]).size:
            if latest is not None and ticks.min() <= latest and start >= 8:
                raise frames.damaged(
                    start,
                    "has a time that the file before covers. If they are different antennas or bands, join "
                    "them with dcgemm.stack or --input-join",
                )
            latest = ticks.min()


def _utc(epoch: int, second: int, fraction: float) -> str:
    start = f"{2000 + epoch // 2}-{1 + 6 * (epoch % 2):02}-01"
    time = sampling.later(start, second)
    for day in _LEAPS:
        time = sampling.later(time, -1) if start < day <= time else time
    return sampling.later(time, fraction)
