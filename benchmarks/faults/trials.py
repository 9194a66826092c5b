"""One job of the fault campaign: where it keeps its arrays, and whether what a reader finds is right."""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np
import scipy.sparse
import zarr
from zarr.storage import LocalStore, StorePath

from benchmarks.faults.kinds import KINDS, MEMBERS, UPDATES, Input, Kind
from benchmarks.faults.rig import FlakyStore

STORES = "files", "flaky", "S3"
_BETA = 1.3


@dataclass(frozen=True)
class Trial:
    number: int  # of its kind. The kind holds arrays, which a new process should not be sent
    output: str
    store: str
    folder: str
    root: str  # the folder, or a URL
    storage_options: dict[str, Any] | None

    @property
    def kind(self) -> Kind:
        return KINDS[self.number]

    @property
    def updates(self) -> bool:
        return self.output in UPDATES

    @property
    def files(self) -> Any:
        return fsspec.url_to_fs(self.root, use_listings_cache=False, **self.storage_options or {})[0]

    @property
    def out(self) -> str:
        return f"{self.root}/{self.number}/out"

    def prepare(self) -> dict[str, Any]:
        """Clear the output, and give the arguments of the call. The inputs are stored once, for all runs."""
        arguments: dict[str, Any] = {name: self._stored(name, x) for name, x in self.kind.given.items()}
        with contextlib.suppress(FileNotFoundError):
            self.files.rm(self.out, recursive=True)
        shape = self.kind.result[""].values.shape if self.output != "new" else ()
        ones = [1] * (len(shape) - 2)
        if "shards" in self.output:
            arguments |= {"compressors": "zstd", "shards": (*ones, *self._unit(shape, 256))}
        elif self.output != "new":
            self._store(self.out, self._old_values(), (*ones, *self._unit(shape, 128)))
        return arguments

    def call(self, arguments: dict[str, Any], **options: Any) -> None:
        given = arguments | {"out": self.out}
        if self.output == "existing" or (self.updates and self.store == "flaky"):
            given["out"] = self._open(self.out, "r+")
        if self.store == "flaky":
            given = {name: _made_flaky(x) for name, x in given.items()}
        if self.updates:
            given |= {"c": given["out"], "beta": _BETA, "run_id": "once" if "run_id" in self.output else None}
        self.kind.call(**given, storage_options=self.storage_options, progress=False, **options)

    def inputs(self) -> dict[str, Any]:
        """Give the size and the time or ETag of each file of the inputs."""
        found = self.files.find(f"{self.root}/{self.number}/in", detail=True)
        found |= fsspec.filesystem("file").find(f"{self.folder}/{self.number}/in", detail=True)
        return {path: (x["size"], x.get("mtime"), x.get("ETag")) for path, x in found.items()}

    def markers(self) -> dict[str, Any]:
        """Give the marker of each unfinished array, by the array's path."""
        steps = self._job_record().get("steps", ())
        places = [self.out, *(f"{self.out}/{name}" for name in steps)]
        return {place: marker for place in places if (marker := self._json(f"{place}/.dcgemm/run.json"))}

    def is_under_way(self) -> bool:
        return bool(self.markers()) or not self._job_record().get("finished", True)

    def is_leased_by(self, pid: int | None) -> bool:
        with contextlib.suppress(FileNotFoundError):
            leases = self.files.ls(f"{self.out}/.dcgemm/lease", detail=False)
            return any(self._json(x).get("pid") == pid for x in leases if x.rpartition("/")[2].isdecimal())
        return False

    def leftovers(self) -> list[str]:
        """List the journals and passing arrays. A dead run's lease may stay, since it lapses."""
        paths = self.files.find(self.out)
        return [x for x in paths if ("/.dcgemm/" in x or "/out/work/" in x) and "/.dcgemm/lease/" not in x]

    def visible(self) -> dict[str, Any]:
        """Read each array of the output that a reader would take for a finished result."""
        found = {}
        for name in self.kind.result:
            with contextlib.suppress(FileNotFoundError):
                array = self._open(f"{self.out}/{name}".rstrip("/"), "r")
                record: Any = array.attrs.get("dcgemm", {})
                if not record.get("unfinished"):
                    found[name] = array[...]
        untouched = not self.output.startswith("new") and np.array_equal(found.get("", 0), self._old_values())
        return {} if untouched else found

    def is_right(self, name: str, values: Any) -> bool:
        exact, scale = self.kind.result[name]
        addend = _BETA * self._old_values().astype(np.complex128) if self.updates else 0
        bound = 16 * np.finfo(np.float32).eps * (scale + abs(addend))
        return values.shape == exact.shape and bool((abs(values - (exact + addend)) <= bound).all())

    def _old_values(self) -> Any:
        """They are Hermitian if the result is."""
        return self.kind.result[""].values.conj().astype(np.complex64) / 4

    @staticmethod
    def _unit(shape: tuple[int, ...], side: int) -> tuple[int, int]:
        rows, columns = shape[-2:]
        return min(rows, max(side, side * side // columns)), min(columns, side)

    def _job_record(self) -> dict[str, Any]:
        return dict(self._json(f"{self.out}/zarr.json").get("attributes", {}).get("dcgemm_workflow", {}))

    def _json(self, path: str) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(self.files.cat_file(path) or "{}"))
        return {}

    def _stored(self, name: str, given: Input) -> str:
        values, chunks = given
        sparse = scipy.sparse.issparse(values)
        if chunks is None:
            os.makedirs(folder := f"{self.folder}/{self.number}/in", exist_ok=True)
            if not os.path.exists(path := f"{folder}/{name}.{'npz' if sparse else 'npy'}"):
                scipy.sparse.save_npz(path, values, False) if sparse else np.save(path, values)
        elif not self.files.exists(path := f"{self.root}/{self.number}/in/{name}"):
            if sparse:
                encoding = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": values.shape}
                zarr.create_group(path, attributes=encoding, storage_options=self.storage_options)
            for member in MEMBERS if sparse else [""]:
                self._store(f"{path}/{member}".rstrip("/"), getattr(values, member, values), chunks)
        return path

    def _open(self, path: str, mode: Any) -> "zarr.Array[Any]":
        return zarr.open_array(path, mode=mode, storage_options=self.storage_options)

    def _store(self, path: str, values: Any, chunks: tuple[int, ...]) -> None:
        options: Any = {"chunks": chunks, "compressors": None, "storage_options": self.storage_options}
        zarr.create_array(path, data=values, **options)


def _made_flaky(given: Any) -> Any:
    """Wrap an array's store once the array is open, since opening it is Zarr's affair."""
    if isinstance(given, str) and "/in/" in given and os.path.isdir(f"{given}/c"):
        given = zarr.open_array(LocalStore(given, read_only=True), mode="r")
    if isinstance(given, zarr.Array):
        return zarr.Array(zarr.AsyncArray(given.metadata, StorePath(FlakyStore(given.store))))
    return given
