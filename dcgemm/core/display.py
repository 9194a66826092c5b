"""Named rows of text, for a terminal or a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from html import escape


def html_table(title: str, rows: Mapping[str, object]) -> str:
    """In the notebook's own style. Empty rows are left out."""
    left = 'style="text-align: left"'
    cells = (
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(str(text))}</td></tr>"
        for name, text in rows.items()
        if text
    )
    head = f'<tr><th colspan="2" {left}>{escape(title)}</th></tr>'
    return f"<table><thead>{head}</thead><tbody>{''.join(cells)}</tbody></table>"


class PrintedPlan(ABC):
    @abstractmethod
    def _rows(self) -> Mapping[str, object]: ...

    def __repr__(self) -> str:
        return "\n".join(f"{name:<13}{text}" for name, text in self._rows().items() if text)

    def _repr_html_(self) -> str:
        return html_table("dcgemm plan", self._rows())
