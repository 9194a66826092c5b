"""Writes recordings byte by byte, for the variants and faults that no oracle writes."""

import json

import numpy as np

import dcgemm


def integers(shape, seed=0, most=127):
    parts = np.random.default_rng(seed).integers(-most - 1, most + 1, (2, *shape))
    return (parts[0] + 1j * parts[1]).astype("complex64")


def as_bytes(values, dtype="i1"):
    parts = np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
    return parts.astype(dtype).tobytes()


def dada(path, values, dtype="i1", **fields):
    """`values` are (time, polarisation, channel), unless `fields` say otherwise. None leaves a field out."""
    data = as_bytes(values, dtype)
    usual = {"HEADER": "DADA", "HDR_SIZE": 4096, "NBIT": 8 * np.dtype(dtype).itemsize, "FILE_SIZE": len(data)}
    usual |= {"NDIM": 1 + (values.dtype.kind == "c"), "NPOL": values.shape[1], "NCHAN": values.shape[2]}
    usual |= {"TSAMP": 0.5, "FREQ": 1400, "BW": 2 * values.shape[2], "UTC_START": "2024-03-01-12:00:00"}
    text = "".join(f"{key} {value}\n" for key, value in (usual | fields).items() if value is not None)
    path.write_bytes(text.encode().ljust(4096, b"\0") + data)
    return path


def guppi_block(data, **fields):
    cards = (
        f"{key:<8}= {value!r:<70}"
        for key, value in ({"BLOCSIZE": len(data)} | fields).items()
        if value is not None
    )
    header = ("".join(cards) + "END".ljust(80)).encode()
    if fields.get("DIRECTIO"):
        return header + bytes(-len(header) % 512) + data + bytes(-len(data) % 512)
    return header + data


def guppi_blocks(values, length, encode=as_bytes, **fields):
    """`values` are (time, polarisation, channel), with the channels of one antenna after another."""
    overlap, (times, polarisations, channels) = fields.get("OVERLAP", 0), values.shape
    usual = {"OBSNCHAN": channels, "NPOL": 2 * polarisations, "NBITS": 8, "TBIN": 1e-6, "OBSFREQ": 1400.0}
    usual |= {
        "OBSBW": -1.0 * channels / fields.get("NANTS", 1),
        "PIPERBLK": 16,
        "STT_IMJD": 60370,
        "STT_SMJD": 43200,
    }
    return [
        guppi_block(
            encode(values[at : at + length].transpose(2, 0, 1)), **(usual | {"PKTIDX": 16 * number} | fields)
        )
        for number, at in enumerate(range(0, times - overlap, length - overlap))
    ]


def guppi(path, values, length, **fields):
    path.write_bytes(b"".join(guppi_blocks(values, length, **fields)))
    return path


def sigmf(path, data, datatype, captures=(), **fields):
    """`data` is (time, channel) as it is stored, or bytes."""
    fields = {"datatype": datatype, "num_channels": 1 if isinstance(data, bytes) else data.shape[1]} | fields
    own, *others = ({f"core:{key}": value for key, value in table.items()} for table in (fields, *captures))
    path.with_suffix(".sigmf-data").write_bytes(data if isinstance(data, bytes) else data.tobytes())
    (meta := path.with_suffix(".sigmf-meta")).write_text(json.dumps({"global": own, "captures": others}))
    return meta


def vdif_frames(codes, length, per_second=1000, first=0):
    """Give the bytes of each frame. `codes` are (time, thread, channel), real and of 8 bits."""
    _, threads, channels = codes.shape
    payloads = codes.reshape(-1, length, threads, channels).swapaxes(1, 2).reshape(-1, length * channels)
    ticks, thread = np.divmod(np.arange(len(payloads)), threads)
    words = np.zeros((len(payloads), 8), "<u4")
    words[:, 0], words[:, 1] = np.divmod(first + ticks, per_second)
    words[:, 1] |= 48 << 24  # 2024
    words[:, 2] = (channels.bit_length() - 1) << 24 | (32 + payloads.shape[1]) // 8
    words[:, 3] = 7 << 26 | thread << 16
    return np.hstack([words.view("u1"), payloads])


def read(files, *axes, **options):
    view = dcgemm.recording(files, **options)
    return np.asarray(view.transpose(*(axis for axis in axes if axis in view.dims)) if axes else view)
