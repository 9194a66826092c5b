"""Matrix Market and `.npz` files. SciPy reads them whole."""

import bz2
import gzip
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from dask.utils import format_bytes

from dcgemm.core.options import Options
from dcgemm.errors import InputValueError
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.csr import Csr, open_csr
from dcgemm.io.formats.row_pointers import by_rows
from dcgemm.io.source import Source

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_COPIES = 8  # of a file's unpacked bytes, while it is checked, parsed and compressed by rows

_HEADER = re.compile(rb".*\n(?:[ \t]*(?:%.*)?\n)*+.*\n")  # the banner, comments, and the sizes
_INTEGER = rb"-?\d++"
_REAL = rb"-?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"pattern": [], "integer": [_INTEGER], "unsigned-integer": [_INTEGER], "complex": [_REAL] * 2}


def is_matrix_file(file: str) -> bool:
    with open(file, "rb") as opened:
        start = opened.read(32)
    return (
        start.startswith(b"PK\3\4")
        or b"%matrixmarket" in start.lower()
        or ".mtx" in Path(file.lower()).suffixes
    )


def open_matrix(file: str, options: Options) -> Source:
    """Read a file as a `Csr`, or as an array if it is a dense Matrix Market file."""
    try:
        return (
            _read_npz(file, options)
            if zipfile.is_zipfile(file)
            else _read_matrix_market(file, options.memory)
        )
    except InputValueError:
        raise
    except (ValueError, OverflowError, EOFError, gzip.BadGzipFile, zlib.error, MemoryError) as error:
        raise InputValueError(f"{file} cannot be read as a Matrix Market file: {error}") from None


def _read_npz(file: str, options: Options) -> Csr:
    try:
        with zipfile.ZipFile(file) as archive:
            _check_fits(file, sum(member.file_size for member in archive.infolist()), options.memory)
        matrix = scipy.sparse.load_npz(file)
        if matrix.format in ("csc", "bsr"):  # SciPy's conversions trust their indices
            matrix.check_format(full_check=True)
        if matrix.format in ("coo", "csc"):
            return by_rows(file, matrix)
        _check_fits(file, matrix.shape[0], options.memory)
        return open_csr(file, matrix.tocsr(), options)
    except InputValueError:
        raise
    except Exception as error:  # whatever a damaged archive or a missing member raises
        raise InputValueError(f"{file} is not a matrix from scipy.sparse.save_npz: {error}") from None


def _read_matrix_market(file: str, memory: int | None) -> Source:
    opener = _OPENERS.get(Path(file).suffix.lower(), open)
    with opener(file, "rt", encoding="utf-8-sig", errors="replace") as text:
        content = (text.read(memory // _COPIES + 1 if memory else -1) + "\n").encode()
    _check_fits(file, len(content), memory)
    given = match[0] if (match := _HEADER.match(content)) else content
    header = re.sub(rb"(?i)\A%%matrixmarket", b"%%MatrixMarket", given)
    height, width, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header))
    if symmetry != "general" and height != width:
        raise ValueError(f"it is {symmetry}, but has {height:,} rows and {width:,} columns")
    if layout == "array":
        triangle = height * (height + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        entries = height * width if symmetry == "general" else triangle
    position = [] if layout == "array" else [_INTEGER, _INTEGER]
    body = _checked(content[len(header) :], position + _VALUES.get(field, [_REAL]), header)
    del content, match, given
    # SciPy would take the missing end of a triangle for zeros.
    if (found := sum(1 for _ in re.finditer(rb"\S.*", body))) != entries:
        raise ValueError(f"it is too {'short' if found < entries else 'long'} for its {entries:,} entries")
    if layout == "array":
        return ArraySource(
            scipy.io.mmread(io.BytesIO(header + body)) if entries else np.zeros((height, width))
        )
    listed = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(header + body)))
    matrix = by_rows(file, listed)
    if symmetry != "general" and matrix.entries < listed.nnz:
        raise ValueError(
            f'it is {symmetry}, but lists an element twice. If it has both triangles, say "general"'
        )
    return matrix


def _checked(body: bytes, fields: list[bytes], header: bytes) -> bytes:
    """SciPy reads "1,5" and "1D3" as 1, ignores further numbers on a line, and crashes on some last lines."""
    body = re.sub(rb"\+(?<![^ \t\n]\+)", b"", body)  # a leading sign
    body = re.sub(rb"[dD](?=[-+]?\d)", b"e", body)  # Fortran's exponent
    sound = re.match(rb"(?:[ \t]*+(?:%s[ \t]*+)?\n)*+" % rb"[ \t]++".join(fields), body)
    if sound and sound.end() < len(body):
        number = header.count(b"\n") + body.count(b"\n", 0, sound.end()) + 1
        line = body[sound.end() :][:80].partition(b"\n")[0].decode(errors="replace")
        raise ValueError(
            f"line {number} is {line!r}, and should be {len(fields)} plain numbers of the declared kind"
        )
    return body


def _check_fits(file: str, nbytes: int, memory: int | None) -> None:
    if memory and nbytes * _COPIES > memory:
        raise InputValueError(
            f"{file} is read whole, which takes up to {_COPIES} times its unpacked size: more than "
            f"the budget of {format_bytes(memory)}. Raise memory, or leave it out"
        )
