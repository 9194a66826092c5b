"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from dcgemm.runtime.events import Event, Listener, TaskEnded, WorkerLeft

_STYLE = "{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {elapsed} gone, {remaining} left"


@contextlib.contextmanager
def bar(total: int, unit: str, shown: bool | None, done: int = 0) -> Iterator[Callable[[int], object]]:
    """By default it shows on a terminal only, and only once the job has taken half a second."""
    with tqdm(
        total=total,
        initial=done,
        unit=unit,
        unit_scale=True,
        smoothing=0,  # products end in bursts, so a moving average would jump about
        bar_format=_STYLE,
        disable=None if shown is None else not shown,
        delay=0 if shown else 0.5,
        file=sys.stderr,
    ) as shown_bar:
        yield shown_bar.update


@contextlib.contextmanager
def progress_bar(flops: int, done: int, shown: bool | None) -> Iterator[Listener]:
    with bar(flops, "FLOP", shown, done) as advance:

        def listen(event: Event) -> None:
            if isinstance(event, TaskEnded):
                advance(event.flops)
            elif isinstance(event, WorkerLeft):
                advance(-event.flops_lost)

        yield listen
