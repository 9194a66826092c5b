"""Named rows of text, for a terminal or a notebook."""

from collections.abc import Mapping
from html import escape


def html_table(title: str, rows: Mapping[str, object]) -> str:
    """Make a table in the notebook's own style. Empty rows are left out."""
    left = 'style="text-align: left"'
    cells = (
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(str(text))}</td></tr>"
        for name, text in rows.items()
        if text
    )
    head = f'<tr><th colspan="2" {left}>{escape(title)}</th></tr>'
    return f"<table><thead>{head}</thead><tbody>{''.join(cells)}</tbody></table>"
