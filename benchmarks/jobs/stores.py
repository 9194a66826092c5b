"""Zarr to Zarr on one machine."""

import asyncio
import math
import statistics
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import zarr
from dask.system import CPU_COUNT
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from benchmarks import peers
from benchmarks.cases import FIVE, SHAPES, SQUARE, SWEEP
from benchmarks.harness import Bench, Operands, heading, noise, row
from benchmarks.kernels.products import Stages
from benchmarks.peak import fma_peak
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.zarr import sink as zarr_sink


class Ours:
    """dcgemm as a contender. It keeps its results, and has compiled before the clock starts."""

    def __init__(self, operands: Operands, **options: Any) -> None:
        case = operands.case
        self.operands, self.results = operands, list[dcgemm.Result]()
        self.arguments = {
            "a": operands.a,
            "b": operands.b,
            "memory": case.memory,
            "progress": False,
            "device": "cpu",
            "method": "4m",
        } | options
        backend = dcgemm.gemm(out=operands.out, dry_run=True, **self.arguments).plan.backend
        backend.prepare()
        if client := options.get("client"):
            client.run(backend.prepare)
        dcgemm.gemm(np.ones((1, 1), case.dtype), np.ones((1, 1), case.dtype), client=client)

    def __call__(self) -> Any:
        self.results.append(dcgemm.gemm(out=self.operands.out, **self.arguments))
        return self.results[-1].array

    def median(self, key: str) -> float:
        return statistics.median(getattr(result.report, key) for result in self.results)


def five_cases(bench: Bench) -> None:
    heading("seconds", "in RAM", "dask.array", "rechunked", "Cubed", "dcgemm", "× the best peer", "÷ in RAM")
    gains = []
    for case in bench.cases(FIVE):
        operands = bench.stored(case)
        loaded = (zarr.open_array(path, mode="r")[...] for path in (operands.a, operands.b))
        contenders = {
            "ram": partial(np.matmul, *loaded),
            "dask": partial(peers.dask_array, operands),
            **(
                {"rechunked": partial(peers.dask_array, operands, 2048 // bench.shrink)}
                if case.rechunk
                else {}
            ),
            "cubed": partial(peers.cubed_array, operands),
            "ours": Ours(operands),
        }
        t = bench.race(contenders, operands.check)
        gains.append(min(t["dask"], t.get("rechunked", math.inf), t["cubed"]) / t["ours"])
        row(
            case.name,
            t["ram"],
            t["dask"],
            t.get("rechunked", ""),
            t["cubed"],
            t["ours"],
            gains[-1],
            t["ours"] / t["ram"],
        )
    if gains:
        print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}× the best peer.")


def three_products(bench: Bench) -> None:
    heading("seconds", "in RAM", "4M", "3M", "3M × 4M", "3M × in RAM")
    for case in bench.cases([SQUARE]):
        operands = bench.stored(case)
        loaded = (zarr.open_array(path, mode="r")[...] for path in (operands.a, operands.b))
        contenders = {
            "ram": partial(np.matmul, *loaded),
            "4m": Ours(operands),
            "3m": Ours(operands, method="3m"),
        }
        ram, four, three = bench.race(contenders, operands.check).values()
        row(case.name, ram, four, three, four / three, ram / three)


def shapes(bench: Bench) -> None:
    heading("seconds", "dask.array", "dcgemm", "ratio")
    for case in bench.cases(SHAPES):
        operands = bench.stored(case)
        contenders = {"dask": partial(peers.dask_array, operands), "ours": Ours(operands)}
        t = bench.race(contenders, operands.check, repeats=2 * bench.repeats - 1)
        row(case.name, t["dask"], t["ours"], t["dask"] / t["ours"])


def sweep(bench: Bench) -> None:
    heading(
        "M × N × K",
        "seconds",
        "simulated",
        "utilisation",
        "÷ kernel's rate",
        "occupancy",
        "simulated",
        "read ÷ bound",
        "read ÷ plan",
    )
    side = 2048 // bench.shrink
    stages = Stages(noise((side, side), "complex64"), noise((side, side), "complex64"))
    utilisations, peak = [], partial(fma_peak, CPU_COUNT, shrink=bench.shrink)
    for case in bench.cases(SWEEP):
        operands = bench.stored(case)
        ours = Ours(operands)
        before = peak()
        seconds = bench.race({"ours": ours}, operands.check)["ours"]
        kernel_rate = CPU_COUNT * 8 * side**3 / bench.race({"kernel": stages.all})["kernel"]
        rate, plan, read = case.flops / seconds, ours.results[0].plan.to_dict(), ours.median("bytes_read")
        utilisations.append(rate / max(before, peak()))
        shares = utilisations[-1], rate / kernel_rate, ours.median("occupancy"), plan["occupancy"]
        reads = read / plan["bytes_read_bound"], read / plan["bytes_read"]
        row(case.name, seconds, plan["seconds"], *(f"{share:.1%}" for share in shares), *reads)
    if utilisations:
        print(f"\nMean utilisation: {statistics.mean(utilisations):.1%}.")


def _without_journal(ours: Ours) -> Any:
    """It has no switch, so its parts are taken out: checksums, records, lease checks and listings."""
    put = Lease.put

    def put_unless_a_record(lease: Lease, key: str, *parts: Any, **options: Any) -> None:
        if "/records/" not in key:
            put(lease, key, *parts, **options)

    def no_checksum(*_: Any) -> str:  # a mock would keep the chunks that it is given
        return ""

    with (
        mock.patch.multiple(zarr_sink, checksum=no_checksum, own_checksum=no_checksum),
        mock.patch("dcgemm.io.zarr.source.array_fingerprint", return_value="same"),
        mock.patch("dcgemm.io.outputs.run.array_fingerprint", return_value="same"),
        mock.patch.multiple(Lease, put=put_unless_a_record, check=lambda _: None),
    ):
        return ours()


def trust(bench: Bench) -> None:
    heading("seconds", "no journal", "as shipped", "journal costs", "with verify=True", "verify costs")
    for case in bench.cases([SQUARE]):
        operands = bench.stored(case)
        contenders = {
            "bare": partial(_without_journal, Ours(operands)),
            "ours": Ours(operands),
            "verified": Ours(operands, verify=True),
        }
        dcgemm.gemm(noise((9, 9), case.dtype), noise((9, 9), case.dtype), verify=True)  # compiles the probes
        bare, ours, verified = bench.race(contenders, operands.check).values()
        row(case.name, bare, ours, f"{ours / bare - 1:.1%}", verified, f"{verified / ours - 1:.1%}")


class SlowStore(WrapperStore[LocalStore]):
    async def get(self, *arguments: Any, **keywords: Any) -> Any:
        await asyncio.sleep(0.05)
        return await super().get(*arguments, **keywords)


def slow_store(bench: Bench) -> None:
    heading("seconds", "local disk", "50 ms a read", "ratio")
    for case in bench.cases([SQUARE]):
        operands = bench.stored(case)
        a, b = (
            zarr.open_array(SlowStore(LocalStore(path, read_only=True)), mode="r")
            for path in (operands.a, operands.b)
        )
        t = bench.race({"local": Ours(operands), "slow": Ours(operands, a=a, b=b)}, operands.check)
        row(case.name, t["local"], t["slow"], t["slow"] / t["local"])
