"""The file of `report=`. It never passes for another call's, and no run's report is lost to a mere retry."""

import logging
import os
import time
from pathlib import Path
from typing import Any

from dcgemm.dashboard.page import job_in, render
from dcgemm.dashboard.state import JobState, Title
from dcgemm.errors import InputValueError

log = logging.getLogger(__name__)


def check_writable(report: str) -> None:
    """Refuse a report that cannot be written before the job, which may take hours."""
    path = Path(report)
    if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}{os.sep}", os.W_OK):
        raise InputValueError(f"report ({path}) cannot be written. Name a file in a folder that exists")


def write_report(report: str, job: dict[str, Any], computed: bool) -> None:
    """Write a job's report. If it `computed` nothing, that of a run which did is kept or moved aside."""
    path = Path(report)
    try:
        if not computed and (earlier := _job_at(path)) and earlier["tasks"]:
            same = all(earlier[key] == job[key] for key in ("operation", "out", "run_id", "state"))
            if same and job["state"] == "finished" and job["out"]:
                return
            path.replace(path.with_suffix(f".earlier{path.suffix}"))
        path.write_text(render(job), "utf-8")
    except OSError as error:
        log.warning("the report was not written: %s", error)


def report_refusal(report: str, operation: str, cause: str, since: float) -> None:
    """Say that a command which began at this time was refused, unless its job has said so."""
    if _job_at(Path(report)).get("started", since) < since:
        job = JobState(Title(operation, None, None), since).to_dict(time.time() - since, "failed", cause)
        write_report(report, job, computed=False)


def _job_at(path: Path) -> dict[str, Any]:
    """Read the job of a report. It is empty if there is no such file, or that is not one of ours."""
    try:
        return job_in(path.read_text("utf-8"))
    except (OSError, ValueError):
        return {}
