"""Every error derives from `DcgemmError` and from the built-in that a Python user would catch."""


class DcgemmError(Exception):
    """Base of all of dcgemm's errors."""


class InputError(DcgemmError):
    """The call cannot be carried out as given. The command line exits with status 2."""


class InputValueError(InputError, ValueError):
    """A shape, option or path has a value that does not work."""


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


class DamagedChunkError(RunError, ValueError):
    """A stored chunk is cut short, fails its checksum or does not decode."""


class MissingChunkError(RunError, FileNotFoundError):
    """A chunk is absent, and `missing="error"` was asked for."""


class StorageError(RunError, OSError):
    """A store refused a read or a write."""


class ClusterError(RunError, ConnectionError):
    """The scheduler cannot be reached, or no worker can run the job."""
