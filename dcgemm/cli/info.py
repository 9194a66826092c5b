"""`dcgemm info`"""

import math
from typing import Any

from dask.utils import format_bytes

from dcgemm.api.arguments.operands import Opener
from dcgemm.cli.printing import show
from dcgemm.core.options import Options
from dcgemm.io.inspection import describe, describe_operand
from dcgemm.view_flags import with_views

_FOR_PROGRAMS = "version", "operands", "run", "result", "verification", "attrs", "coordinates", "applied"


def run(as_json: bool, **arguments: Any) -> None:
    options = with_views(arguments)
    path, parsed = options.pop("path"), Options.parse(options)
    facts = (
        describe(path, parsed)
        if isinstance(path, str)
        else describe_operand(Opener("the array", parsed, coordinates=True)(path))
    )
    made = facts.get("made")
    rows = {name: value for name, value in facts.items() if name != "made" and value is not None}
    rows |= {_text(name): value for name, value in rows.pop("attrs", {}).items() if name not in rows}
    rows["bytes"] = format_bytes(facts["bytes"])
    if "progress" in rows:
        rows["progress"] = f"{math.floor(100 * rows['progress'])}%"
    if isinstance(made, dict):
        rows["made by"] = f"dcgemm {made.get('version')}"
        rows |= {
            name: value for name, value in made.items() if name not in rows and name not in _FOR_PROGRAMS
        }
        rows["verified"] = "verification" in made
        for name, operand in made.get("operands", {}).items():
            rows[name] = f"{operand['path'] or 'in memory'}, {_text(operand['shape'])} {operand['dtype']}"
    show(as_json, facts, "\n".join(f"{name:<11} {_text(value)}" for name, value in rows.items()))


def _text(value: Any) -> str:
    text = f"({', '.join(map(str, value))})" if isinstance(value, list) else str(value)
    return text if text.isprintable() else ascii(text)  # a store's attributes must not steer the terminal
