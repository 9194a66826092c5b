"""python -m benchmarks [SUITE ...]: prints Markdown tables. docs/performance.md gives the method."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

# Some machines set these for old builds of OpenBLAS. They halve its speed, and are read when NumPy loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)


def main() -> None:
    from benchmarks.faults import campaign
    from benchmarks.gpu import products as gpu
    from benchmarks.gpu import residues as gpu_residues
    from benchmarks.gpu import savings as gpu_savings
    from benchmarks.harness import Bench, describe_machine
    from benchmarks.jobs import (
        algebra,
        clusters,
        cores,
        files,
        hermitian,
        instruments,
        integers,
        memory,
        monitoring,
        processes,
        sparse,
        stores,
        transposition,
        verification,
        workflows,
    )
    from benchmarks.kernels import hermitian as hermitian_kernels
    from benchmarks.kernels import integers as integer_kernels
    from benchmarks.kernels import methods, series
    from benchmarks.kernels import products as kernels

    suites = {
        "kernel": kernels.block,
        "shapes-kernel": kernels.shapes,
        "zarr": stores.five_cases,
        "shapes": stores.shapes,
        "sweep": stores.sweep,
        "slow-store": stores.slow_store,
        "latency": processes.latency,
        "memory": memory.memory,
        "planning": processes.planning,
        "cores": cores.many_cores,
        "scaling": clusters.scaling,
        "int8-kernel": integer_kernels.samples,
        "residues": integers.residues,
        "antennas": integers.on_cores,
        "3m": methods.study,
        "3m-zarr": stores.three_products,
        "herk-kernel": hermitian_kernels.herk,
        "hemv-kernel": hermitian_kernels.hemv,
        "herk": hermitian.herk,
        "hemv": hermitian.hemv,
        "correlation": instruments.correlation,
        "recordings": files.recordings,
        "hdf5": files.hdf5,
        "xarray": files.lazily_opened,
        "many-files": files.many,
        "filter-bank": instruments.filter_bank,
        "beams": instruments.beams,
        "quadform": instruments.quadform,
        "workflows": workflows.workflows,
        "einsum": algebra.contractions,
        "cov": algebra.cov,
        "svd": algebra.svd,
        "cholesky": algebra.cholesky,
        "transpose": transposition.dense,
        "series": series.on_cores,
        "series-powers": series.powers,
        "csr-transpose": sparse.transpose,
        "csr-product": sparse.product,
        "trust": stores.trust,
        "monitoring": monitoring.cost,
        "detection": verification.detection,
        "faults": campaign.campaign,
    }
    on_a_gpu = {
        "gpu-kernel": gpu.kernel,
        "gpu-accuracy": gpu.accuracy,
        "gpu-shapes": gpu.shapes,
        "gpu-series": series.on_a_gpu,
        "gpu-zarr": gpu.stored,
        "gpu-residues": gpu_residues.squares,
        "gpu-antennas": integers.on_a_gpu,
        "gpu-3m": gpu_savings.three_products,
        "gpu-herk": gpu_savings.herk,
        "gpu-hemv": gpu_savings.hemv,
        "gpu-cholesky": partial(algebra.cholesky, device="cuda"),
        "gpu-csr": sparse.on_gpu,
    }
    default, suites = [name for name in suites if name != "faults"], suites | on_a_gpu
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(suites)} (default: all but faults and those for a GPU)",
    )
    parser.add_argument("--case", action="append", default=[], help="only the cases with this name")
    parser.add_argument("--first", type=int, metavar="N", help="only the first N cases of each suite")
    parser.add_argument("--seeds", type=_seeds, default=(), help="of the fault campaign, such as 7,100-399")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shrink", type=int, default=1, help="divide every length, to try the suites out")
    parser.add_argument("--folder", help="for the matrices (default: the temporary folder)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - suites.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")

    print(describe_machine())
    for name in arguments.suites or default:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            chosen = tuple(arguments.case), arguments.first, arguments.seeds
            suites[name](Bench(Path(folder), arguments.repeats, arguments.shrink, *chosen))


def _seeds(text: str) -> list[int]:
    spans = [list(map(int, part.split("-"))) for part in text.split(",")]
    return [seed for span in spans for seed in range(span[0], span[-1] + 1)]


if __name__ == "__main__":
    main()
