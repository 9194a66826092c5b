"""Operands that are read where they lie, beside the same from Zarr and beside their own libraries."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import baseband.dada
import baseband.guppi
import dask.array as da
import h5py
import numpy as np
import xarray
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import dcgemm
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.jobs.instruments import stored_voltages
from dcgemm.workflows import correlate

_ANTENNAS = _CHANNELS = 64
_INTEGRATIONS = 16


def recordings(bench: Bench) -> None:
    """2 GiB of int8. baseband knows no antennas, so to it they are channels."""
    length, folder, out = max(16384 // bench.shrink**2, 4), bench.folder / "b", str(bench.folder / "out")
    array = stored_voltages(bench, (_INTEGRATIONS * length, _ANTENNAS, _CHANNELS), length // 4)
    _write_recordings(array, folder, length)
    inputs = {
        "Zarr": array,
        "raw": dcgemm.raw(folder / "x.bin", "int8", array.shape),
        "DADA": folder / "x.dada",
        "GUPPI": folder / "x.raw",
    }
    reports = {}

    def ours(name: str) -> Any:
        outcome = correlate.run(inputs[name], out, integrate=length, memory="512MiB", progress=False)
        reports[name] = outcome.reports["vis"]
        return outcome["vis"]

    contenders = {name: partial(ours, name) for name in inputs}
    contenders |= {
        f"baseband: {name}": partial(_by_baseband, inputs[name], length) for name in ("DADA", "GUPPI")
    }
    last = array[-length:, :, -1] @ np.array([1, 1j])
    expected = last.T @ last.conj() / length
    seconds = bench.race(contenders, lambda vis: np.testing.assert_allclose(vis[-1, -1], expected, atol=0.1))
    heading("input", "seconds", "× Zarr's speed", "read ÷ input", "baseband, s", "× baseband")
    for name in inputs:
        peer = (
            [seconds[key], seconds[key] / seconds[name]]
            if (key := f"baseband: {name}") in seconds
            else ["", ""]
        )
        row(
            name,
            seconds[name],
            seconds["Zarr"] / seconds[name],
            reports[name].bytes_read / array.nbytes,
            *peer,
        )


def _write_recordings(array: Any, folder: Path, length: int) -> None:
    folder.mkdir(exist_ok=True)
    # baseband reads a frame whole, so each is short.
    block, inputs = length // 4, _ANTENNAS * _CHANNELS
    nbytes = 2 * block * inputs
    dada = {"HEADER": "DADA", "HDR_VERSION": 1.0, "DADA_VERSION": 1.0, "HDR_SIZE": 4096, "FILE_SIZE": nbytes}
    dada |= {
        "NBIT": 8,
        "NDIM": 2,
        "NPOL": 1,
        "NANT": _ANTENNAS,
        "NCHAN": _CHANNELS,
        "TSAMP": 1,
        "MJD_START": "60000.0",
    }
    guppi = {
        "BACKEND": "GUPPI",
        "BLOCSIZE": nbytes,
        "OBSNCHAN": inputs,
        "NANTS": _ANTENNAS,
        "NPOL": 1,
        "NBITS": 8,
    }
    guppi |= {
        "PKTFMT": "1SFA",
        "PKTSIZE": nbytes,
        "OVERLAP": 0,
        "TBIN": 1e-6,
        "STT_IMJD": 60000,
        "STT_SMJD": 0,
        "STT_OFFS": 0,
    }
    names = "x.bin", "x.dada", "x.raw", "x.dada.baseband", "x.raw.baseband"
    files = [(folder / name).open("wb") for name in names]
    for number, start in enumerate(range(0, array.shape[0], block)):
        values = array[start : start + block]
        files[0].write(values)
        for file, changes in (files[1], {}), (files[3], {"NPOL": _ANTENNAS, "NANT": 1}):
            fields = dada | changes | {"OBS_OFFSET": number * nbytes}
            file.write("".join(f"{key} {x}\n" for key, x in fields.items()).encode().ljust(4096, b"\0"))
            file.write(values)
        turned = np.ascontiguousarray(values.view("u2").transpose(1, 2, 0, 3))
        for file, changes in (files[2], {}), (files[4], {"NPOL": 2}):
            cards = (f"{key:<8}= {x!r:<70}" for key, x in (guppi | changes | {"PKTIDX": number}).items())
            file.write(("".join(cards) + "END".ljust(80)).encode())
            file.write(turned)
    for file in files:
        file.close()


def _by_baseband(path: Path, length: int) -> Any:
    """Each core reads its own integrations, a frame at a time."""
    module = baseband.dada if path.suffix == ".dada" else baseband.guppi

    def integration(number: int) -> Any:
        with module.open(f"{path}.baseband", "rs", verify=False) as stream:
            stream.seek(number * length)
            frames = (stream.read(length // 4).reshape(-1, _ANTENNAS, _CHANNELS) for _ in range(4))
            rows = (np.ascontiguousarray(x.transpose(2, 0, 1)) for x in frames)
            return sum(x.mT @ x.conj() for x in rows) / length

    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return np.stack(list(pool.map(integration, range(_INTEGRATIONS))))


def _matrix(bench: Bench) -> tuple[Any, tuple[int, int]]:
    """1 GiB, rounded as an instrument's values are, so that it compresses."""
    rows, columns = 512 // bench.shrink, 262144 // bench.shrink
    return np.round(20 * noise((rows, columns), "complex64")), (rows, columns // 256)


def _check(values: Any, result: Any) -> None:
    expected = values[-2:].astype(complex) @ values[-2:].conj().T
    np.testing.assert_allclose(result[-2:, -2:], expected, atol=1e-5 * abs(expected).max())


def hdf5(bench: Bench) -> None:
    (values, chunks), out = _matrix(bench), str(bench.folder / "out")
    (path := bench.folder / "a/x.h5").parent.mkdir()
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression="gzip", compression_opts=1)

    def peer(together: int) -> Any:
        with h5py.File(path) as file, threadpool_limits(1):
            a = da.from_array(file["x"], (chunks[0], together * chunks[1]))
            return (a @ a.conj().T).compute(scheduler="threads")

    contenders = {f"dask.array, {n} chunks a block": partial(peer, n) for n in (1, 8)}
    contenders["dcgemm"] = lambda: dcgemm.herk(path / "x", out, memory="512MiB", progress=False).array
    _table(bench.race(contenders, partial(_check, values)), "dcgemm")


def lazily_opened(bench: Bench) -> None:
    (values, chunks), path = _matrix(bench), bench.folder / "a"
    dataset = xarray.Dataset({"x": (("antenna", "time"), values)})
    dataset.to_zarr(path, encoding={"x": {"chunks": chunks}}, consolidated=False)

    def ours(given: Any) -> Any:
        return dcgemm.herk(given(), str(bench.folder / "out"), memory="512MiB", progress=False).array

    contenders = {
        "its path": partial(ours, lambda: path / "x"),
        "open_zarr": partial(ours, lambda: xarray.open_zarr(path, consolidated=False)["x"]),
    }
    _table(bench.race(contenders, partial(_check, values)), "open_zarr")


def _table(seconds: dict[str, float], ours: str) -> None:
    heading("herk of 512 × 262144", "seconds", f"{ours} is faster by")
    for name, taken in seconds.items():
        row(name, taken, taken / seconds[ours])


def many(bench: Bench) -> None:
    """From the pattern to the plan."""
    count, folder = 10_000 // bench.shrink, bench.folder
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(bytes(4096))
        header = f"HDR_SIZE 4096\nNBIT 8\nNDIM 2\nNCHAN 16\nOBS_OFFSET {4096 * number}\n"
        (folder / f"{number}.dada").write_bytes(header.encode().ljust(8192, b"\0"))
        np.save(folder / f"{number}.npy", np.zeros((64, 16), "f4"))
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = np.zeros((64, 16), "f4")
    heading(f"{count:,} files", "seconds to a plan")
    for name, opened in {
        "raw": lambda: dcgemm.raw(folder / "*.bin", "f4", (-1, 16)),
        "DADA": lambda: dcgemm.recording(folder / "*.dada"),
        "npy": lambda: dcgemm.concatenate(folder / "*.npy"),
        "HDF5": lambda: dcgemm.concatenate(folder / "*.h5/x"),
    }.items():
        start = time.perf_counter()
        dcgemm.herk(opened(), str(folder / "out"), op="C", dry_run=True)
        row(name, time.perf_counter() - start)
