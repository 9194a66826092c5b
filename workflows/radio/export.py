"""Files in other programs' formats. Each appears whole, and replaces only an earlier copy of itself."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dcgemm.core.options import checked
from dcgemm.errors import InputValueError, OutputExistsError, StorageError

from ..workflow import Workflow


@dataclass(frozen=True)
class Export:
    name: str
    path: Path
    mark: str  # stands in the file, and says which output it was made from

    @classmethod
    def checked(
        cls, workflow: Workflow, name: str, given: Any, mark_in: Callable[[Path], Any], *others: Any
    ) -> "Export":
        """Refuse a place that cannot be written, before any computing. `others` are files that are read."""
        path = Path(os.path.realpath(os.path.expanduser(given)))
        if not path.parent.is_dir() or path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputValueError(
                f"{name}={str(given)!r}: expected a file in a folder that exists and can be written"
            )
        for place in (
            workflow.path,
            *workflow.paths,
            *map(os.path.realpath, filter(None, [workflow.plot, *others])),
        ):
            if path.is_relative_to(place) or Path(place).is_relative_to(path):
                raise InputValueError(
                    f"{name} ({path}) is or lies inside {place}, and would destroy it. Choose another"
                )
        mark = f"dcgemm 1 {hashlib.sha256(workflow.path.encode()).hexdigest()[:16]}"
        if path.exists() and not workflow.options.overwrite:
            with contextlib.suppress(OSError, KeyError):
                if mark_in(path) == mark:
                    return cls(name, path, mark)
            raise OutputExistsError(
                f"{name}: {path} exists, and was not made from this output. Pass overwrite"
            )
        return cls(name, path, mark)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        partial = self.path.with_name(f".{self.path.name}.partial")
        try:
            partial.unlink(missing_ok=True)  # of a run that was killed
            yield partial
            os.replace(partial, self.path)
        except OSError as error:
            raise StorageError(
                f"{self.name}: writing {self.path}: {error}. The same call tries again"
            ) from error
        finally:
            partial.unlink(missing_ok=True)


def beside(out: Any, file: Any) -> Any:
    """Keep the group beside an exported file unless it has a place, so that a run can resume."""
    if file is not None:
        file = checked("the exported file", file, os.fspath)
    return f"{file}.zarr" if out is None and file is not None else out
