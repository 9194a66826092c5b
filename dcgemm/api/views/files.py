"""Operands from raw binary files and from recordings."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from dcgemm.api.arguments.dtypes import levels_of
from dcgemm.api.arguments.operands import Opener, with_numbers
from dcgemm.api.types import PathLike
from dcgemm.api.views.remembering import remembering
from dcgemm.api.views.view import View, view_of
from dcgemm.core.arrays import DType
from dcgemm.core.limits import check_shape
from dcgemm.core.options import checked, count, integers, names
from dcgemm.core.region import Shape
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.files import InputFile, local_files
from dcgemm.io.formats.raw import open_raw
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.recordings.opening import open_recording
from dcgemm.io.recordings.timeline import Reading


def raw(
    files: PathLike | Iterable[PathLike],
    dtype: DTypeLike,
    shape: int | Sequence[int],
    *,
    offset: int = 0,
    frame: tuple[int, int] | None = None,
    dims: Sequence[str] | None = None,
) -> View:
    """Make a lazy view of raw binary files, which hold an array in C order.

    Parameters
    ----------
    files
        A path, a list, or a pattern, which is sorted by the numbers in the names. The files follow one
        another along the first axis.
    dtype
        The type of an element, with its byte order, such as "int8" or ">c8".
    shape
        That of all the files together. One length may be -1, and the files' sizes then give it.
    offset
        The bytes before the data in each file.
    frame
        The bytes of (header, payload), if the data comes in blocks that each have a header.
    dims
        The names of the axes.

    Returns
    -------
    View
        The array. `samples` makes complex numbers of it.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> np.arange(8, dtype="int8").tofile("scan.bin")
    >>> np.asarray(dcgemm.raw("scan.bin", "int8", (-1, 3), frame=(1, 3))).tolist()
    [[1, 2, 3], [5, 6, 7]]
    """
    try:
        kind = np.dtype(dtype or "none")
    except (TypeError, ValueError, SyntaxError):
        raise InputTypeError(f"dtype={dtype!r} is not a NumPy type, such as complex64 or '>c16'") from None
    lengths, (skipped,) = checked("shape", shape, integers), checked("offset", offset, partial(_sizes, 1))
    if lengths.count(-1) > 1 or min(lengths, default=0) < -1:
        raise InputValueError(f"shape={shape!r}: no length can be negative, but for one of -1")
    check_shape("the raw array", tuple(map(abs, lengths)))
    framing = None if frame is None else checked("frame", frame, partial(_sizes, 2))
    if framing and not framing[1]:
        raise InputValueError(f"frame={frame!r}: the payload cannot be empty")
    named = (None,) * len(lengths) if dims is None else checked("dims", dims, names)
    if len(named) != len(lengths):
        raise InputValueError(f"dims={dims!r} needs one name for each of the {len(lengths)} axes")
    return view_of(remembering(partial(_raw, local_files(files), kind, lengths, skipped, framing, named)))


def _sizes(number: int, given: Any) -> tuple[int, ...]:
    if len(sizes := integers(given)) != number or min(sizes) < 0:
        raise ValueError(
            f"expected {'two numbers' if number > 1 else 'a number'} of bytes, and none is negative"
        )
    return sizes


def _raw(
    paths: list[str],
    dtype: DType,
    shape: Shape,
    offset: int,
    frame: Any,
    dims: Sequence[str | None],
    opener: Opener,
) -> Operand:
    source = open_raw([InputFile.at(opener.name, path) for path in paths], dtype, shape, offset, frame)
    operand = replace(Operand.of(opener.name, source, paths[0]), other_places=tuple(paths[1:]), format="raw")
    return with_numbers(replace(operand, stored_labels=tuple(map(AxisLabel, dims))))


def recording(
    files: PathLike | Iterable[PathLike],
    *,
    sample_rate: float | None = None,
    levels: Sequence[float] | None = None,
    polarisations: Literal[1, 2] | None = None,
) -> View:
    """Make a lazy view of a SigMF, PSRDADA, GUPPI RAW or VDIF recording.

    Frames that are missing or invalid keep their place in time. They read as 0, and `present` is false there.

    Parameters
    ----------
    files
        A path, a list, or a pattern. The files are parts of one recording, which follow one another in time.
    sample_rate
        In hertz, in place of what the headers say. VDIF's may say nothing.
    levels
        The value of each code of VDIF, or of GUPPI RAW with 2 or 4 bits, in place of the usual ones.
    polarisations
        Of GUPPI RAW, whose `NPOL` 2 means one to some writers and two to others.

    Returns
    -------
    View
        It has the axis `time`, and then whichever of `antenna`, `thread`, `channel` and `polarisation` are
        longer than 1. Its `attrs` hold `sample_rate`, `frequency`, `channel_width` and `start_time`, where
        the headers give them.

    Examples
    --------
    >>> import dcgemm, pathlib
    >>> header = b"HDR_SIZE 4096\\nNBIT 8\\nNDIM 2\\nNPOL 2\\nTSAMP 0.5\\n".ljust(4096, b"\\0")
    >>> _ = pathlib.Path("obs.dada").write_bytes(header + bytes(400))
    >>> view = dcgemm.recording("obs.dada")
    >>> view.dims, view.shape, view.attrs["sample_rate"]
    (('time', 'polarisation'), (100, 2), 2000000.0)
    """
    reading = Reading(
        sample_rate=None if sample_rate is None else checked("sample_rate", sample_rate, _rate),
        levels=None if levels is None else checked("levels", levels, levels_of),
        polarisations=None if polarisations is None else checked("polarisations", polarisations, count),
    )
    if (reading.polarisations or 1) > 2:
        raise InputValueError(f"polarisations={polarisations!r}: expected 1 or 2")
    return view_of(remembering(partial(_recording, local_files(files), reading)))


def _rate(given: Any) -> float:
    if not 0 < (rate := float(given.to_value("Hz") if hasattr(given, "to_value") else given)) < math.inf:
        raise ValueError("expected a positive number of hertz")
    return rate


def _recording(paths: list[str], reading: Reading, opener: Opener) -> Operand:
    files = [InputFile.at(opener.name, path) for path in paths]
    return open_recording(files, replace(reading, missing=opener.options.missing))
