"""Samples as instruments store them, and reductions, Zarr to Zarr."""

import math
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.fft
import zarr
from dask.system import CPU_COUNT
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import threadpool_limits

import dcgemm
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.peers import store
from dcgemm.workflows import correlate

TIME_CHUNK = 1024  # 8 MiB


def correlation(bench: Bench) -> None:
    voltages, length = _voltages(bench)
    view = dcgemm.samples(voltages, "pairs").split(0, length).transpose(0, 3, 2, 1)
    _, antennas, channels, _ = voltages.shape

    def matmul() -> Any:
        x = _complex(voltages, length).reshape(-1, length, antennas, channels).transpose(0, 3, 2, 1)
        return x @ x.conj().swapaxes(-1, -2)

    def tuned() -> Any:
        def one(pairs: Any) -> Any:
            # Transposed while each sample is one 16-bit word, which is the quickest that NumPy can.
            words = np.ascontiguousarray(pairs.view(np.int16)[..., 0].transpose(2, 0, 1))
            result = np.empty((1, channels, antennas, antennas), np.complex64)
            for channel, some in enumerate(words):
                x = some.view(np.int8).astype(np.float32).view(np.complex64)
                np.matmul(x.T, x.conj(), out=result[0, channel])
            return result

        blocks = da.from_zarr(voltages, chunks=(length, antennas, channels, 2))
        return blocks.map_blocks(one, chunks=(1, channels, antennas, antennas), meta=np.empty((0,) * 4, "c8"))

    def natural() -> Any:
        def one(pairs: Any) -> Any:
            x = np.ascontiguousarray(pairs.astype(np.float32).view(np.complex64)[..., 0].transpose(2, 1, 0))
            return (x @ x.conj().mT)[np.newaxis]

        blocks = da.from_zarr(voltages, chunks=(length, antennas, channels, 2))
        return blocks.map_blocks(one, chunks=(1, channels, antennas, antennas), meta=np.empty((0,) * 4, "c8"))

    last = np.asarray(view[-1, -1], complex)
    peers = {"dask.array": matmul, "map_blocks": natural, "map_blocks, tuned": tuned}
    _race(bench, partial(dcgemm.herk, view), peers, (-1, -1), last @ last.conj().T, voltages.nbytes)


def beams(bench: Bench) -> None:
    voltages, length = _voltages(bench)
    view = dcgemm.samples(voltages, "pairs").transpose(2, 1, 0)
    weights = noise((view.shape[0], max(256 // bench.shrink, 1), view.shape[1]), "complex64")

    def matmul() -> Any:
        x = _complex(voltages, length, 4).transpose(2, 1, 0)
        formed = da.from_array(weights, chunks=-1) @ x
        return (formed.real**2 + formed.imag**2).reshape(*weights.shape[:2], -1, length).sum(-1)

    last = (abs(weights[-1] @ np.asarray(view[-1, :, -length:], complex)) ** 2).sum(-1)
    ours = partial(dcgemm.gemm, weights, view, reduce="power", integrate=length)
    _race(bench, ours, {"dask.array": matmul}, (-1, slice(None), -1), last, voltages.nbytes + weights.nbytes)


def quadform(bench: Bench) -> None:
    rng, count = np.random.default_rng(0), 4_000_000 // bench.shrink**2
    directions, positions = rng.uniform(-1, 1, (count, 3)), rng.uniform(-50, 50, (48, 3))
    r, wavelength = noise((48, 48), "complex64"), 4.4
    steering = dcgemm.steering(directions, positions, wavelength)

    def natural() -> Any:
        turns = da.from_array(directions, chunks=(1 << 15, 3), name=False) @ (positions.T / wavelength)
        a = da.exp(2j * np.pi * turns).astype(np.complex64)
        return ((a @ r) * a.conj()).sum(-1)

    def tuned() -> Any:
        turns = da.from_array(directions, chunks=(1 << 15, 3), name=False) @ (positions.T / wavelength)
        angles = (2 * np.pi * (turns - da.rint(turns))).astype(np.float32)
        a = da.cos(angles) + np.complex64(1j) * da.sin(angles)
        return ((a @ r) * a.conj()).sum(-1)

    a = np.exp(2j * np.pi * directions[-9:] @ positions.T / wavelength)
    peers = {"dask.array": natural, "dask.array, single-precision sines": tuned}
    expected = ((a @ r) * a.conj()).sum(-1)
    _race(bench, partial(dcgemm.quadform, steering, r), peers, slice(-9, None), expected, directions.nbytes)


def _race(
    bench: Bench,
    ours: Callable[..., dcgemm.Result],
    peers: dict[str, Callable[[], Any]],
    where: Any,
    expected: Any,
    input_bytes: int,
) -> None:
    def check(made: Any) -> None:
        found = getattr(made, "array", made)[where]
        np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())

    out = str(bench.folder / "out")
    ours = partial(ours, out=out, memory="512MiB", progress=False, device="cpu")
    first = ours()  # which also compiles the kernels
    written = first.report.bytes_written / first.array.nbytes
    shutil.rmtree(out)
    chosen = {name: peer for name, peer in peers.items() if not bench.only or name in bench.only}
    contenders = {name: lambda peer=peer: store(peer(), out) for name, peer in chosen.items()}
    seconds = bench.race(contenders | {"dcgemm": ours}, check)
    heading("", "seconds", "dcgemm is faster by")
    for name, taken in seconds.items():
        row(name, taken, taken / seconds["dcgemm"])
    print(f"\nread ÷ input: {first.report.bytes_read / input_bytes:.2f}; written ÷ result: {written:.2f}")


def _voltages(bench: Bench) -> tuple[Any, int]:
    """(time, antenna, channel, 2), and the samples in an integration."""
    length, chunk, side = (max(n // bench.shrink, 1) for n in (4096, TIME_CHUNK, 64))
    return stored_voltages(bench, (side * length, side, side), chunk), length


def stored_voltages(bench: Bench, shape: tuple[int, ...], chunk: int) -> Any:
    """Store noise as int8 pairs, in whole uncompressed chunks along the first axis."""
    sizes = {"shape": (*shape, 2), "chunks": (chunk, *shape[1:], 2)}
    array = zarr.create_array(bench.folder / "a", dtype="i1", compressors=None, overwrite=True, **sizes)

    def write(start: int) -> None:
        file = bench.folder.joinpath("a", "c", str(start // chunk), *"0" * len(shape))
        file.parent.mkdir(parents=True)
        np.random.default_rng(start).integers(-128, 128, array.chunks, np.int8).tofile(file)

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(write, range(0, shape[0], chunk)))
    os.sync()
    return array


def _complex(voltages: Any, length: int, channels: int = -1) -> Any:
    """In blocks of one integration, and of this many channels."""
    pairs = da.from_zarr(voltages, chunks=(length, *voltages.shape[1:])).rechunk({2: channels})
    return pairs.astype(np.float32).view(np.complex64)[..., 0]


def filter_bank(bench: Bench) -> None:
    """2 GiB of int8 from 32 inputs, through 1,024 channels of 4 taps, in 16 integrations."""
    channels, taps, spectra = 1024 // bench.shrink, 4, 2048 // bench.shrink
    length, out = spectra * channels, str(bench.folder / "out")
    voltages = stored_voltages(bench, (16 * length + 64 * channels, 32), 64 * channels)
    window = (np.hamming(taps * channels) * np.sinc(np.arange(taps * channels) / channels - taps / 2)).astype(
        "f4"
    )
    weights = window.reshape(taps, channels, 1) / np.float32(math.sqrt(channels * spectra))

    def correlated(block: Any) -> Any:
        runs = block.astype(np.float32).reshape(-1, channels, 64)
        summed = np.einsum("sfit,tf->sfi", sliding_window_view(runs, taps, 0), weights[..., 0])
        rows = np.ascontiguousarray(
            scipy.fft.fft(summed.view(np.complex64), axis=1, overwrite_x=True).swapaxes(0, 1)
        )
        return (rows.mT @ rows.conj())[None]

    def peer(together: int) -> Any:
        x = da.from_zarr(voltages).rechunk({0: together * channels})[: 16 * length + (taps - 1) * channels]
        # The last block is only the end of the one before.
        blocks = da.overlap.overlap(x, {0: (0, (taps - 1) * channels)}, "none", allow_rechunk=False).blocks[
            :-1
        ]
        shape = ((1,) * blocks.numblocks[0], channels, 32, 32)
        sums = blocks.map_blocks(correlated, chunks=shape, new_axis=3, meta=np.empty((0,) * 4, "c8"))
        with threadpool_limits(1):
            vis = sums.reshape(16, -1, channels, 32, 32).sum(1)
            return np.fft.fftshift(vis.compute(scheduler="threads"), 1)

    (file := bench.folder / "b/x.bin").parent.mkdir()
    voltages[...].tofile(file)
    inputs, reports = (
        {"dcgemm": voltages, "dcgemm, from a raw file": dcgemm.raw(file, "i1", voltages.shape)},
        {},
    )

    def ours(name: str) -> Any:
        options = {"channelise": channels, "taps": taps, "memory": "512MiB", "progress": False}
        reports[name] = (outcome := correlate.run(inputs[name], out, integrate=length, **options)).reports[
            "vis"
        ]
        return outcome["vis"]

    x = (voltages[: length + (taps - 1) * channels, :2] @ np.array([1, 1j])).T
    first = sliding_window_view(x, taps * channels, 1)[:, ::channels] @ window
    expected = first @ first.conj().T / (channels * spectra)
    peers = {f"map_overlap, {n} spectra": partial(peer, n) for n in (64, 256) if n <= spectra}
    contenders = peers | {name: partial(ours, name) for name in inputs}
    seconds = bench.race(
        contenders, lambda vis: np.testing.assert_allclose(vis[0, channels // 2, :2, :2], expected, atol=1)
    )
    heading("", "seconds", "× the best peer", "read ÷ input")
    for name, taken in seconds.items():
        read = reports[name].bytes_read / voltages.nbytes if name in reports else ""
        row(name, taken, min(map(seconds.__getitem__, peers)) / taken, read)
