"""What each subcommand does and prints."""

import json
from typing import Any

from dask.system import CPU_COUNT
from dask.utils import format_bytes

from dcgemm.cli.demo import run_demo
from dcgemm.ops import convert as converting
from dcgemm.ops.gemm import gemm as multiply
from dcgemm.ops.operands import result_dtype
from dcgemm.ops.sizing import plan_sizes
from dcgemm.runtime.survey import limit_for
from dcgemm.spec.options import Options
from dcgemm.spec.resources import Fleet
from dcgemm.store.inspection import describe


def gemm(out: str, as_json: bool, **arguments: Any) -> None:
    result = multiply(out=out, **arguments)
    if result.report is None:
        _show(as_json, result.plan.to_dict(), str(result.plan))
    else:
        _show(
            as_json,
            result.report.to_dict(),
            f"{out}: {result.array.shape} {result.array.dtype} in {result.report}",
        )


def plan(
    shape: list[int],
    batch: int | None,
    workers: int,
    threads: int | None,
    memory: int,
    dtype: str,
    chunk: int,
    gflops: float | None,
    as_json: bool,
) -> None:
    m, n, k = shape
    fleet = Fleet((threads or CPU_COUNT,) * workers, memory, remote=workers > 1)
    sizes = (batch, m, n) if batch else (m, n)
    made = plan_sizes(sizes, k, result_dtype([], [], dtype), chunk, fleet, gflops and gflops * 1e9)
    figures = made.to_dict()
    limit = limit_for(figures["peak_memory"])
    advice = f"{'request':<13}a Dask memory limit of {format_bytes(limit)} or more for each worker"
    _show(as_json, figures | {"worker_memory_limit": limit}, f"{made}\n{advice}")


def info(path: str, as_json: bool, **options: Any) -> None:
    facts = describe(path, Options.parse(options))
    made = facts.get("made")
    rows = {name: value for name, value in facts.items() if name != "made" and value is not None}
    rows["bytes"] = format_bytes(facts["bytes"])
    if isinstance(made, dict):
        rows["made by"] = f"dcgemm {made.get('version')}"
        rows |= {name: value for name, value in made.items() if name not in ("format", "version", "operands")}
        for name, operand in made.get("operands", {}).items():
            rows[name] = f"{operand['path'] or 'in memory'}, {_text(operand['shape'])} {operand['dtype']}"
    _show(as_json, facts, "\n".join(f"{name:<11}{_text(value)}" for name, value in rows.items()))


def convert(
    source: str,
    out: str,
    dtype: str | None,
    shape: list[tuple[int, ...]] | None,
    offset: int,
    order: str,
    as_json: bool,
    **options: Any,
) -> None:
    lengths = None if shape is None else tuple(length for given in shape for length in given)
    parsed = Options.parse(options)
    array = converting.convert(source, out, converting.RawFormat(dtype, lengths, offset, order), parsed)
    summary = f"{out}: {array.shape} {array.dtype} in chunks of {array.chunks}"
    _show(as_json, describe(out, parsed), summary)


def demo(size: int, as_json: bool, **options: Any) -> None:
    figures = run_demo(size, Options.parse(options), say=(lambda line: None) if as_json else print)
    if as_json:
        print(json.dumps(figures))


def _show(as_json: bool, figures: dict[str, Any], text: str) -> None:
    print(json.dumps(figures) if as_json else text)


def _text(value: Any) -> str:
    text = f"({', '.join(map(str, value))})" if isinstance(value, list) else str(value)
    return text if text.isprintable() else ascii(text)  # a store's attributes must not steer the terminal
