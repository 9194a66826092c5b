"""`dcgemm gemm`"""

from typing import Any

from dcgemm.cli.printing import show
from dcgemm.ops.gemm import gemm


def run(out: str, as_json: bool, **arguments: Any) -> None:
    result = gemm(out=out, **arguments)
    if result.report is None:
        show(as_json, result.plan.to_dict(), str(result.plan))
    else:
        show(
            as_json,
            result.report.to_dict(),
            f"{out}: {result.array.shape} {result.array.dtype} in {result.report}",
        )
