"""Whole workflows on simulated voltages, beside the programs that a dask.array user would write."""

import os
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import zarr

from benchmarks.harness import Bench, heading, row
from benchmarks.peers import store
from dcgemm.workflows import beamform, correlate, simulation
from dcgemm.workflows.geometry import SPEED_OF_LIGHT, toward
from dcgemm.workflows.workflow import Workflow

_BYTES, _MEMORY, _BEAMS, _LOADING = 4 << 30, "512MiB", 64, 1e-3


def workflows(bench: Bench) -> None:
    heading("seconds", "dask.array", "dcgemm", "× dask.array", "read ÷ voltages")
    out, length = str(bench.folder / "out"), max(4096 // bench.shrink, 128)
    size = max(_BYTES // bench.shrink**3 // (length << 13), 1) * (length << 13)  # a sample takes 8 KiB
    made, first, width, positions = simulation.jammed_target(
        Workflow("beamform", bench.folder / "made", None, {}), size
    )
    (bench.folder / "a").symlink_to(voltages := str(made.store.root / made.path))  # for the harness to warm
    os.sync()
    azimuth = np.linspace(-60, 60, _BEAMS)
    phases = np.multiply.outer(first + width * np.arange(64), toward(np.radians(azimuth), 0) @ positions.T)
    steering = np.exp(2j * np.pi * phases / SPEED_OF_LIGHT).astype(np.complex64)

    common = {"integrate": length, "frequency": first, "channel_width": width}
    common |= {"memory": _MEMORY, "progress": False, "device": "cpu"}
    beams = partial(
        beamform.run, positions=positions, directions=np.column_stack([azimuth, 0 * azimuth]), **common
    )
    jobs = {
        "correlate": (partial(correlate.run, **common), "vis", _covariance),
        "beamform": (beams, "power", partial(_conventional, steering)),
        "mvdr": (partial(beams, mvdr=True, loading=_LOADING), "power", partial(_mvdr, steering)),
    }
    start = zarr.open_array(voltages)[:length]
    for name in [name for name in jobs if not bench.only or name in bench.only][: bench.most]:
        ours, result, program = jobs[name]
        ours(start)  # loads the kernels
        expected, reports = program(_integrations(da.from_array(start).astype(float), length)).compute(), []

        def run(ours: Any = ours, result: str = result, reports: list[Any] = reports) -> Any:
            outcome = ours(voltages, out)
            reports.append(next(iter(outcome.reports.values())))
            return outcome[result]

        t = bench.race(
            {"dask": partial(_stored, program, voltages, length, out), "dcgemm": run},
            lambda array, first=expected[0]: np.testing.assert_allclose(
                array[0], first, atol=1e-3 * abs(first).max()
            ),
        )
        row(name, *t.values(), t["dask"] / t["dcgemm"], reports[0].bytes_read / size)


def _integrations(pairs: Any, length: int) -> Any:
    """As (integration, channel, antenna, sample)."""
    x = pairs[..., 0] + 1j * pairs[..., 1]
    return x.reshape(-1, length, *x.shape[1:]).transpose(0, 3, 2, 1)


def _covariance(x: Any) -> Any:
    return x @ x.conj().swapaxes(-1, -2) / x.shape[-1]


def _conventional(steering: Any, x: Any) -> Any:
    return (abs(da.matmul(steering.conj() / steering.shape[-1], x)) ** 2).mean(axis=-1)


def _mvdr(steering: Any, x: Any) -> Any:
    def power(r: Any) -> Any:
        loading = _LOADING * np.trace(r, axis1=-2, axis2=-1)[..., None, None] / r.shape[-1]
        u = np.linalg.solve(r + loading * np.eye(r.shape[-1], dtype=np.float32), steering.mT)
        u /= np.vecdot(steering.mT, u, axis=-2)[..., None, :]
        return np.vecdot(u, r @ u, axis=-2).real

    r = _covariance(x).rechunk({1: -1})
    return r.map_blocks(power, drop_axis=3, chunks=(*r.chunks[:2], len(steering[0])), dtype=np.float32)


def _stored(program: Any, voltages: str, length: int, out: str) -> Any:
    """In single precision, and in blocks of an integration and four channels, which were the fastest."""
    array = zarr.open_array(voltages, mode="r")
    pairs = da.from_zarr(array, chunks=(length, *array.shape[1:])).rechunk({2: 4}).astype(np.float32)
    return store(program(_integrations(pairs, length)), out)
