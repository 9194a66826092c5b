"""States the map of a function over arrays, which is a step of a job."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dcgemm.algorithms.blockwise import Blockwise, MapFunction
from dcgemm.api.arguments.dtypes import lengths, require_numbers
from dcgemm.api.call import Call
from dcgemm.core.arrays import DType
from dcgemm.core.limits import check_axes
from dcgemm.core.options import checked
from dcgemm.core.region import Shape
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.checkpoint.marker import read_marker
from dcgemm.io.checkpoint.provenance import record_in
from dcgemm.io.formats.array import carried
from dcgemm.io.labels import AxisLabel, Labels, coordinates, matched, name_axes, refuse_swapped
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Contents
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.metadata import Json, stored_attributes
from dcgemm.runtime.executor import Executor


def state_map(function: Any, given: Any, core: Any, key: Any, shape: Any, call: Call) -> Blockwise:
    if not callable(function):
        raise InputTypeError(f"function={function!r:.60} cannot be called")
    several = given if isinstance(given, tuple) else (given,)
    names = [f"x[{number}]" for number in range(len(several))] if isinstance(given, tuple) else ["x"]
    opened = [call.dense(name, x) for name, x in zip(names, several, strict=True)]
    for x in opened:
        check_axes(x.name, x.shape)
    cores = checked("core", core, partial(_cores, [x.shape for x in opened]))
    count = max(len(x.shape) - n for x, n in zip(opened, cores, strict=True))
    operands = [
        replace(x, axes=(*[None] * (count + n - len(x.shape)), *x.axes))
        for x, n in zip(opened, cores, strict=True)
    ]
    shape = None if shape is None else checked("shape", shape, lengths)
    leading = [x.source.layout.shape[:count] for x in operands] + ([] if shape is None else [shape[:count]])
    try:
        common = np.broadcast_shapes(*leading)
        if shape is not None and common != shape[:count]:
            raise ValueError
    except ValueError:
        raise InputValueError(
            f"the leading axes of a map's operands and result, {leading}, do not broadcast"
        ) from None

    mapped = MapFunction(function, tuple(carried(x.source) for x in operands), common)
    parameters = {
        "operation": "map",
        "core": cores,
        "key": None if key is None else checked("key", key, digest),
    }
    dtype = None if call.options.dtype is None else checked("dtype", call.options.dtype, np.dtype)
    if shape is None or dtype is None:
        found = _recorded_form(call, parameters, operands) or mapped.form(_executor(call, operands))
        shape, dtype = found[0] if shape is None else shape, found[1] if dtype is None else dtype
    require_numbers("the result", dtype)

    labels = _labels(operands, count, shape)
    unnamed = [f"{call.output.axis_prefix}axis_{axis}" for axis in range(len(shape))]
    dims = name_axes(labels, unnamed, call.options.dims)
    contents = Contents(shape, dtype.newbyteorder("="), dims, coordinates(labels, dims))
    parameters |= {"shape": shape, "dtype": dtype.name}
    return Blockwise(mapped, operands, parameters, contents, call.output, call.options)


def _cores(shapes: Sequence[Shape], core: Any) -> list[int]:
    cores = list(map(operator.index, core if isinstance(core, Sequence) else [core] * len(shapes)))
    if (
        not shapes
        or len(cores) != len(shapes)
        or not all(0 <= n <= len(x) for n, x in zip(cores, shapes, strict=True))
    ):
        raise ValueError(f"expected a number of last axes for each operand, whose shapes are {shapes}")
    return cores


def _recorded_form(call: Call, parameters: Json, operands: Sequence[Operand]) -> tuple[Shape, DType] | None:
    """Take the result's shape and type from an earlier run of this step, so that no worker is needed."""
    place = call.output.location
    if not place or parameters["key"] is None or call.options.dry_run or call.out.group.overwrite:
        return None
    marker = read_marker(place)
    with storage_errors(f"out: opening {place}"):
        record = marker.record if marker else record_in(stored_attributes(place))
    given = {x.name: x.describe() for x in operands}
    same = (
        not call.out.is_stale
        and parameters.items() <= record.items()
        and given.keys() == record["operands"].keys()
    )
    if same and all(x.items() <= record["operands"][name].items() for name, x in given.items()):
        return tuple(record["shape"]), np.dtype(record["dtype"])
    return None


def _executor(call: Call, operands: Sequence[Operand]) -> Executor | None:
    if not call.job or call.options.dry_run:
        return None
    for operand in operands:
        call.job.fingerprints.of(operand)  # before anything is read
    call.job.make_readable(operands)
    return call.job.executor(operands)


def _labels(operands: Sequence[Operand], count: int, shape: Shape) -> Labels:
    """The leading axes keep the operands' labels. The others keep the first one's, if their shape stays."""
    for first, second in itertools.combinations(operands, 2):
        refuse_swapped(f"{first.name} and {second.name}", first.labels[:count], second.labels[:count])
    labels = []
    for axis in range(count):
        spanning = (x.labels[axis] for x in operands if x.source.layout.shape[axis] == shape[axis])
        labels.append(functools.reduce(partial(matched, f"leading axis {axis}"), spanning, AxisLabel()))
    same = operands[0].source.layout.shape[count:] == shape[count:]
    return (*labels, *(operands[0].labels[count:] if same else [AxisLabel()] * (len(shape) - count)))
