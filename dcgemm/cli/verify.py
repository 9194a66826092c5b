"""`dcgemm verify`"""

from typing import Any

from dcgemm.api.verify import verify
from dcgemm.cli.printing import show
from dcgemm.errors import ComputeError
from dcgemm.view_flags import with_views


def run(result: str, as_json: bool, **arguments: Any) -> None:
    verdict = verify(result=result, **with_views(arguments))
    show(as_json, verdict.to_dict(), str(verdict))
    if not verdict.ok:
        raise ComputeError(f"{result} failed its check")
