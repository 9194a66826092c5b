"""The progress bar."""

import contextlib
import sys
from collections.abc import Iterator

from tqdm import tqdm

from dcgemm.runtime.events import Event, Listener, TaskEnded, WorkerLeft


@contextlib.contextmanager
def progress_bar(flops: int, shown: bool | None) -> Iterator[Listener]:
    """By default it shows on a terminal only, and only once the job has taken half a second."""
    disable, delay = (None, 0.5) if shown is None else (not shown, 0)
    style = "{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {elapsed} gone, {remaining} left"
    with tqdm(
        total=flops,
        unit="FLOP",
        unit_scale=True,
        smoothing=0.05,
        bar_format=style,
        disable=disable,
        delay=delay,
        file=sys.stderr,
    ) as bar:

        def listen(event: Event) -> None:
            if isinstance(event, TaskEnded):
                bar.update(event.flops)
            elif isinstance(event, WorkerLeft):
                bar.update(-event.flops_lost)

        yield listen
