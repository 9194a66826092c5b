"""The subcommands that write a result: `dcgemm gemm`, `herk` and the like."""

from typing import Any

import dcgemm
from dcgemm.api.result import shape_and_type
from dcgemm.cli.printing import show
from dcgemm.view_flags import with_views


def run(operation: str, out: str, as_json: bool, **arguments: Any) -> None:
    show_result(getattr(dcgemm, operation)(out=out, **with_views(arguments)), out, as_json)


def show_result(result: dcgemm.Result, out: str, as_json: bool) -> None:
    if result.report is None:
        show(as_json, result.plan.to_dict(), str(result.plan))
    else:
        show(
            as_json,
            result.report.to_dict(),
            f"{out}: {shape_and_type(result.array)} in {result.report}",
        )
