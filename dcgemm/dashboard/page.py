"""The one page, which follows a scheduler's jobs, or holds the last state of one as a report."""

import json
from importlib.resources import files
from string import Template
from typing import Any

VERSION = 1
"""Of the JSON. Keys may be added without changing it."""

_SCRIPTS = "format.js", "map.js", "timeline.js", "page.js"


def render(job: dict[str, Any] | None = None, within_dask: bool = False) -> str:
    def read(name: str) -> str:
        return (files("dcgemm.dashboard") / "assets" / name).read_text("utf-8")

    given = {"version": VERSION, "jobs": job and [job], "within_dask": within_dask}
    return Template(read("page.html")).substitute(
        style=read("page.css"),
        script="\n".join(map(read, _SCRIPTS)),
        given=json.dumps(given, allow_nan=False).replace("<", "\\u003c"),  # or a path could end the element
    )
