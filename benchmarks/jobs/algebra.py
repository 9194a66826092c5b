"""Contractions, covariances and factors, Zarr to Zarr in 512 MiB. The peers have no limit of memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.linalg
import xarray
import zarr
from threadpoolctl import threadpool_limits

import dcgemm
from benchmarks.cases import Shape
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.peers import store
from dcgemm.core.region import cut

_OPTIONS: dict[str, Any] = {"memory": "512MiB", "progress": False, "device": "cpu"}


def _stored(
    bench: Bench, name: str, shape: Shape, rows: int, make: Callable[[range], Any], dims: Any = None
) -> Any:
    """Store an array in uncompressed chunks of so many whole rows."""
    sizes = {
        "shape": shape,
        "chunks": (rows, *shape[1:]),
        "dtype": make(range(1)).dtype,
        "dimension_names": dims,
    }
    array = zarr.create_array(bench.folder / name, compressors=None, overwrite=True, **sizes)
    for span in cut(range(shape[0]), rows):
        array[span.start : span.stop] = make(span)
    return array


def _noise(shape: Shape, dtype: str, span: range) -> Any:
    return np.random.default_rng(span.start).standard_normal((len(span), *shape[1:]), np.dtype(dtype))


def _race(
    bench: Bench, name: str, peers: dict[str, Callable[[], Any]], ours: Callable[[], Any], check: Any
) -> None:
    def alone(peer: Callable[[], Any]) -> Any:
        with threadpool_limits(1):  # Dask has a thread for each core already
            return peer()

    seconds = bench.race({key: partial(alone, peer) for key, peer in peers.items()} | {"dcgemm": ours}, check)
    for key, taken in seconds.items():
        row(name, key, taken, taken / seconds["dcgemm"])


def _heading() -> None:
    heading("2 GiB", "contender", "seconds", "dcgemm is faster by")


def contractions(bench: Bench) -> None:
    _heading()
    out, times, modes = str(bench.folder / "out"), 2048 // bench.shrink, 32
    shape = times, 512 // bench.shrink, 512 // bench.shrink
    field = _stored(bench, "a", shape, 8, partial(_noise, shape, "f4"), ["time", "lat", "lon"])
    basis = _stored(
        bench, "b", (times, modes), times, partial(_noise, (times, modes), "f4"), ["time", "mode"]
    )

    def named(together: int, optimize: bool) -> Any:
        x, y = (
            xarray.DataArray(da.from_zarr(z).rechunk({0: together}), dims=z.metadata.dimension_names)
            for z in (field, basis)
        )
        return store(xarray.dot(x, y, optimize=optimize).data, out)

    last = field[:, -1, -1].astype(float) @ basis[...]
    peers = {f"xarray.dot, {n} times a block": partial(named, n, True) for n in (64, 256)}
    _race(
        bench,
        "dot",
        peers,
        lambda: dcgemm.dot(field, basis, out, **_OPTIONS).array,
        lambda found: np.testing.assert_allclose(found[-1, -1], last, atol=1e-2),
    )

    shape, small = (
        (512 // bench.shrink, *[128 // math.isqrt(bench.shrink)] * 2, 64),
        (64, 128 // math.isqrt(bench.shrink), 8, 16),
    )
    a, b = (
        _stored(bench, "a", shape, 2, partial(_noise, shape, "f4")),
        _stored(bench, "b", small, 64, partial(_noise, small, "f4")),
    )

    def lettered(together: int) -> Any:
        return store(
            da.einsum(
                "ikjl,lkmn->ijmn", da.from_zarr(a).rechunk({0: together}), da.from_zarr(b), optimize=True
            ),
            out,
        )

    corner = np.einsum("kl,lkmn", a[-1, :, -1].astype(float), b[...])
    peers = {f"dask.array.einsum, {n} chunks a block": partial(lettered, 2 * n) for n in (1, 4)}
    _race(
        bench,
        "einsum",
        peers,
        lambda: dcgemm.einsum("ikjl,lkmn->ijmn", a, b, out=out, **_OPTIONS).array,
        lambda found: np.testing.assert_allclose(found[-1, -1], corner, atol=1e-2),
    )


def cov(bench: Bench) -> None:
    _heading()
    shape, out = (2**20 // bench.shrink**2, 512 // bench.shrink), str(bench.folder / "out")
    x = _stored(bench, "a", shape, 4096 // bench.shrink, lambda span: _noise(shape, "f4", span) + 100)

    def peer(together: int) -> Any:
        return store(da.cov(da.from_zarr(x).rechunk({0: together * x.chunks[0]}), rowvar=False), out)

    corner = np.cov(x[:, -2:].T.astype(float))
    peers = {f"dask.array.cov, {n} chunks a block": partial(peer, n) for n in (1, 4)}
    _race(
        bench,
        "cov",
        peers,
        lambda: dcgemm.cov(x, out, dim=0, **_OPTIONS).array,
        lambda found: np.testing.assert_allclose(found[-2:, -2:], corner, atol=1e-4),
    )


def svd(bench: Bench) -> None:
    """The matrix has 128 singular values that fall by a tenth each, so they are known."""
    _heading()
    rows, columns, rank, k = 65536 // bench.shrink, 8192 // bench.shrink, 128, 20
    left, right = (np.linalg.qr(noise((n, rank), "complex128", n).real)[0] for n in (rows, columns))
    values, out = 0.9 ** np.arange(rank), str(bench.folder / "out")
    x = _stored(
        bench,
        "a",
        (rows, columns),
        256,
        lambda span: (left[span.start : span.stop] * values @ right.T).astype("f4"),
    )

    def peer(together: int) -> Any:
        blocks = da.from_zarr(x).rechunk({0: 256 * together})
        # With `compute`, it reads the matrix again for each pass, and does not hold all of it.
        return da.compute(
            *da.linalg.svd_compressed(blocks, k, iterator="QR", n_power_iter=2, seed=0, compute=together > 4)
        )[1]

    errors: list[float] = []
    peers = {f"svd_compressed, {n} chunks a block": partial(peer, n) for n in (4, 16)}
    _race(
        bench,
        "svd",
        peers,
        lambda: dcgemm.svd(x, k, out, **_OPTIONS).s,
        lambda s: errors.append(abs(s / values[:k] - 1).max()),
    )
    print(
        "\nThe largest relative error of a value, in that order: "
        f"{', '.join(f'{error:.1e}' for error in errors)}."
    )


def cholesky(bench: Bench, device: str = "cpu") -> None:
    side, out = 12288 // bench.shrink, str(bench.folder / "out")
    thin = noise((side, 256), "complex64")
    a = thin @ thin.conj().T + 8 * np.eye(side, dtype="f4")
    array = zarr.create_array(
        bench.folder / "a", data=a, chunks=(1024 // bench.shrink,) * 2, compressors=None
    )

    def by_dask() -> Any:
        with threadpool_limits(1):
            return store(da.linalg.cholesky(da.from_zarr(array), lower=True), out)

    ratios, eps, norm = [], np.finfo("f4").eps / 2, np.linalg.norm(a, 1)

    def check(factor: Any) -> None:
        """Take LAPACK's test ratio over the last 64 columns."""
        lower = factor[...]
        ratios.append(np.linalg.norm(lower @ lower[-64:].conj().T - a[:, -64:], 1) / (side * norm * eps))

    contenders = {
        "LAPACK in RAM": lambda: scipy.linalg.cholesky(a.T, check_finite=False).T,
        "dask.array": by_dask,
        "dcgemm": lambda: dcgemm.cholesky(array, out, **_OPTIONS | {"device": device}).array,
    }
    seconds = bench.race(contenders, check)
    heading(f"{side}² complex64", "seconds", "dcgemm is faster by", "test ratio")
    for (name, taken), ratio in zip(seconds.items(), ratios, strict=True):
        row(name, taken, taken / seconds["dcgemm"], f"{ratio:.2g}")
    b = noise((side, 4), "complex64", 1)
    x = dcgemm.solve(array, b, assume_a="pos", **_OPTIONS).array
    print(
        f"\nThe solve's test ratio: {np.linalg.norm(a @ x - b, 1) / (norm * np.linalg.norm(x, 1) * eps):.2g}."
    )
