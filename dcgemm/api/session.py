"""Gets an operation its workers and its monitor, and its operands to where they can be read."""

import contextlib
from collections.abc import Iterator, Sequence

from dcgemm.core.options import Options
from dcgemm.dashboard.monitor import check_report, monitoring
from dcgemm.dashboard.state import Title
from dcgemm.io.operand import Operand
from dcgemm.io.storage.location import Location
from dcgemm.runtime.dask.client import connect
from dcgemm.runtime.dask.health import Roster
from dcgemm.runtime.dask.survey import WorkerInfo, resources_of, wait_for_offers
from dcgemm.runtime.events import Planned, Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.plan import Plan


@contextlib.contextmanager
def executor_for(
    operands: Sequence[Operand], options: Options, operation: str = "job", out: Location | None = None
) -> Iterator[Executor]:
    check_report(options)
    with connect(options) as client:
        roster, stored = Roster(client), [operand.stored for operand in operands if not operand.staging]
        offers, title = (
            wait_for_offers(roster, stored, options.timeout),
            _title(operands, options, operation, out),
        )
        with monitoring(title, options, resources_of(offers, options.memory).memory, roster) as monitor:
            yield Executor(roster, offers, options, monitor)


def note_finished(
    operands: Sequence[Operand], options: Options, operation: str, out: Location | None, plan: Plan
) -> None:
    """The log and the report of a call that finds its result made, and so has no workers."""
    check_report(options)
    with monitoring(_title(operands, options, operation, out), options, 0, None) as monitor:
        monitor(Planned(plan))
        monitor(Resumed(1, plan.flops))


def _title(operands: Sequence[Operand], options: Options, operation: str, out: Location | None) -> Title:
    places = {operand.name: ", ".join(operand.places) or None for operand in operands}
    return Title(operation, places, str(out) if out else None, options.run_id)


def look_for_gpus(executor: Executor) -> Sequence[WorkerInfo]:
    """Ask the workers again, now about their GPUs too."""
    executor.offers = wait_for_offers(executor.roster, (), executor.options.timeout, gpus=True)
    return executor.offers


@contextlib.contextmanager
def staged(operands: Sequence[Operand], executor: Executor) -> Iterator[None]:
    """Dask arrays can be read only inside this block."""
    with contextlib.ExitStack() as stack:
        for operand in operands:
            if operand.staging:
                stack.enter_context(operand.staging.staged(executor.roster, executor.options.timeout))
        yield
