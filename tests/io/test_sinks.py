"""The contracts of `io/outputs/protocol.py` and `io/sink.py`, which every output and its sink must pass."""

import contextlib
import itertools

import numpy as np
import pytest
import zarr

from dcgemm.core.options import Options
from dcgemm.core.region import cells, index, whole
from dcgemm.io.checkpoint.keeper import held
from dcgemm.io.context import IOContext
from dcgemm.io.outputs.destination import open_output
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.source import read_whole
from tests.oracle import random

VALUES = random((10, 12))
ALL = whole(VALUES.shape)
CONTENTS = Contents(VALUES.shape, VALUES.dtype, ("i", "j"), {}, lambda: {"operands": {}}, depth=8)


def existing(store, **options):
    return zarr.create_array(
        store, **{"shape": VALUES.shape, "dtype": VALUES.dtype, "chunks": (4, 5), **options}
    )


# Each gives `out` and the options, for a path.
OUTPUTS = {
    "in memory": lambda path: (None, {}),
    "new": lambda path: (path, {}),
    "new, in compressed shards": lambda path: (
        path,
        {"chunks": (2, 3), "shards": (4, 6), "compressors": "zstd"},
    ),
    "new, in a group": lambda path: (path.with_suffix(".zarr") / "member", {}),
    "existing": lambda path: (existing(path), {}),
    "existing, v2": lambda path: (existing(path, zarr_format=2, order="F"), {}),
    "existing, in memory": lambda path: (existing({}), {}),
}


def in_this_thread(tasks):
    for item in tasks.items:
        tasks.deliver(item, tasks.function(item, IOContext()))


@pytest.fixture(params=OUTPUTS)
def writing(request, out):
    """Begin a run of one output, as often as it is called."""
    given, options = OUTPUTS[request.param](out)

    @contextlib.contextmanager
    def begin():
        output = open_output(given, Options.parse(options))
        with contextlib.ExitStack() as stack:
            leasing = lambda location: stack.enter_context(held(location))  # noqa: E731
            assert output.check(CONTENTS, leasing) is None
            yield output, stack.enter_context(output.writing(CONTENTS, (4, 5), leasing))

    return begin


def fill(sink, region, partial=None, factor=1):
    context = IOContext()
    for unit, target in sink.filling(region, partial, context):
        target[...] = factor * VALUES[index(unit)]
    return context.counts["bytes_written"]


def test_units_may_come_in_any_order_and_twice(writing):
    with writing() as (output, run):
        assert run.sink.layout == output.layout(CONTENTS, (4, 5))
        run.sink.check()
        units = list(cells(ALL, run.sink.layout.unit))[::-1]
        assert sum(fill(run.sink, unit) for unit in units) >= VALUES.nbytes
        fill(run.sink, units[0])
        np.testing.assert_array_equal(read_whole(run.result(), ALL, IOContext()), VALUES)
        run.seal(in_this_thread, None)
    np.testing.assert_array_equal(output.array()[...], VALUES)


def test_partial_sums_lie_beside_the_result_until_they_are_discarded(writing):
    with writing() as (_, run):
        sink, halves = run.sink, [range(4), range(4, 8)]
        unit = next(cells(ALL, sink.layout.unit))
        for factor, partial in enumerate([None, *halves], 1):
            fill(sink, unit, partial, factor)
        for factor, partial in enumerate(halves, 2):
            np.testing.assert_array_equal(
                sink.read_partial(unit, partial, IOContext()), factor * VALUES[index(unit)]
            )
        sink.discard([unit], halves)
        with pytest.raises((OSError, KeyError)):
            sink.read_partial(unit, halves[0], IOContext())
        np.testing.assert_array_equal(read_whole(run.result(), unit, IOContext()), VALUES[index(unit)])


def test_a_later_run_keeps_what_was_stored_and_not_forgotten(writing):
    with writing() as (output, run):
        first, second, third = itertools.islice(cells(ALL, run.sink.layout.unit), 3)
        for unit, partial in (first, None), (second, range(4)), (third, None):
            fill(run.sink, unit, partial)
        run.forget([third])
    with writing() as (_, run):
        assert run.kept(in_this_thread) == ({first: (None,), second: (range(4),)} if output.location else {})
