"""The one page, which follows a scheduler's jobs, or holds the last state of one as a report."""

import json
import re
from importlib.resources import files
from string import Template
from typing import Any

VERSION = 1
"""Of the JSON. Keys may be added without changing it."""

_SCRIPTS = "format.js", "map.js", "timeline.js", "page.js"


def render(job: dict[str, Any] | None = None, within_dask: bool = False, own: bool = False) -> str:
    """Make the page. It is a job's `own` if the process that serves it also runs the jobs."""

    def read(name: str) -> str:
        return (files("dcgemm.dashboard") / "assets" / name).read_text("utf-8")

    given = {"version": VERSION, "jobs": job and [job], "within_dask": within_dask, "own": own}
    return Template(read("page.html")).substitute(
        style=read("page.css"),
        script="\n".join(map(read, _SCRIPTS)),
        given=json.dumps(given, allow_nan=False).replace("<", "\\u003c"),  # or a path could end the element
    )


def job_in(page: str) -> dict[str, Any]:
    """Find the job that a report holds. It is empty if the page is no report."""
    given = re.search(r'<script id="given" type="application/json">(\{"version": .*?)</script>', page)
    return dict((json.loads(given[1])["jobs"] or [{}])[0]) if given else {}
