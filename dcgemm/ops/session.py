"""Gets workers for an operation, and its operands to where they can read them."""

import contextlib
from collections.abc import Iterator, Sequence

from dcgemm.ops.operands import Input
from dcgemm.runtime.cluster import connect
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.roster import Roster
from dcgemm.runtime.survey import Offer, wait_for_offers
from dcgemm.spec.options import Options


@contextlib.contextmanager
def executor_for(operands: Sequence[Input], options: Options) -> Iterator[Executor]:
    with connect(options) as client:
        roster, stored = Roster(client), [operand.stored for operand in operands if not operand.staging]
        yield Executor(roster, wait_for_offers(roster, stored, options.timeout), options, lambda _: None)


def look_for_gpus(executor: Executor) -> Sequence[Offer]:
    """Ask the workers again, now about their GPUs too."""
    executor.offers = wait_for_offers(executor.roster, (), executor.options.timeout, gpus=True)
    return executor.offers


@contextlib.contextmanager
def staged(operands: Sequence[Input], executor: Executor) -> Iterator[None]:
    """Dask arrays can be read only inside this block."""
    with contextlib.ExitStack() as stack:
        for operand in operands:
            if operand.staging:
                stack.enter_context(operand.staging.staged(executor.roster, executor.options.timeout))
        yield
