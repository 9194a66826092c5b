"""A command's outcome, for people or for programs."""

import json
from typing import Any


def show(as_json: bool, figures: dict[str, Any], text: str) -> None:
    print(json.dumps(figures) if as_json else text)
