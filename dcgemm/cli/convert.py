"""`dcgemm convert`"""

from typing import Any

from dcgemm.api.convert import RawFormat, convert
from dcgemm.cli.printing import show
from dcgemm.core.options import Options
from dcgemm.io.inspection import describe
from dcgemm.view_flags import with_views


def run(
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
    options = with_views({"source": source} | options)
    convert(options.pop("source"), out, RawFormat(dtype, lengths, offset, order), **options)
    facts = describe(out, Options.parse(options))
    entries = f" with {facts['entries']:,} entries" if "entries" in facts else ""
    summary = (
        f"{out}: {tuple(facts['shape'])} {facts['dtype']}{entries} in chunks of {tuple(facts['chunks'])}"
    )
    show(as_json, facts, summary)
