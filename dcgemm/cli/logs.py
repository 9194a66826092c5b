"""The command line's log, on standard error."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm


class _AboveTheBar(logging.Handler):
    """A command may run several jobs, but tells of their page once."""

    def __init__(self) -> None:
        super().__init__()
        self._told_of_page = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "dcgemm.page":
            if record.getMessage() == self._told_of_page:
                return
            self._told_of_page = record.getMessage()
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
