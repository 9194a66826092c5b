"""Makes operands, times contenders in turn, checks their results, and prints tables."""

import gc
import itertools
import os
import platform
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import zarr
from dask.system import CPU_COUNT

from benchmarks.cases import Case, Shape
from dcgemm.backends.cpu.target import host_target
from dcgemm.core.region import Region, cells, index, shape_of, whole


@dataclass(frozen=True)
class Operands:
    case: Case
    a: str
    b: str
    out: str

    def check(self, result: Any) -> None:
        """Compare the last rows and columns with a product in double precision."""
        last = (-1,) * (len(self.case.a) - 2)
        a = zarr.open_array(self.a, mode="r")[(*last, slice(-2, None))].astype(np.complex128)
        if self.case.b_chunks:
            b = zarr.open_array(self.b, mode="r")[(*last, slice(None), slice(-2, None))]
        else:
            b = a.conj().T
        expected = a @ b
        np.testing.assert_allclose(
            result[(*last, slice(-2, None), slice(-2, None))], expected, atol=1e-4 * abs(expected).max()
        )


@dataclass(frozen=True)
class Bench:
    folder: Path
    repeats: int
    shrink: int
    only: tuple[str, ...]
    most: int | None = None  # cases of each suite
    seeds: Sequence[int] = ()  # of the fault campaign

    def cases(self, cases: Iterable[Case]) -> Iterator[Case]:
        chosen = (case.shrunk(self.shrink) for case in cases if not self.only or case.name in self.only)
        return itertools.islice(chosen, self.most)

    def stored(self, case: Case) -> Operands:
        for name, shape, chunks in (("a", case.a, case.a_chunks), ("b", case.b, case.b_chunks)):
            if not chunks:
                continue
            codec = "auto" if case.zstd else None
            array = zarr.create_array(
                self.folder / name,
                shape=shape,
                chunks=chunks,
                dtype=case.dtype,
                compressors=codec,
                overwrite=True,
            )

            def write(seed: int, region: Region, array: Any = array, odd: bool = name == "b") -> None:
                array[index(region)] = noise(shape_of(region), case.dtype, 2 * seed + odd)

            with ThreadPoolExecutor(CPU_COUNT) as pool:
                list(pool.map(write, itertools.count(), cells(whole(shape), chunks)))
        if self.shrink == 1:
            os.sync()  # or the operands' write-back would run beside the first contender
        return Operands(case, *(str(self.folder / name) for name in ("a", "b", "out")))

    def warm_page_cache(self) -> None:
        """Some machines drop pages that have lain idle for a minute."""
        for file in self.folder.glob("[ab]/**/*"):
            if file.is_file():
                with file.open("rb") as source, open(os.devnull, "wb") as sink:
                    shutil.copyfileobj(source, sink, 1 << 20)

    def race(
        self,
        contenders: Mapping[str, Callable[[], Any]],
        check: Callable[[Any], None] | None = None,
        repeats: int | None = None,
    ) -> dict[str, float]:
        """The median seconds of each. They take turns, so that a noisy minute falls on all."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for repeat in range(repeats or self.repeats):
            for name, run in contenders.items():
                self.warm_page_cache()
                if self.shrink == 1:  # a shrunk contender takes less time than this
                    gc.collect()
                start = time.perf_counter()
                result = run()
                times[name].append(time.perf_counter() - start)
                if times[name][-1] > 10:  # a sign of life, and of the spread
                    print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr, flush=True)
                if check and not repeat:
                    check(result)
                del result
                for leftover in ("out", "work"):
                    shutil.rmtree(self.folder / leftover, ignore_errors=True)
        return {name: statistics.median(seconds) for name, seconds in times.items()}


def noise(shape: Shape, dtype: str, seed: int = 0) -> Any:
    parts = np.random.default_rng(seed).standard_normal((*shape, 2), np.finfo(dtype).dtype)
    return parts.view(dtype)[..., 0]


def heading(*columns: str) -> None:
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    libraries = [library for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
    blas = max(libraries, key=lambda library: "numpy" in library["filepath"])  # SciPy brings another
    return (
        f"{model}, {CPU_COUNT} cores, {host_target().name}; NumPy {np.__version__} with "
        f"{blas['internal_api']} {blas['version']} ({blas.get('architecture')}); Zarr {zarr.__version__}"
    )
