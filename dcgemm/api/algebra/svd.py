"""The leading singular values and vectors of an array."""

import contextlib
import operator
import time
from dataclasses import asdict, dataclass, replace
from typing import Any, Unpack

import numpy as np

from dcgemm.api.algebra.subspace import Subspace
from dcgemm.api.arguments.operands import WithCoordinates, with_numbers
from dcgemm.api.group_job import GroupJob
from dcgemm.api.program import Steps
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, PathLike
from dcgemm.core.options import Options, checked, count
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.scratch import scratch_location
from dcgemm.runtime.reporting.report import Report, combined

_MOST_ITERATIONS = 100


@dataclass(frozen=True, kw_only=True)
class SvdReport(Report):
    """The report of all the steps, with what the modes explain."""

    explained_variance: tuple[float, ...]  # s² / (rows − 1)
    explained_variance_ratio: tuple[float, ...]
    residual: float  # ‖A − u·s·vh‖ / ‖A‖


@dataclass(frozen=True, eq=False)
class Decomposition:
    """What `svd` returns.

    Attributes
    ----------
    u, vh
        The vectors, as results with the axes (`dim`, "mode") and ("mode", the others).
    s
        The singular values, largest first. It is None after a dry run.
    report
        That of all the steps. It also has each mode's `explained_variance` and `explained_variance_ratio`,
        and the `residual` over the norm of the data. The last two rest on an estimate from random probes.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> found = dcgemm.svd(np.diag([3.0, 4.0]), 2)
    >>> [round(share, 2) for share in found.report.explained_variance_ratio]
    [0.64, 0.36]
    """

    u: Result
    s: Any
    vh: Result
    report: SvdReport | None


def svd(
    x: OperandLike,
    k: int,
    out: PathLike | None = None,
    *,
    dim: int | str | None = None,
    center: bool = False,
    weights: "OperandLike | None" = None,
    iterations: int = 2,
    seed: int = 0,
    **options: Unpack[CallOptions],
) -> Decomposition:
    """Find the k largest singular values of an array, with their vectors, in 2·iterations + 2 passes.

        (x − mean)·weights ≈ u·diag(s)·vh

    The element of each mode in `vh` that has the largest modulus is real and positive.

    Parameters
    ----------
    x
        The data. A column that is all NaN is left out, and is NaN in `vh`. Any other NaN is an error.
    k
        The number of modes. Those beyond the rank have the value 0, to rounding.
    out
        The path or URL of a Zarr group for `u`, `s` and `vh`. Without it, they are given in memory.
    dim
        The axis of the rows, by number or by name; the first by default. The other axes are the columns.
    center
        Subtract each column's mean.
    weights
        A factor for each column, such as √cos(latitude). Named axes pair by name, and others broadcast.
    iterations
        More of them give more accurate modes where the values fall slowly.
    seed
        Of the random start.
    **options
        The options that concern a whole job, and `dtype`.

    Returns
    -------
    Decomposition
        It has `u`, `s`, `vh` and `report`.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> dcgemm.svd(np.diag([3.0, 5.0, 4.0]), 2).s.round(6).tolist()
    [5.0, 4.0]
    """
    numbers = (
        checked("k", k, count),
        checked("iterations", iterations, _iterations),
        checked("seed", seed, _seed),
    )
    problem, parsed = Subspace(*numbers, dim, bool(center), options.get("dtype")), Options.parse(options)
    inputs = {"x": WithCoordinates(x)} | ({} if weights is None else {"weights": WithCoordinates(weights)})
    parameters = asdict(problem) | {"dim": str(dim), "dtype": str(problem.dtype)}
    place = scratch_location(None, parsed) if out is None else out
    job = GroupJob(
        place, "svd", inputs, parameters, {name: value for name, value in options.items() if name != "dtype"}
    )
    found: dict[str, Result] = {}
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        if out is None:
            stack.callback(_remove, job)
        with job:
            steps = Steps(job, {name: with_numbers(x) for name, x in job._opened.items()}, "", None, options)

            def program(_: GroupJob) -> None:
                found.update(problem.program(steps))

            if job._group.finished:  # then it will not run, but its plans and labels are wanted
                job._plan(program, job._options)
            job.run(program)
        if job.planning:
            return Decomposition(found["u"], None, found["vh"], None)
        group: Any = job.group
        u, vh = (replace(found[name], array=group[name], _planned=None) for name in ("u", "vh"))
        if out is None:
            u, vh = (replace(result, array=np.asarray(result)) for result in (u, vh))
        s, total = group["s"][...], float(group.attrs["sum_of_squares"])
    shares = s.astype(float) ** 2 / (total or 1)
    report = SvdReport(
        **vars(combined([*job.reports.values()], time.perf_counter() - began)),
        explained_variance=tuple((s.astype(float) ** 2 / max(u.array.shape[0] - 1, 1)).tolist()),
        explained_variance_ratio=tuple(shares.tolist()),
        residual=float(group.attrs["residual"]),
    )
    return Decomposition(
        replace(u, report=u.report or report), s, replace(vh, report=vh.report or report), report
    )


def _remove(job: GroupJob) -> None:
    with storage_errors(f"removing {job._group.location}"):
        job._group.location.delete_all()


def _iterations(given: Any) -> int:
    if (
        not 0
        <= (number := int(given) if isinstance(given, str) else operator.index(given))
        <= _MOST_ITERATIONS
    ):
        raise ValueError(f"expected 0 to {_MOST_ITERATIONS}")
    return number


def _seed(given: Any) -> int:
    return (int(given) if isinstance(given, str) else operator.index(given)) % 2**64
