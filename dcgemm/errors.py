"""Every error derives from `DcgemmError` and from the built-in that a Python user would catch."""


class DcgemmError(Exception):
    """The base of all of dcgemm's errors. Each is also the built-in error that one would catch.

    Examples
    --------
    >>> import dcgemm
    >>> try:
    ...     dcgemm.gemm([1.0, 2.0], [1.0, 2.0, 3.0])
    ... except dcgemm.DcgemmError as error:
    ...     print(isinstance(error, ValueError), error)
    True a has shape (2,), and b has shape (3,): the inner lengths 2 and 3 differ
    """


class InputError(DcgemmError):
    """The call cannot be carried out as given. The command line exits with status 2."""


class InputValueError(InputError, ValueError):
    """A shape, option or path has a value that does not work."""


class OverBudgetError(InputValueError):
    """No plan fits the budget. `least` is the least that might, or 0 if the planner cannot tell."""

    def __init__(self, budget: int, least: int, cause: str, option: str = "memory") -> None:
        super().__init__(budget, least, cause, option)
        self.budget, self.least, self.cause, self.option = budget, least, cause, option

    def __str__(self) -> str:
        from dask.utils import format_bytes  # not at the top: `dcgemm --help` must be quick

        return (
            f"a {self.option.replace('_', ' ')} budget of {format_bytes(self.budget)} is too small: "
            f'{self.cause}. The least that works is {self.option}="{-(-self.least >> 20)}MiB", '
            "if each worker has that much to give"
        )


class InputIndexError(InputError, IndexError):
    """An index lies outside a view."""


class InputTypeError(InputError, TypeError):
    """An operand or option is of the wrong kind."""


class InputNotFoundError(InputError, FileNotFoundError):
    """An operand does not exist, or a worker cannot see it."""


class OutputExistsError(InputError, FileExistsError):
    """Something that must not be replaced lies where the output should go."""


class RunError(DcgemmError):
    """The run failed, and left no finished output. The command line exits with status 1."""


class ComputeError(RunError, RuntimeError):
    """A task failed, or a result failed its check."""


class OperandChangedError(ComputeError):
    """An operand is not as it was when the job first read it."""

    @classmethod
    def of(cls, name: str, place: str | None) -> "OperandChangedError":
        return cls(
            f"{name}{f' ({place})' if place else ''} changed during the run, so the result was not finished. "
            "When it is at rest, start afresh with overwrite=True (--overwrite)"
        )


class DamagedChunkError(RunError, ValueError):
    """A stored chunk is cut short, fails its checksum or does not decode."""


class MissingChunkError(RunError, FileNotFoundError):
    """A chunk is absent, and `missing="error"` was asked for."""


class StorageError(RunError, OSError):
    """A store refused a read or a write."""


class ClusterError(RunError, ConnectionError):
    """The scheduler cannot be reached, or no worker can run the job."""


class WorkerUnavailableError(RunError):
    """A worker cannot take part for now. The executor gives its work to another, so no caller sees this."""
