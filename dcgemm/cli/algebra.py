"""`dcgemm einsum` and `dcgemm svd`, whose arguments or results are unlike those of a product."""

from typing import Any

import dcgemm
from dcgemm.cli.printing import show
from dcgemm.cli.product import show_result
from dcgemm.errors import InputValueError
from dcgemm.view_flags import with_views


def run(operation: str, out: str, as_json: bool, **arguments: Any) -> None:
    (_einsum if operation == "einsum" else _svd)(out, as_json, **with_views(arguments))


def _einsum(
    out: str, as_json: bool, subscripts: str, operands: list[str], conjugate: tuple[int, ...], **options: Any
) -> None:
    if not set(conjugate) <= set(range(len(operands))):
        raise InputValueError(f"--conjugate: the operands are numbered 0 to {len(operands) - 1}")
    views = [dcgemm.open(x, storage_options=options["storage_options"]) for x in operands]
    given = (view.conj() if number in conjugate else view for number, view in enumerate(views))
    show_result(dcgemm.einsum(subscripts, *given, out=out, **options), out, as_json)


def _svd(out: str, as_json: bool, **arguments: Any) -> None:
    found = dcgemm.svd(out=out, **arguments)
    if not (report := found.report):
        show_result(found.u, out, as_json)
        return
    modes = enumerate(zip(found.s, report.explained_variance_ratio, strict=True))
    lines = [f"mode {number}: {value:.6g} ({share:.2%})" for number, (value, share) in modes]
    summary = "\n".join([f"{out}: u, s and vh in {report}", *lines, f"residual: {report.residual:.3g}"])
    show(as_json, report.to_dict() | {"s": found.s.tolist()}, summary)
