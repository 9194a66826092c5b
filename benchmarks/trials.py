"""The jobs of the fault campaign: where each keeps its matrices, and what its result must be."""

import contextlib
import functools
import json
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import zarr
from zarr.storage import LocalStore

import dcgemm
from benchmarks.cases import Case
from benchmarks.harness import noise
from benchmarks.rig import FlakyStore

# Budgets so small that each job has many patches, or many partial sums.
SHAPES = [
    Case("wide", (700, 500), (256, 250), (500, 900), (250, 256), "16MiB"),
    Case("deep", (96, 40_000), (96, 1000), (40_000, 80), (1000, 80), "16MiB"),
    Case("batched", (8, 300, 260), (1, 300, 260), (8, 260, 280), (1, 260, 280), "16MiB"),
    Case("hermitian", (1000, 500), (256, 250), (500, 1000), (250, 256), "16MiB"),
]
OUTPUTS = "new", "new, in zstd shards", "existing", "in place", "in place, with run_id"
STORES = "files", "flaky", "S3"


@functools.cache
def operands(case: Case) -> tuple[Any, Any, Any]:
    shape = (*case.a[:-1], case.b[-1])
    a, b, c = noise(case.a, case.dtype, 1), noise(case.b, case.dtype, 2), noise(shape, case.dtype, 3)
    return (a, a.conj().T, c + c.conj().T) if case.name == "hermitian" else (a, b, c)


@functools.cache
def _exact(case: Case) -> tuple[Any, Any]:
    """A·B in double precision, and Σ|a||b|."""
    a, b, _ = operands(case)
    return a.astype(np.complex128) @ b, abs(a) @ abs(b)


@dataclass(frozen=True)
class Trial:
    case: Case
    output: str
    store: str
    root: str  # a folder or a URL
    storage_options: dict[str, Any] | None

    @property
    def updates(self) -> bool:
        return self.output.startswith("in place")

    @property
    def scalars(self) -> tuple[complex, complex]:
        return (0.7, 1.3) if self.case.name == "hermitian" else (0.7 - 0.9j, 1.3 - 1.1j)

    @property
    def files(self) -> Any:
        return fsspec.url_to_fs(self.root, use_listings_cache=False, **self.storage_options or {})[0]

    def prepare(self) -> None:
        """The operands are stored once, and shared by all runs."""
        a, b, c = operands(self.case)
        if not self.files.exists(self._path("b") + "/zarr.json"):
            self._store("a", a, self.case.a_chunks)
            self._store("b", b, self.case.b_chunks)
        with contextlib.suppress(FileNotFoundError):
            self.files.rm(self._path("out"), recursive=True)
        if not self.output.startswith("new"):
            self._store("out", c, (*[1] * (c.ndim - 2), *(min(n // 2, 128) for n in c.shape[-2:])))

    def call(self, **options: Any) -> None:
        alpha, beta = self.scalars
        given: dict[str, Any] = {name: self._path(name) for name in ("a", "b", "out")}
        for name in ("a", "b") if self.store == "flaky" else ():
            given[name] = zarr.open_array(LocalStore(given[name], read_only=True), mode="r")
        if self.output == "existing" or (self.updates and self.store == "flaky"):
            given["out"] = self._open("out", "r+")
        for name, value in given.items():
            if self.store == "flaky" and isinstance(
                value, zarr.Array
            ):  # wrapped late: opening is Zarr's affair
                path = zarr.storage.StorePath(FlakyStore(value.store))
                given[name] = zarr.Array(zarr.AsyncArray(value.metadata, path))
        if self.updates:
            given |= {"c": given["out"], "beta": beta, "run_id": "once" if "run_id" in self.output else None}
        if "shards" in self.output:
            given |= {"compressors": "zstd", "shards": (*[1] * (len(self.case.a) - 2), 128, 256)}
        given |= {"alpha": alpha, "storage_options": self.storage_options, "progress": False} | options
        if self.case.name == "hermitian":
            dcgemm.herk(**{name: value for name, value in given.items() if name != "b"})
        else:
            dcgemm.gemm(**given)

    def inputs(self) -> dict[str, bytes]:
        return dict(self.files.cat([self._path("a"), self._path("b")], recursive=True, on_error="omit"))

    def marker(self) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(self.files.cat_file(self._path("out") + "/.dcgemm/run.json")))
        return None

    def is_leased_by(self, pid: int | None) -> bool:
        with contextlib.suppress(FileNotFoundError):
            leases = self.files.ls(self._path("out") + "/.dcgemm/lease", detail=False)
            documents = (self.files.cat_file(path) for path in leases if path.rpartition("/")[2].isdecimal())
            return any(json.loads(text or "{}").get("pid") == pid for text in documents)
        return False

    def visible(self) -> Any:
        """The values that a reader would take for a finished array's, if any."""
        with contextlib.suppress(FileNotFoundError):
            array = self._open("out", "r")
            record: Any = array.attrs.get("dcgemm", {})
            return None if record.get("unfinished") else array[...]
        return None

    def is_untouched(self, values: Any) -> bool:
        return not self.output.startswith("new") and np.array_equal(values, operands(self.case)[2])

    def is_right(self, values: Any) -> bool:
        (product, scale), (alpha, beta) = _exact(self.case), self.scalars
        addend = beta * operands(self.case)[2].astype(np.complex128) * self.updates
        bound = 16 * np.finfo(np.float32).eps * (abs(alpha) * scale + abs(addend))
        return bool((abs(values - alpha * product - addend) <= bound).all())

    def _path(self, name: str) -> str:
        return f"{self.root}/{self.case.name}/{name}"

    def _open(self, name: str, mode: Any) -> "zarr.Array[Any]":
        return zarr.open_array(self._path(name), mode=mode, storage_options=self.storage_options)

    def _store(self, name: str, values: Any, chunks: tuple[int, ...]) -> None:
        options = {"chunks": chunks, "compressors": None, "storage_options": self.storage_options}
        zarr.create_array(self._path(name), data=values, **options)
