"""Multiplies on workers that dask-jobqueue submits to Slurm, one job each. Run it again to resume.

    python deploy/slurm/jobqueue.py A.zarr B.zarr C.zarr --jobs 8

Run it from a folder that all nodes share. It needs `pip install dask-jobqueue cryptography`.
"""

import argparse
import socket

from dask_jobqueue import SLURMCluster

import dcgemm

parser = argparse.ArgumentParser(description="C = A·B on Slurm")
for name in ("a", "b", "out"):
    parser.add_argument(name)
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("--cores", type=int, default=16, help="of each job")
parser.add_argument("--memory", default="64GiB", help="of each job; dcgemm takes its budget from it")
given = parser.parse_args()

with SLURMCluster(
    cores=given.cores,
    processes=1,  # threads of one worker share its padded blocks
    memory=given.memory,
    walltime="4:00:00",
    job_extra_directives=["--requeue"],
    security=True,  # TLS, with a new key: without it, anyone who can reach a node could run code as you
    shared_temp_directory=".",  # the jobs read the key here
    scheduler_options={
        "host": socket.gethostname(),
        "dashboard_address": "127.0.0.1:8787",
        "preload": ["dcgemm.dashboard.serving"],
    },
    worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
) as cluster:
    cluster.scale(jobs=given.jobs)
    cluster.wait_for_workers(given.jobs)  # the plan is made for those that are there
    # The timeout is for a time when all the jobs are back in the queue.
    print(dcgemm.gemm(given.a, given.b, given.out, client=cluster, timeout=3600).report)
