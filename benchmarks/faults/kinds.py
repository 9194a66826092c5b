"""Every kind of job, for the fault campaign: its inputs, its call, and its result in double precision."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import dcgemm
from benchmarks.cases import Shape
from benchmarks.harness import noise
from dcgemm import workflows
from dcgemm.api.convert import RawFormat, convert

NEW = ("new",)
NEW_OR_SHARDED = *NEW, "new, in zstd shards"
STORED = *NEW_OR_SHARDED, "existing"
UPDATES = "in place", "in place, with run_id"
MEMBERS = "data", "indices", "indptr"


class Input(NamedTuple):
    values: Any  # an array, or a CSR matrix
    chunks: Shape | None  # None for a `.npy` or `.npz` file


class Exact(NamedTuple):
    values: Any
    scale: Any = 0  # Σ|a||b|, to which the rounding is in proportion


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    inputs: Callable[[], Mapping[str, Input]]
    call: Callable[..., object]  # takes the inputs, `out` and the options, all by name
    exact: Callable[..., Mapping[str, Exact]]  # takes the inputs' values, and gives each array of the output
    outputs: tuple[str, ...] = NEW_OR_SHARDED
    verifiable: bool = False
    steps: bool = False  # it is a job of several, each planned for the workers that are there then
    memory: str = "16MiB"  # so little that it has many patches, partial sums or passes

    @functools.cached_property
    def given(self) -> Mapping[str, Input]:
        return self.inputs()

    @functools.cached_property
    def result(self) -> Mapping[str, Exact]:
        return self.exact(**{name: x.values for name, x in self.given.items()})


def _noise(**arrays: tuple[Shape, Shape | None]) -> dict[str, Input]:
    return {
        name: Input(noise(shape, "complex64", seed), chunks)
        for seed, (name, (shape, chunks)) in enumerate(arrays.items())
    }


def _sparse(rows: int, chunks: Shape | None) -> Input:
    pick, entries = np.random.default_rng(9).integers, 8 * rows
    indptr = np.sort([0, *pick(entries, size=rows - 1), entries]).astype("int32")
    members = noise((entries,), "complex64"), pick(rows, size=entries, dtype="int32"), indptr
    return Input(scipy.sparse.csr_array(members, (rows, rows)), chunks)


def _product(a: Any, b: Any, alpha: complex = 1) -> Exact:
    return Exact(alpha * (a.astype(np.complex128) @ b), abs(alpha) * (abs(a.copy()) @ abs(b)))


def _gemm(name: str, outputs: tuple[str, ...] = STORED, **operands: tuple[Shape, Shape]) -> Kind:
    call, exact = partial(dcgemm.gemm, alpha=0.7 - 0.9j), lambda a, b: {"": _product(a, b, 0.7 - 0.9j)}
    return Kind(name, partial(_noise, **operands), call, exact, outputs, verifiable=True)


def _hemm(name: str, **operands: tuple[Shape, Shape]) -> Kind:
    def exact(a: Any, b: Any) -> dict[str, Exact]:
        below = np.tril(a, -1)
        return {"": _product(below + below.conj().T + np.diag(a.diagonal().real), b)}

    return Kind(
        name,
        partial(_noise, **operands),
        dcgemm.hemm,
        exact,
        (*STORED, *UPDATES),
        verifiable=True,
        memory="20MiB",
    )


def _powers(a: Any, b: Any) -> dict[str, Exact]:
    sums = ((abs(x) ** 2).reshape(*x.shape[:-1], -1, 500).sum(axis=-1) for x in _product(a, b))
    return {"": Exact(*sums)}


def _quadform(a: Any, r: Any) -> dict[str, Exact]:
    values, scale = _product(a, r)
    return {"": Exact(np.vecdot(a, values), np.vecdot(abs(a), scale))}


def _series(x: Any) -> dict[str, Exact]:
    x = x.astype(np.complex128)
    return {"": Exact(np.stack([np.exp(x), np.sin(x), 1 + 2 * x**2]), 4 * np.exp(abs(x)))}


def _members(matrix: Any) -> dict[str, Exact]:
    return {name: Exact(getattr(matrix, name)) for name in MEMBERS}


def _convert(source: str, out: str, **options: Any) -> None:
    convert(source, out, RawFormat(), **options)


def _centred(rows: Any) -> Any:
    return rows - rows.mean(axis=-1, keepdims=True, dtype=np.complex128).astype(rows.dtype)


def _program(x: Any, out: str, **options: Any) -> None:
    with dcgemm.job(out, name="trial", **options) as job:
        centred = job.map(_centred, x, "work/centred", core=1, key="v1")
        job.map(np.conj, job.herk(centred, "covariance"), "conjugate", key="v1")


def _programs_result(x: Any) -> dict[str, Exact]:
    values, scale = _product(centred := _centred(x), centred.conj().mT)
    return {"covariance": Exact(values, scale), "conjugate": Exact(values.conj(), scale)}


def _voltages() -> dict[str, Input]:
    flags = np.random.default_rng(0).random((8192, 24, 4)) < 0.1
    return _noise(voltages=(flags.shape, (512, 24, 4))) | {"flags": Input(flags, (512, 24, 4))}


def _visibilities(voltages: Any, flags: Any) -> dict[str, Exact]:
    x, w = (np.moveaxis(x.reshape(-1, 128, 24, 4), (1, 3), (3, 1)) for x in (voltages * ~flags, ~flags * 1.0))
    weight = w @ w.mT
    return {"vis": Exact(*(x / weight for x in _product(x, x.conj().mT))), "weight": Exact(weight, weight)}


def _covariance(x: Any) -> dict[str, Exact]:
    centred = _centred(x.astype(np.complex128))
    return {"": _product(centred, centred.conj().T, 1 / (x.shape[1] - 1))}


def _system() -> dict[str, Input]:
    """A matrix so near the identity that the solution's error is of the order of the rounding."""
    x = noise((600, 600), "complex64")
    return {"a": Input(np.eye(600, dtype="complex64") + (x + x.conj().T) / 400, (200, 200))} | _noise(
        b=((600, 300), (200, 300))
    )


def _solution(a: Any, b: Any) -> dict[str, Exact]:
    return {"": _product(np.linalg.inv(a.astype(np.complex128)), b)}


def _cross_spectra(x: Any, **options: Any) -> None:
    spectra = dcgemm.open(x, storage_options=options["storage_options"]).channelise(0, 16)
    dcgemm.herk(spectra.transpose(1, 2, 0), **options)


def _cross_spectras_result(x: Any) -> dict[str, Exact]:
    spectra = np.fft.fftshift(np.fft.fft(x.astype(np.complex128).reshape(-1, 16, x.shape[1]), axis=1), axes=1)
    spectra = spectra.transpose(1, 2, 0) / 4
    return {"": _product(spectra, spectra.conj().mT)}


_WIDE = {"a": ((700, 500), (256, 250)), "b": ((500, 900), (250, 256))}

KINDS = [
    _gemm("gemm", **_WIDE),
    _gemm("deep gemm", (*STORED, *UPDATES), a=((96, 20_000), (96, 1000)), b=((20_000, 80), (1000, 80))),
    _gemm("batched gemm", a=((6, 300, 260), (1, 300, 260)), b=((6, 260, 280), (1, 260, 280))),
    _gemm("update", UPDATES, **_WIDE),
    Kind(
        "herk",
        partial(_noise, a=((1000, 500), (256, 250))),
        partial(dcgemm.herk, alpha=0.7),
        lambda a: {"": _product(a, a.conj().T, 0.7)},
        (*STORED, *UPDATES),
        verifiable=True,
    ),
    _hemm("hemm", a=((700, 700), (256, 256)), b=((700, 600), (256, 256))),
    _hemm("hemv", a=((2304, 2304), (256, 256)), b=((2304, 2), (256, 2))),
    Kind(
        "powers",
        partial(_noise, a=((8, 64, 16), (1, 64, 16)), b=((8, 16, 8000), (1, 16, 2000))),
        partial(dcgemm.gemm, reduce="power", integrate=500, chunks=(1, 64, 8)),
        _powers,
        NEW,
    ),
    Kind(
        "quadform",
        partial(_noise, a=((8, 2000, 64), (1, 500, 64)), r=((8, 64, 64), (1, 64, 64))),
        partial(dcgemm.quadform, chunks=(1, 1000)),
        _quadform,
        NEW,
    ),
    Kind(
        "series",
        partial(_noise, x=((400, 1000), (50, 1000))),
        partial(dcgemm.series, functions=["exp", "sin", [1, 0, 2]]),
        _series,
        memory="32MiB",
    ),
    Kind(
        "transposition",
        partial(_noise, a=((1536, 1536), (16, 1536))),
        partial(dcgemm.transpose, chunks=(16, 1536)),
        lambda a: {"": Exact(a.T)},
        NEW,
        memory="10MiB",
    ),
    Kind(
        "convert", partial(_noise, source=((1000, 1500), None)), _convert, lambda source: {"": Exact(source)}
    ),
    Kind(
        "sparse convert",
        lambda: {"source": _sparse(60_000, None)},
        _convert,
        lambda source: _members(source),
        NEW,
        memory="64MiB",  # since the file is read whole
    ),
    Kind(
        "sparse product",
        lambda: {"a": _sparse(40_000, (16_384,))} | _noise(b=((40_000, 16), (4096, 16))),
        dcgemm.gemm,
        lambda a, b: {"": _product(a, b)},
        (*STORED, *UPDATES),
    ),
    Kind(
        "sparse transposition",
        lambda: {"a": _sparse(80_000, (16_384,))},
        dcgemm.transpose,
        lambda a: _members(a.T.tocsr()),
        NEW,
        memory="12MiB",
    ),
    Kind(
        "job with a map",
        partial(_noise, x=((48, 100, 200), (2, 100, 200))),
        _program,
        _programs_result,
        NEW,
        verifiable=True,
        steps=True,
    ),
    Kind(
        "workflow",
        _voltages,
        partial(workflows.correlate.run, axes="time,antenna,channel", integrate=128),
        _visibilities,
        NEW,
        verifiable=True,
        steps=True,
        memory="24MiB",
    ),
    Kind(
        "filter bank",
        partial(_noise, x=((32_768, 96), (2048, 96))),
        _cross_spectra,
        _cross_spectras_result,
        NEW,
        memory="40MiB",
    ),
    Kind("cov", partial(_noise, x=((500, 3000), (250, 500))), dcgemm.cov, _covariance, NEW, steps=True),
    Kind("solve", _system, partial(dcgemm.solve, assume_a="pos"), _solution, NEW, steps=True, memory="40MiB"),
    _gemm("thin gemm", (*STORED, *UPDATES), a=((3000, 4000), (250, 500)), b=((4000, 8), (500, 8))),
]
