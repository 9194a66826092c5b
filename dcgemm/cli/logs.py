"""The command line's log, on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed pipe is no reason to stop a job
            tqdm.write(self.format(record), sys.stderr)


@contextlib.contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    """Warnings and the live page's address, or all but debugging."""
    ours, handler = logging.getLogger("dcgemm"), _AboveTheBar()
    handler.setFormatter(logging.Formatter(f"{'%(asctime)s ' * verbose}dcgemm: %(message)s"))
    chatty = ours if verbose else logging.getLogger("dcgemm.page")
    with contextlib.ExitStack() as stack:
        stack.callback(chatty.setLevel, chatty.level)
        stack.callback(ours.removeHandler, handler)
        chatty.setLevel(logging.INFO)
        ours.addHandler(handler)
        yield
