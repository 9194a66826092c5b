"""`dcgemm profile`"""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from tqdm import tqdm

from dcgemm.api.arguments.dtypes import result_dtype
from dcgemm.api.profile import Point, crossover, gpu_is_faster, profile, sizes_up_to
from dcgemm.backends.cuda.gpu import Gpu, NoGpuError, find_gpu
from dcgemm.backends.cuda.timing import STAGES
from dcgemm.cli.printing import show
from dcgemm.core.options import Options
from dcgemm.errors import InputValueError, StorageError


def run(folder: str, largest: int, dtype: str, as_json: bool, **given: Any) -> None:
    options, arithmetic, place = Options.parse(given), result_dtype([], [], dtype), Path(folder)
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputValueError(f"cannot make the folder {folder}: {error.strerror}") from None
    gpu: Gpu | None
    try:
        gpu = find_gpu().kind
    except NoGpuError as error:
        gpu = None
        print(f"dcgemm: profiling the CPU alone: {error}", file=sys.stderr)

    threads, sizes = options.threads or CPU_COUNT, sizes_up_to(largest)
    measured = profile(sizes, arithmetic, gpu, {"threads": threads, "precision": options.precision})
    points = list(tqdm(measured, total=len(sizes), unit="size", leave=False, disable=None))
    figures = {
        "dtype": arithmetic.name,
        "precision": options.precision,
        "threads": threads,
        "gpu": gpu and gpu.name,
        "crossover": crossover(points, gpu_is_faster),
        "auto_crossover": crossover(points, lambda point: point.auto == "cuda"),
        "sizes": [asdict(point) for point in points],
    }
    title = f"{arithmetic.name} on {threads} cores" + (f" and an {gpu.name}" if gpu else "")
    text = "\n\n".join([f"{title}, in milliseconds", _table(points), *([_verdict(figures)] if gpu else [])])
    try:
        (place / "profile.txt").write_text(text + "\n", "utf-8")
        (place / "profile.json").write_text(json.dumps(figures, indent=2) + "\n", "utf-8")
        _plot(points, title, place / "profile.png")
    except OSError as error:
        raise StorageError(f"cannot write the profile to {folder}: {error}") from error
    show(as_json, figures, text)


def _table(points: Sequence[Point]) -> str:
    rows = []
    for point in points:
        seconds = {"CPU": point.cpu.seconds, "CPU model": point.cpu.modelled_seconds}
        if point.cuda and point.stages:
            seconds |= {"GPU": point.cuda.seconds, "GPU model": point.cuda.modelled_seconds}
            seconds |= {stage.replace("_", " "): point.stages[stage] for stage in STAGES}
        times = {name: f"{1e3 * value:.2f}" for name, value in seconds.items()}
        rows.append({"n": str(point.size), **times, "auto": point.auto})
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(" ".join(f"{cell:>9}" for cell in line) for line in lines)


def _verdict(figures: dict[str, Any]) -> str:
    measured, chosen = (
        f"from n = {figures[key]}" if figures[key] else "at none of the largest sizes"
        for key in ("crossover", "auto_crossover")
    )
    return f'The GPU is faster {measured}. device="auto" takes it {chosen}.'


def _plot(points: Sequence[Point], title: str, path: Path) -> None:
    try:
        from dcgemm.cli.profile_plot import draw
    except ImportError:
        print('dcgemm: no plot is drawn without Matplotlib. Install "dcgemm[plot]"', file=sys.stderr)
    else:
        draw(points, title).savefig(path, dpi=120)
