"""Whole jobs on the integer units. Give them a RAM disk with --folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import zarr
from dask.system import CPU_COUNT

import dcgemm
from benchmarks.cases import cube
from benchmarks.harness import Bench, heading, row
from benchmarks.jobs.cores import in_ram
from benchmarks.jobs.instruments import stored_voltages
from benchmarks.jobs.stores import Ours

_SQUARES = [
    replace(cube(8192, 8192, 8192), name=x, dtype=x, memory="2GiB") for x in ("complex64", "complex128")
]
_SAMPLES, _INTEGRATIONS = 1 << 20, 16  # of each antenna and channel: 8 GiB in all


def residues(bench: Bench) -> None:
    heading("8192³, seconds", "BLAS in RAM", "dcgemm in RAM", "ratio", "Zarr to Zarr", "ratio", "kernel")
    for case in bench.cases(_SQUARES):
        operands = bench.stored(case)
        a, b = (zarr.open_array(path, mode="r")[...] for path in (operands.a, operands.b))
        peers, stored = in_ram(a, b), Ours(operands, method="auto")
        ours = {"ram": lambda a=a, b=b: dcgemm.gemm(a, b, device="cpu", progress=False).array, "zarr": stored}
        seconds = bench.race(peers | ours, operands.check)
        blas, ram, on_disk = min(map(seconds.get, peers)), *map(seconds.get, ours)
        row(case.name, blas, ram, blas / ram, on_disk, blas / on_disk, stored.results[0].report.kernel)


def on_cores(bench: Bench) -> None:
    _correlate(bench, ["cpu"])


def on_a_gpu(bench: Bench) -> None:
    _correlate(bench, ["cpu", "cuda"])


def _correlate(bench: Bench, devices: list[str]) -> None:
    heading("8 GiB of int8", "contender", "seconds", "kernel")
    length, out = max(_SAMPLES // _INTEGRATIONS // bench.shrink**3, 1), str(bench.folder / "out")
    for antennas, channels in [(64, 64), (1024, 4)][: bench.most]:
        sizes = max(antennas // bench.shrink, 1), channels
        voltages = stored_voltages(bench, (_INTEGRATIONS * length, *sizes), min(length, 4096))
        view = dcgemm.samples(voltages, "pairs").split(0, length).transpose(0, 3, 2, 1)
        contenders = {x: partial(dcgemm.herk, view, out, device=x, progress=False) for x in devices}
        kernels, last = {}, np.asarray(view[-1, -1, -3:], complex)
        for device, run in contenders.items():  # which also compiles
            result = run()
            np.testing.assert_allclose(result.array[-1, -1, -3:, -3:], last @ last.conj().T, rtol=1e-5)
            kernels[device] = result.report.kernel
            shutil.rmtree(out)
        if "cuda" in devices:
            contenders["PyTorch, writing nothing"] = peer = _pytorch_loop(voltages)
            peer()
        for name, seconds in bench.race(contenders).items():
            row(f"{antennas} antennas × {channels} channels", name, seconds, kernels.get(name, ""))


def _pytorch_loop(voltages: Any) -> Any:
    """Threads read chunks into pinned buffers, and multiply them in fp16, which holds each sample."""
    import torch

    files = sorted(path for path in (voltages.store.root / "c").rglob("*") if path.is_file())
    buffers = [torch.empty(voltages.chunks, dtype=torch.int8).pin_memory() for _ in range(CPU_COUNT)]

    def share(number: int) -> None:
        buffer, total = buffers[number], 0
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for path in files[number::CPU_COUNT]:
                with path.open("rb", buffering=0) as file:
                    file.readinto(buffer.numpy().reshape(-1).data)
                x = buffer.cuda(non_blocking=True).permute(2, 0, 1, 3).flatten(2).half()
                total += torch.bmm(x.mT, x, out_dtype=torch.float32)
                stream.synchronize()

    def run() -> None:
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(share, range(CPU_COUNT)))

    return run
