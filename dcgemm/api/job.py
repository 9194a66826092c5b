"""A job of several steps, each of which stores one array in a Zarr group."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, Unpack

from dcgemm.api.algebra.cholesky import cholesky, solve
from dcgemm.api.algebra.cov import cov
from dcgemm.api.algebra.einsum import dot, einsum
from dcgemm.api.call import Step
from dcgemm.api.gemm import gemm
from dcgemm.api.group_job import GroupJob
from dcgemm.api.hemm import hemm, symm
from dcgemm.api.herk import herk
from dcgemm.api.map import state_map
from dcgemm.api.quadform import quadform
from dcgemm.api.result import Result
from dcgemm.api.series import series
from dcgemm.api.transpose import transpose
from dcgemm.api.types import CallOptions, JobOptions, OperandLike, PathLike

P = ParamSpec("P")


def job(
    out: PathLike,
    *,
    name: str = "job",
    inputs: Mapping[str, OperandLike] | None = None,
    parameters: Mapping[str, Any] | None = None,
    **options: Unpack[JobOptions],
) -> "Job":
    """Begin a job of several steps, each of which stores one array in a Zarr group.

    Use it in a `with` statement. The steps share one lease, budget, progress bar and entry on the live
    page, and each input is fingerprinted once. The same program twice resumes.

    Parameters
    ----------
    out
        The path or URL of the group to create.
    name
        What the job is called on the live page and in the group's record.
    inputs, parameters
        The operands and the other values that decide the result, by name. If they are given, another call
        with the same `out` is refused before any step runs. A parameter is JSON or a NumPy array.
    **options
        The options of `gemm` that concern a whole job, which `JobOptions` lists.

    Returns
    -------
    Job
        Its methods are the steps.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> x = np.array([[2.0, 0, 0], [0, 0, 4]])
    >>> with dcgemm.job("out.zarr", name="whiten") as job:
    ...     r = job.herk(x, "covariance")
    ...     w = job.map(lambda r: np.linalg.inv(np.linalg.cholesky(r)), r, "weights", core=2, key="v1")
    ...     white = job.gemm(w, x, "white")
    >>> white.array[:]
    array([[1., 0., 0.],
           [0., 0., 1.]])
    """
    return Job(out, name, inputs, parameters, options)


def _as_step(operation: Callable[P, Result]) -> Callable[Concatenate["Job", P], Result]:
    signature = inspect.signature(operation)

    def step(self: "Job", /, *arguments: P.args, **keywords: P.kwargs) -> Result:
        bound = signature.bind(*arguments, **keywords)
        name = bound.arguments.get("out")
        bound.arguments["out"] = Step(partial(self._step, name, True), self, name)
        return operation(*bound.args, **bound.kwargs)

    step.__name__, step.__doc__ = (
        operation.__name__,
        f"Run `dcgemm.{operation.__name__}` as a step, whose name is `out`.",
    )
    return step


class Job(GroupJob):
    """The steps of a job, which `dcgemm.job` begins. Each runs when it is called, and returns its `Result`.

    `gemm`, `herk`, `hemm`, `symm`, `quadform`, `series`, `transpose`, `einsum`, `dot`, `cov`, `cholesky` and
    `solve` take the arguments of the functions of those names, with the name of an array in the group as
    `out`. A step that is named `work/…` is removed when the job is finished.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> with dcgemm.job("powers.zarr") as job:
    ...     square = job.gemm(np.eye(2), np.eye(2), "work/square")
    ...     job.attrs["shape"] = job.herk(square, "fourth").array.shape
    >>> list(job.group.array_keys()), job.group.attrs["shape"]
    (['fourth'], [2, 2])
    """

    gemm, herk, hemm, symm = _as_step(gemm), _as_step(herk), _as_step(hemm), _as_step(symm)
    quadform, series, transpose = _as_step(quadform), _as_step(series), _as_step(transpose)
    einsum, dot, cov = _as_step(einsum), _as_step(dot), _as_step(cov)
    cholesky, solve = _as_step(cholesky), _as_step(solve)

    def map(
        self,
        function: Callable[..., Any],
        x: "OperandLike | tuple[OperandLike, ...]",
        out: str,
        *,
        core: int | Sequence[int] = 0,
        key: Any = None,
        shape: Sequence[int] | None = None,
        **options: Unpack[CallOptions],
    ) -> Result:
        """Store a function of the last axes of an array, computed on the workers.

            result[i, …] = function(x[i, …])    for each index i of the leading axes

        Parameters
        ----------
        function
            It gets the last `core` axes whole, with any number of leading ones, and returns an array with
            the same leading axes. It may be called more than once for the same values.
        x
            An operand, or a tuple of them, whose leading axes broadcast, for as many arguments.
        out
            The name of the result in the group.
        core
            How many last axes the function needs whole: one number, or one for each operand.
        key
            Text or numbers that change whenever the function does. Without it, the step does not resume.
        shape
            The shape of the result. Unless it and `dtype` are given, a trial of the function finds them.
        **options
            The options that describe this array, such as `dtype`, `chunks` and `dims`.

        Returns
        -------
        Result
            The array, with the plan and the report of the step.

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> with dcgemm.job("spectra.zarr") as job:
        ...     values = job.map(np.linalg.eigvalsh, np.diag([3.0, 1.0])[None], "values", core=2, key=1)
        >>> values.array[:]
        array([[1., 3.]])
        """
        return self._step(out, key is not None, partial(state_map, function, x, core, key, shape), options)
