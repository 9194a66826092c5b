"""The state of a job that is too large to run, made from its real plan."""

import itertools
from collections import Counter

import zarr

import dcgemm
from dcgemm.core.region import size_of
from dcgemm.dashboard.state import JobState, Title
from dcgemm.runtime.reporting import events


def a_million_blocks(folder, shares):
    """Its plan, and its JSON after so many shares. Each takes a minute, and every tenth is lost."""
    a, b = (
        zarr.create_array(folder / name, shape=shape, chunks=(512, 512), dtype="complex64")
        for name, shape in (("a", (2**21, 512)), ("b", (512, 2**21)))
    )
    plan = dcgemm.gemm(a, b, folder / "out", chunks=1024, memory="96MiB", threads=2, dry_run=True).plan
    state, now = JobState(Title("gemm", None, None), 0), 0
    state.apply(events.StepBegan("", {}, plan), now)
    state.apply(events.Resumed(0, 0), now)
    state.apply(events.StageBegan("multiply", planned=True), now)
    for number, turn in enumerate(itertools.islice(plan.assignments(), shares)):
        share, worker, now = turn.share, f"worker {number // 10}", now + 60
        flops, wall = 8 * size_of(share.patch) * len(share.depth), 60 * 10**9
        for event in (
            events.WorkerJoined(worker, 1),
            events.WorkTaken(worker, share, share),
            events.TaskEnded(worker, "product", flops, share, share.patch),
            events.Metered(worker, Counter({"clock": wall, "running product": wall})),
            events.WorkerLeft(worker, flops) if number % 10 == 9 else events.WorkDone(worker, share),
            events.Polled(),
        ):
            state.apply(event, now)
    return plan, state.to_dict(now)
