"""PSRDADA files: a text header of keys and values, and then samples. A file may hold several of each."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.raw import warn_of_cut
from dcgemm.io.recordings.header import MJD_ZERO, MOST_HEADER_BYTES, Header, band
from dcgemm.io.recordings.timeline import Reading, Recording, Segment, in_time, no_whole_frame
from dcgemm.io.views.samples import Pairs

_USUAL_BYTES = 4096
_TYPES = {8: "i1", 16: "i2", 32: "f4", -32: "f4", 64: "f8"}
_LETTERS = {"T": "time", "A": "antenna", "S": "antenna", "F": "channel", "P": "polarisation"}
_COUNTS = {"antenna": "NANT", "polarisation": "NPOL", "channel": "NCHAN"}  # in the order that is assumed
_INTERLEAVING = "CASPSR", "MKBF"  # instruments that write packets, and do not say so
_CONSTANT = "NBIT NDIM NPOL NCHAN NANT ORDER ENDIAN TSAMP FREQ BW UTC_START MJD_START PICOSECONDS"


def is_dada(head: bytes) -> bool:
    return bool(re.search(rb"^\s*HDR_SIZE\s", head[:_USUAL_BYTES], re.MULTILINE))


def parse_header(file: InputFile, offset: int) -> Header:
    header = _parsed(file, offset, _USUAL_BYTES)
    if (size := header.integer("HDR_SIZE")) > MOST_HEADER_BYTES:
        raise header.wrong("HDR_SIZE", f"past the limit of {MOST_HEADER_BYTES:,} bytes")
    return header if size == _USUAL_BYTES else _parsed(file, offset, size)


def _parsed(file: InputFile, offset: int, size: int) -> Header:
    text = file.head(size, offset).partition(b"\0")[0].decode("latin-1")
    lines = (line.partition("#")[0].split(None, 1) for line in text.splitlines())
    pairs = [(line[0], line[1].strip()) for line in lines if len(line) == 2]
    # The first of a key counts, as it does in PSRDADA.
    return Header(file, "DADA", {key: value for key, value in reversed(pairs) if value != "unset"}, offset)


def open_dada(files: Sequence[InputFile], reading: Reading) -> Recording:
    first = parse_header(files[0], 0)
    dtype, parts, sizes = _type(first), first.choice("NDIM", (1, 2), first.integer("NDIM")), _sizes(first)
    row = math.prod(sizes.values()) * parts * dtype.itemsize
    segments, position = [], 0
    for header, offset, nbytes in (frame for file in files for frame in _frames(file, row)):
        first.require_same(header, _CONSTANT.split())
        if (position := header.integer("OBS_OFFSET", position, least=0)) % row:
            raise header.wrong("OBS_OFFSET", f"which is no whole number of samples of {row:,} bytes")
        stored = FileSource(header.file, dtype, (nbytes // row, *sizes.values(), *[2] * (parts - 1)), offset)
        segments.append(Segment(header, position // row, Pairs(stored) if parts == 2 else stored))
        position += nbytes
    if not segments:
        raise no_whole_frame(files[0], "DADA")
    overlap = first.integer("OBS_OVERLAP", 0, least=0) // row
    source, gaps = in_time(segments, 0, "OBS_OFFSET", overlap, reading.missing)

    centre, width = (1e6 * first.number(key) if key in first else None for key in ("FREQ", "BW"))
    attrs = band(centre, width and width / sizes["channel"], sizes["channel"])
    if reading.sample_rate or "TSAMP" in first:
        attrs["sample_rate"] = rate = reading.sample_rate or 1e6 / first.number("TSAMP", positive=True)
        if start := _start_time(first, min(segment.start for segment in segments) / rate):
            attrs["start_time"] = start
    return Recording(source, ("time", *sizes), attrs, gaps)


def _type(header: Header) -> np.dtype[np.number]:
    if header.text("INSTRUMENT").upper() in _INTERLEAVING:
        raise header.wrong("INSTRUMENT", "whose packets dcgemm cannot read")
    header.choice("STATE", ("Analytic", "Nyquist"), header.text("STATE", "Analytic").capitalize())
    header.choice("ENCODING", ("TWOSCOMPLEMENT", "FLOAT"), header.text("ENCODING", "FLOAT").upper())
    big = header.choice("ENDIAN", ("LITTLE", "BIG"), header.text("ENDIAN", "LITTLE").upper()) == "BIG"
    return np.dtype("<>"[big] + _TYPES[header.choice("NBIT", _TYPES, header.integer("NBIT", least=-32))])


def _sizes(header: Header) -> dict[str, int]:
    """Give the axes after time, in their stored order."""
    sizes = {axis: header.integer(key, 1) for axis, key in _COUNTS.items()}
    if "ORDER" not in header:
        return sizes
    named = [_LETTERS.get(letter, letter) for letter in header.text("ORDER").upper()]
    order = [axis for axis in named if sizes.get(axis) != 1]
    if order[:1] != ["time"] or sorted(order[1:]) != sorted(axis for axis, n in sizes.items() if n > 1):
        raise header.wrong("ORDER", "a variant that dcgemm cannot read. It reads T followed by F, P and A")
    return {axis: sizes[axis] for axis in (*order[1:], *sizes)}


def _frames(file: InputFile, row: int) -> Iterator[tuple[Header, int, int]]:
    """Yield each header that has whole samples after it, with their offset and their bytes."""
    offset = 0
    while offset < file.size:
        if offset and file.size - offset < _USUAL_BYTES:
            warn_of_cut(file, file.size - offset)
            return
        header = parse_header(file, offset)
        if (left := file.size - (offset := offset + header.integer("HDR_SIZE"))) < 0:
            raise header.wrong("HDR_SIZE", f"but the file has only {file.size:,} bytes")
        stated = header.integer("FILE_SIZE", 0, least=0)
        # Some writers count the header too.
        nbytes = left if stated in (0, file.size) else min(stated, left)
        if nbytes < left and (nbytes % row or not _header_follows(file, offset + nbytes)):
            raise header.wrong("FILE_SIZE", f"but {left:,} bytes follow it, in samples of {row:,}")
        if nbytes % row or file.size != stated > left:
            warnings.warn(
                f"{file.path} is cut off after {nbytes // row:,} whole samples, which are read", stacklevel=1
            )
        if nbytes >= row:
            yield header, offset, nbytes
        offset += nbytes


def _header_follows(file: InputFile, offset: int) -> bool:
    """Say whether a header begins at this offset, even one that is cut off."""
    head = file.head(_USUAL_BYTES, offset)
    return is_dada(head) or head[:6] == file.head(6)[: len(head)]


def _start_time(header: Header, seconds: float) -> str | None:
    if "UTC_START" in header:
        seconds += header.number("PICOSECONDS", 0) * 1e-12
        return header.time("UTC_START", re.sub(r"^(.{10})-", r"\1T", header.text("UTC_START")), seconds)
    if "MJD_START" not in header:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(\.\d*)?", header.text("MJD_START"))):
        raise header.wrong("MJD_START", "but a decimal number belongs there")
    midnight = header.time("MJD_START", "1970-01-01", (int(match[1]) - MJD_ZERO) * 86400)
    return header.time("MJD_START", midnight, float(f"0{match[2] or ''}") * 86400 + seconds)
