"""The two records that dcgemm keeps with an output. See docs/formats.md.

The marker exists while an output is unfinished. The attribute says how a finished one was made.
"""

from typing import Any

from dcgemm.errors import StorageError
from dcgemm.store.location import Location, storage_errors

FORMAT = 1
ATTRIBUTE = "dcgemm"
RUN_FOLDER = ".dcgemm"
MARKER = f"{RUN_FOLDER}/run.json"


def begin_run(location: Location, run: str, description: dict[str, Any]) -> None:
    """Take the location over. An earlier run that is still alive fails at its next write."""
    location.set_json(MARKER, {"format": FORMAT, "run": run, **description})
    if location.folder:
        for other in (location.folder / RUN_FOLDER).glob("*/"):
            location.delete_folder(f"{RUN_FOLDER}/{other.name}")
        (location.folder / RUN_FOLDER / run).mkdir()


def check_run(location: Location, run: str) -> None:
    if (read_marker(location) or {}).get("run") != run:
        raise StorageError(f"out: {location} is missing, or another run has taken it over")


def read_marker(location: Location) -> dict[str, Any] | None:
    with storage_errors(f"reading {location}"):
        try:
            marker: dict[str, Any] | None = location.get_json(MARKER)
        except ValueError:  # torn by a power cut, but it still marks an unfinished output
            return {"run": None}
    return marker
