"""GUPPI RAW files: blocks of (antenna, channel, time, polarisation), each after a header of 80-byte cards."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dcgemm.core.arrays import BYTE
from dcgemm.core.region import round_up
from dcgemm.core.samples import nibble_type
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.raw import warn_of_cut
from dcgemm.io.recordings.header import MJD_ZERO, MOST_HEADER_BYTES, Header, band
from dcgemm.io.recordings.timeline import Reading, Recording, Segment, in_time, no_whole_frame
from dcgemm.io.source import Source
from dcgemm.io.views.samples import Nibbles, Pairs, Unpacked
from dcgemm.io.views.slicing import Split

_CARD, _SECTOR = 80, 512
_TWO_BITS = 3.335875, 1.0, -1.0, -3.335875  # as Breakthrough Listen requantises (arXiv:1906.07391)
_CONSTANT = (
    "BLOCSIZE NBITS NPOL OBSNCHAN NANTS OVERLAP PKTFMT TBIN OBSFREQ OBSBW CHAN_BW STT_IMJD STT_SMJD SYNCTIME"
)
_TEXT = re.compile(rb"[ -~]*")


def is_guppi(head: bytes) -> bool:
    return bool(re.match(rb"(?!SIMPLE  =)[A-Z_][ -~]{7}=[ -~]{71}[ -~]{8}=", head))


def parse_header(file: InputFile, offset: int) -> tuple[Header, int] | None:
    """Give a header and the offset of its block, or None if the file ends within it."""
    fields: dict[str, str] = {}
    header, data = Header(file, "GUPPI", fields, offset), b""
    for at in range(0, MOST_HEADER_BYTES, _CARD):
        if at == len(data):
            data += file.head(128 * _CARD, offset + at)
        if len(card := data[at : at + _CARD]) < _CARD:
            return None
        if card.rstrip(b" \0") == b"END":
            padded = header.integer("DIRECTIO", 0, least=0)
            return header, offset + round_up(at + _CARD, _SECTOR if padded else 1)
        if not _TEXT.fullmatch(card[:9]):
            raise header.error(
                f"is damaged: its card {at // _CARD + 1} is not text, and no END came before it"
            )
        if card[8:9] == b"=":
            value = card[9:].decode("latin-1").strip(" \0")
            value = value[1:].partition("'")[0] if value.startswith("'") else value.partition("/")[0]
            fields[card[:8].decode().strip()] = value.strip()
    raise header.error(f"has no END within the limit of {MOST_HEADER_BYTES:,} bytes")


def _blocks(file: InputFile) -> Iterator[tuple[Header, int]]:
    offset = 0
    while offset < file.size:
        found = parse_header(file, offset)
        if not found or found[1] + (size := found[0].integer("BLOCSIZE")) > file.size:
            warn_of_cut(file, file.size - offset)
            return
        yield found
        offset = found[1] + size
        # Not every writer pads the samples as well as the header.
        if found[0].integer("DIRECTIO", 0, least=0) and not is_guppi(file.head(2 * _CARD, offset)):
            offset = found[1] + round_up(size, _SECTOR)


@dataclass(frozen=True)
class _Block:
    """How each block stores its samples."""

    sizes: dict[str, int]  # in the stored order
    bits: int
    parts: int
    levels: tuple[float, ...] | None

    @classmethod
    def of(cls, header: Header, reading: Reading) -> "_Block":
        bits = header.choice("NBITS", (2, 4, 8, 16), header.integer("NBITS", 8))
        header.choice("OBS_MODE", ("RAW",), header.text("OBS_MODE", "RAW").upper().replace("VOLTAGE", "RAW"))
        antennas, inputs = header.integer("NANTS", 1), header.integer("OBSNCHAN")
        if inputs % antennas:
            raise header.wrong("NANTS", f"which does not divide its OBSNCHAN {inputs}")
        # A lone channel that is sampled at twice its width is real.
        is_real = inputs == 1 and math.isclose(
            abs(header.number("OBSBW", 0)) * header.number("TBIN", 0), 0.5e-6
        )
        polarisations = reading.polarisations or (
            header.integer("NPOL") if is_real else _polarisations(header)
        )
        times, left = divmod(8 * header.integer("BLOCSIZE"), inputs * polarisations * (2 - is_real) * bits)
        if left:
            raise header.wrong(
                "BLOCSIZE", "which OBSNCHAN, NPOL and NBITS do not make a whole number of samples"
            )
        if bits < 8 and (is_real or polarisations * bits % 4):
            raise header.wrong("NBITS", "with samples of less than a byte: a variant that dcgemm cannot read")
        if header.integer("OVERLAP", 0, least=0) >= times:
            raise header.wrong("OVERLAP", f"but a block has only {times:,} samples")
        sizes = {"antenna": antennas, "channel": inputs // antennas, "time": times}
        if header.text("PKTFMT") == "SIMPLE":
            sizes = {"time": times} | sizes
        levels = reading.levels or (_TWO_BITS if bits == 2 else None)
        if levels and (bits > 4 or len(levels) != 1 << bits):
            raise header.wrong("NBITS", f"for which {len(levels)} levels cannot be given")
        return cls(sizes | {"polarisation": polarisations}, bits, 2 - is_real, levels)

    def source(self, file: InputFile, offset: int) -> Source:
        stored_as = partial(FileSource, file, offset=offset, abreast=next(iter(self.sizes)) == "antenna")
        *outer, polarisations = shape = tuple(self.sizes.values())
        if self.levels:
            codes = stored_as(BYTE, (*outer, polarisations * self.bits // 4))
            return Pairs(Split(Unpacked(codes, self.levels, high_first=True), len(outer), 2))
        if self.bits == 4:
            return Nibbles(stored_as(BYTE, shape), nibble_type("ri", 0))
        stored = stored_as(np.dtype(f"<i{self.bits // 8}"), (*shape, *[2] * (self.parts - 1)))
        return Pairs(stored) if self.parts == 2 else stored


def _polarisations(header: Header) -> int:
    """Read NPOL, in which the first writers counted real numbers, and those of arrays count feeds."""
    count = header.choice("NPOL", (1, 2, 4), header.integer("NPOL"))
    if count != 2 or "NANTS" in header or header.text("NRCVR") == "2":
        return min(count, 2)
    warnings.warn(
        f"{header.file.path} has NPOL 2, which is read as the two parts of one polarisation. Some writers "
        "mean two polarisations: say which with dcgemm.recording(..., polarisations=)",
        stacklevel=1,
    )
    return 1


def open_guppi(files: Sequence[InputFile], reading: Reading) -> Recording:
    blocks: list[tuple[Header, int]] = []
    for header, offset in itertools.chain.from_iterable(map(_blocks, files)):
        if blocks:
            blocks[0][0].require_same(header, _CONSTANT.split())
            header = replace(header, fields={key: x for key, x in header.fields.items() if key == "PKTIDX"})
        blocks.append((header, offset))
    if not blocks:
        raise no_whole_frame(files[0], "GUPPI")
    first = blocks[0][0]
    block, overlap = _Block.of(first, reading), first.integer("OVERLAP", 0, least=0)
    advance = block.sizes["time"] - overlap
    numbers, origin = _numbers([header for header, _ in blocks], advance / block.sizes["time"])
    segments = [
        Segment(header, number * advance, block.source(header.file, offset))
        for (header, offset), number in zip(blocks, numbers, strict=True)
    ]
    source, gaps = in_time(segments, list(block.sizes).index("time"), "PKTIDX", overlap, reading.missing)
    attrs = _attributes(first, block.sizes["channel"], origin and origin * advance, reading)
    return Recording(source, tuple(block.sizes), attrs, gaps)


def _numbers(headers: Sequence[Header], new_share: float) -> tuple[Sequence[int], float | None]:
    """Count each block from the earliest, and that one from packet 0 if the size of a packet is known."""
    first = headers[0]
    packets = [header.integer("PKTIDX", None if "PKTIDX" in first else 0, least=0) for header in headers]
    least, step = min(packets), first.integer("PIPERBLK", 0, least=0)
    if not step and "PKTSIZE" in first:
        step = round(first.integer("BLOCSIZE") * new_share) // first.integer("PKTSIZE")
    if max(packets) == least and len({header.file for header in headers}) < len(headers):
        return range(len(headers)), least and None  # its writer does not count
    step = step or math.gcd(*(packet - least for packet in packets))
    for header, packet in zip(headers, packets, strict=True):
        if (packet - least) % (step or 1):
            raise header.wrong("PKTIDX", f"which is not {least} plus whole blocks of {step} packets")
    return [(packet - least) // (step or 1) for packet in packets], least / step if step else least and None


def _attributes(header: Header, channels: int, origin: float | None, reading: Reading) -> dict[str, Any]:
    """`origin` counts the samples from packet 0 to the first."""
    width = 1e6 * (header.number("CHAN_BW", 0) or header.number("OBSBW", 0) / channels)
    attrs = band(1e6 * header.number("OBSFREQ") if "OBSFREQ" in header else None, width, channels)
    if feeds := {"LIN": "linear", "CIRC": "circular"}.get(header.text("FD_POLN")):
        attrs["feeds"] = feeds
    if not reading.sample_rate and "TBIN" not in header:
        return attrs
    attrs["sample_rate"] = rate = reading.sample_rate or 1 / header.number("TBIN", positive=True)
    if origin is not None and "SYNCTIME" in header:
        synchronised = header.time("SYNCTIME", "1970-01-01", header.number("SYNCTIME"))
        attrs["start_time"] = header.time("PKTIDX", synchronised, origin / rate)
    elif origin is not None and "STT_IMJD" in header:
        midnight = header.time("STT_IMJD", "1970-01-01", (header.number("STT_IMJD") - MJD_ZERO) * 86400)
        seconds = header.number("STT_SMJD", 0) + header.number("STT_OFFS", 0)
        attrs["start_time"] = header.time("PKTIDX", midnight, seconds + origin / rate)
    return attrs
