"""Files without a description, which the caller gives."""

import math
import warnings
from collections.abc import Sequence

from dcgemm.core.arrays import DType
from dcgemm.core.region import Shape
from dcgemm.errors import InputValueError
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.source import Source
from dcgemm.io.views.joining import concatenated


def open_raw(
    files: Sequence[InputFile], dtype: DType, shape: Shape, offset: int, frame: tuple[int, int] | None
) -> Source:
    """Open files that follow one another along the first axis. One length may be -1."""
    if len(files) > 1 and (not shape or -1 in shape[1:]):
        raise InputValueError(
            f"shape={shape}: files follow one another along the first axis, so only it can be -1"
        )
    each = shape if len(files) == 1 else (-1, *shape[1:])
    source = concatenated([_open(file, dtype, each, offset, frame) for file in files], 0)
    if -1 not in shape and source.layout.shape != shape:
        raise InputValueError(
            f"{files[0]} and the {len(files) - 1:,} files after it hold the shape {source.layout.shape}, not "
            f"{shape}"
        )
    return source


def _open(file: InputFile, dtype: DType, shape: Shape, offset: int, frame: tuple[int, int] | None) -> Source:
    available, left = file.size - offset, 0
    if frame and available > 0:
        frames, left = divmod(available, sum(frame))
        available = frames * frame[1]
    known = abs(math.prod(shape)) * dtype.itemsize
    found = tuple(max(available, 0) // max(known, 1) if length == -1 else length for length in shape)
    wanted = math.prod(found) * dtype.itemsize
    if left and wanted and -1 in shape[:1]:
        warn_of_cut(file, left)
    elif wanted != available or left:
        frames_text = f" in whole frames of {frame}, and {left:,} more," if frame else ""
        raise InputValueError(
            f"{file} has {available:,} bytes{frames_text} after offset {offset}, but the shape {found} of "
            f"{dtype} "
            f"takes {wanted:,}. Check the dtype, shape and offset"
        )
    return FileSource(file, dtype, found, offset, frame)


def warn_of_cut(file: InputFile, left: int) -> None:
    warnings.warn(
        f"{file.path} is cut off in mid-frame, so its last {left:,} bytes are left out", stacklevel=1
    )
