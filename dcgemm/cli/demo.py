"""`dcgemm demo`: the main job, on matrices made for the purpose."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from dask.utils import format_bytes

from dcgemm.api.convert import RawFormat, convert
from dcgemm.api.gemm import gemm
from dcgemm.cli.printing import show
from dcgemm.core.arrays import Array
from dcgemm.core.options import Options
from dcgemm.errors import ComputeError
from dcgemm.io.storage.deletion import delete_file

_STRIP = 512  # rows
_TOLERANCE = 1e-5  # float32 rounding gives about 3e-7


def run(size: int, as_json: bool, **given: Any) -> None:
    def say(line: str) -> None:
        if not as_json:
            print(line)

    options = Options.parse(given)
    matrix_bytes = size * size * 8
    memory = options.memory or max(matrix_bytes, 32 << 20)
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="dcgemm-demo-") as temporary:
        folder = Path(temporary)
        say(f"Writing two {size} x {size} complex64 matrices to Zarr, {format_bytes(matrix_bytes)} each")
        a, b = (_noise(folder / name, size, random) for name in "ab")
        say("Loading the kernels (the first time, they are compiled)")
        gemm(a[:1, :1], b[:1, :1], threads=options.threads)
        say(f"Multiplying them in {format_bytes(memory)} of memory")
        result = gemm(
            a, b, folder / "c.zarr", memory=memory, threads=options.threads, progress=options.progress
        )
        assert result.report
        say(f"Done in {result.report}")

        probe = random.standard_normal(size) + 1j * random.standard_normal(size)
        expected = _apply(a, _apply(b, probe))
        error = float(np.linalg.norm(_apply(result.array, probe) - expected) / np.linalg.norm(expected))
    if not error < _TOLERANCE:
        raise ComputeError(f"the result is wrong: C x differs from A (B x) by {error:.1e}")
    verdict = f"Checked: for a random x, C x equals A (B x) in double precision to {error:.1e}"
    show(as_json, result.report.to_dict() | {"error": error}, verdict)


def _noise(path: Path, size: int, random: np.random.Generator) -> Any:
    with path.open("wb") as file:
        for rows in _strips(size):
            random.standard_normal((len(range(size)[rows]), 2 * size), np.float32).tofile(file)
    array = convert(str(path), f"{path}.zarr", RawFormat("complex64", (size, size)), progress=False).array
    delete_file(path)
    return array


def _apply(matrix: Any, vector: Array) -> Array:
    return np.concatenate([matrix[rows].astype(np.complex128) @ vector for rows in _strips(len(vector))])


def _strips(size: int) -> Iterator[slice]:
    return (slice(start, start + _STRIP) for start in range(0, size, _STRIP))
