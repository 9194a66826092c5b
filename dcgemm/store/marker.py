"""The two records that dcgemm keeps with an output. See docs/formats.md.

The marker exists while an output is unfinished. The attribute says how a finished one was made.
"""

from typing import Any

from dcgemm.store.location import Location, storage_errors

FORMAT = 1
ATTRIBUTE = "dcgemm"
RUN_FOLDER = ".dcgemm"
MARKER = f"{RUN_FOLDER}/run.json"


def write_marker(location: Location, run: str, description: dict[str, Any]) -> None:
    location.set_json(MARKER, {"format": FORMAT, "run": run, **description})


def read_marker(location: Location) -> dict[str, Any] | None:
    with storage_errors(f"reading {location}"):
        try:
            marker: dict[str, Any] | None = location.get_json(MARKER)
        except ValueError:  # torn by a power cut, but it still marks an unfinished output
            return {"run": None}
    return marker
