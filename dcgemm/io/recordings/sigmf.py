"""SigMF recordings: JSON metadata beside a file of samples, or both in a tar archive."""

import json
import os
import re
import tarfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.errors import InputValueError
from dcgemm.io import sampling
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.files import InputFile
from dcgemm.io.formats.raw import warn_of_cut
from dcgemm.io.recordings.header import Header
from dcgemm.io.recordings.timeline import Reading, Recording, Segment, in_time, no_whole_frame
from dcgemm.io.source import Source
from dcgemm.io.views.decoded import shifted
from dcgemm.io.views.samples import Pairs

META, DATA, ARCHIVE = ".sigmf-meta", ".sigmf-data", ".sigmf"

_MOST_METADATA_BYTES = 64 << 20  # annotations make it longer than other headers
_DATATYPE = re.compile(r"([cr])(?:([iu])(8)(?:_[lb]e)?|([iuf])(16|32|64)_([lb])e)")
_CONSTANT = "core:datatype", "core:num_channels", "core:sample_rate"
_CLOCK_ERROR = 1e-3  # seconds by which a capture's time may differ from its count of samples


@dataclass(frozen=True)
class _Dataset:
    header: Header
    captures: list[Header]
    file: InputFile
    span: range  # of its bytes


def parse_metadata(file: InputFile, span: range) -> tuple[Header, list[Header]]:
    """Give the global fields, and those of each capture."""
    if len(span) > _MOST_METADATA_BYTES:
        raise InputValueError(f"{file} has SigMF metadata past the limit of {_MOST_METADATA_BYTES:,} bytes")
    try:
        document = json.loads(file.head(len(span), span.start))
        tables = [dict(table.items()) for table in (document["global"], *(document.get("captures") or [{}]))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputValueError(
            f"{file} is not SigMF's JSON, with global and captures: {error!r:.120}"
        ) from None
    header, *captures = (Header(file, "SigMF", table) for table in tables)
    return header, captures


def _dataset(file: InputFile) -> _Dataset:
    if file.path.endswith(ARCHIVE):
        return _archived(file)
    meta = InputFile.at(file.name, file.path.removesuffix(DATA).removesuffix(META) + META)
    header, captures = parse_metadata(meta, range(meta.size))
    data = InputFile.at(file.name, _data_path(header, meta.path))
    return _Dataset(header, captures, data, range(data.size))


def _archived(file: InputFile) -> _Dataset:
    try:
        with tarfile.open(file.path, "r:") as archive:
            spans = {
                member.name: range(member.offset_data, member.offset_data + member.size)
                for member in archive
                if member.isfile()
                and not member.issparse()
                and not os.path.basename(member.name).startswith("._")
            }
    except tarfile.TarError as error:
        raise InputValueError(f"{file} is not a whole, uncompressed SigMF archive: {error}") from None
    if len(names := [name for name in spans if name.endswith(META)]) != 1:
        raise InputValueError(
            f"{file} holds {len(names)} SigMF recordings {names!r:.200}. Unpack it, and name one"
        )
    header, captures = parse_metadata(file, spans[names[0]])
    if (data := _data_path(header, names[0])) not in spans:
        raise InputValueError(f"{file} does not hold {data!r}, or holds it as a sparse file. Unpack it")
    return _Dataset(header, captures, file, spans[data])


def _data_path(header: Header, meta: str) -> str:
    if header.fields.get("core:metadata_only"):
        raise header.wrong("core:metadata_only", "so it has no samples")
    if not (name := header.text("core:dataset")):
        return meta.removesuffix(META) + DATA
    if name != os.path.basename(name) or "\0" in name:
        raise header.wrong("core:dataset", "but the name of a file beside it belongs there")
    return os.path.join(os.path.dirname(meta), name)


def open_sigmf(files: Sequence[InputFile], reading: Reading) -> Recording:
    # A pattern may match both files of a recording.
    datasets = list({dataset.file: dataset for dataset in map(_dataset, files)}.values())
    first, segments, end = datasets[0].header, list[Segment](), 0
    for dataset in datasets:
        first.require_same(dataset.header, _CONSTANT)
        origin = None
        for capture, source in _captures(dataset):
            if "core:global_index" in capture:  # which counts the samples that were lost too
                origin = end - capture.integer("core:global_index", least=0) if origin is None else origin
                end = origin + capture.integer("core:global_index", least=0)
            elif not segments and not capture.integer("core:sample_start", 0, least=0):
                origin = 0
            segments.append(Segment(capture, end, source))
            end += source.layout.shape[0]
    if not segments:
        raise no_whole_frame(datasets[0].file, "SigMF")
    source, gaps = in_time(segments, 0, "core:global_index", 0, reading.missing)
    rate = reading.sample_rate or first.number("core:sample_rate", 0, positive=True)
    attrs = {
        "sample_rate": rate,
        "frequency": _frequency(segments),
        "start_time": _start_time(segments, rate),
    }
    known = {key: value for key, value in attrs.items() if value or (value == 0 and key == "frequency")}
    others = [file for dataset in datasets for file in (dataset.header.file, dataset.file)]
    return Recording(source, ("time", "channel"), known, gaps, others)


def _captures(dataset: _Dataset) -> Iterator[tuple[Header, Source]]:
    header, span = dataset.header, dataset.span
    if not (match := _DATATYPE.fullmatch(header.text("core:datatype"))):
        raise header.wrong("core:datatype", "but a type such as ci8 or cf32_le belongs there")
    kind, bits = match[2] or match[4], int(match[3] or match[5])
    dtype, parts = np.dtype(f"{'>' if match[6] == 'b' else '<'}{kind}{bits // 8}"), (2,) * (match[1] == "c")
    channels = header.integer("core:num_channels", 1)
    row = channels * dtype.itemsize * (2 if parts else 1)

    captures = dataset.captures
    starts = [capture.integer("core:sample_start", 0, least=0) for capture in captures]
    first = offset if starts[0] >= (offset := header.integer("core:offset", 0, least=0)) else 0
    if starts[0] > first:
        captures, starts = [Header(header.file, header.format, {}), *captures], [first, *starts]
    at, end = span.start, span.stop - header.integer("core:trailing_bytes", 0, least=0)
    for number, capture in enumerate(captures):
        if (at := at + capture.integer("core:header_bytes", 0, least=0)) > end:
            raise capture.error(
                f"has core:header_bytes or core:trailing_bytes past the end of {dataset.file.path}"
            )
        count, left = divmod(end - at, row)
        if number + 1 < len(captures):
            if not 0 <= (stated := starts[number + 1] - starts[number]) <= count:
                raise captures[number + 1].wrong(
                    "core:sample_start", "which is out of order or past the samples"
                )
            count = stated
        elif left:
            warn_of_cut(dataset.file, left)
        stored: Source = FileSource(dataset.file, dtype, (count, channels, *parts), at)
        stored = shifted(stored, 1 << bits - 1) if kind == "u" else stored
        if count:
            yield capture, Pairs(stored) if parts else stored
        at += count * row


def _frequency(segments: Sequence[Segment]) -> float | None:
    found = {x.header.number("core:frequency") for x in segments if "core:frequency" in x.header}
    if len(found) > 1:
        _warn_of_jump(segments, "core:frequency", "frequency")
    return found.pop() if len(found) == 1 else None


def _start_time(segments: Sequence[Segment], rate: float) -> str | None:
    found = [
        x.header.time("core:datetime", x.header.text("core:datetime"), x.start and -x.start / rate)
        for x in segments
        if "core:datetime" in x.header and (rate or not x.start)
    ]
    if all(abs(sampling.seconds_between(found[0], other)) <= _CLOCK_ERROR for other in found):
        return found[0] if found else None
    _warn_of_jump(segments, "core:datetime", "start_time")
    return None


def _warn_of_jump(segments: Sequence[Segment], key: str, attribute: str) -> None:
    warnings.warn(
        f"the captures of {segments[0].header.file.path} jump in {key}, so the recording has no one "
        f"{attribute}",
        stacklevel=1,
    )
