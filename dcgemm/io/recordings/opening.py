"""Tells the format of a recording, and makes an operand of it."""

from collections.abc import Sequence
from dataclasses import replace

from dcgemm.core.limits import check_shape
from dcgemm.errors import InputValueError
from dcgemm.io.formats.files import InputFile
from dcgemm.io.labels import AxisLabel
from dcgemm.io.operand import Operand
from dcgemm.io.recordings import dada, guppi, sigmf, vdif
from dcgemm.io.recordings.timeline import Reading
from dcgemm.io.views.elementwise import as_numbers

_OPENERS = {
    "SigMF": sigmf.open_sigmf,
    "DADA": dada.open_dada,
    "GUPPI RAW": guppi.open_guppi,
    "VDIF": vdif.open_vdif,
}
_SUFFIXES = {
    "SigMF": (sigmf.META, sigmf.DATA, sigmf.ARCHIVE),
    "DADA": (".dada",),
    "VDIF": (".vdif", ".vdf"),
    "a compressed SigMF archive": (".sigmf.gz", ".sigmf.xz", ".sigmf.zip"),
    "a SigMF collection": (".sigmf-collection",),
    "Mark 4": (".m4",),
    "Mark 5B": (".m5b",),
}
_TAKEN = {"levels": ("VDIF", "GUPPI RAW"), "polarisations": ("GUPPI RAW",)}


def format_of(file: InputFile) -> str | None:
    for format, suffixes in _SUFFIXES.items():
        if file.path.lower().endswith(suffixes):
            return format
    head = file.head(4096)
    return "GUPPI RAW" if guppi.is_guppi(head) else "DADA" if dada.is_dada(head) else None


def open_recording(files: Sequence[InputFile], reading: Reading) -> Operand:
    first, format = files[0], format_of(files[0])
    if format is None:  # VDIF has no mark by which to know it
        try:
            vdif.parse_header(first)
        except InputValueError:
            raise InputValueError(
                f"{first} has no header of {', '.join(_OPENERS)}, or a damaged one. For raw binary, use "
                "dcgemm.raw"
            ) from None
    if (name := format or "VDIF") not in _OPENERS:
        raise InputValueError(f"{first} is {name}, which dcgemm cannot read. It reads {', '.join(_OPENERS)}")
    for file in files[1:]:
        if format_of(file) != format:
            raise InputValueError(f"{file} is not in the format of {first.path}, which is {name}")
    for keyword, formats in _TAKEN.items():
        if getattr(reading, keyword) and name not in formats:
            raise InputValueError(f"{first} is {name}, but {keyword} concerns {' and '.join(formats)}")

    recording = _OPENERS[name](files, reading)
    source, dims = recording.ordered()
    check_shape(str(first), source.layout.shape)
    attrs = dict(recording.attrs)
    if recording.gaps:
        attrs["frame_axes"] = [axis for axis in dims if axis not in ("time", "thread")]
    others = dict.fromkeys(file.path for file in (*files, *recording.other_files) if file != first)
    return replace(
        Operand.of(first.name, as_numbers(source), first.path),
        stored_labels=tuple(map(AxisLabel, dims)),
        other_places=tuple(others),
        attrs=attrs,
        format=name,
    )
