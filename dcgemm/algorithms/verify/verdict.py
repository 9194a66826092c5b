"""The verdict on a result, and how a stated product gets one."""

import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.verify.sketch import Claim, Matrix
from dcgemm.algorithms.verify.stage import Findings, examine
from dcgemm.algorithms.verify.tolerance import Tolerance
from dcgemm.core.region import index
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.triangles import Mirrored, Weighted
from dcgemm.runtime.events import Verified
from dcgemm.runtime.executor import Executor

REDUCED_IS_UNCHECKED = (
    "verify needs the whole product, which a reduction never stores. Verify a slice of it instead"
)
_NAMED = 3
_FP16_TERM = 2**-10  # the relative error of a·b, when both are rounded to 11 bits


@dataclass(frozen=True)
class Verdict:
    """`error` and `floor` are fractions of an element's Σ|a||b|. docs/verification.md defines them."""

    ok: bool
    error: float  # the largest that the probes saw; infinite if it has no such size
    floor: float  # outside the bad blocks, the largest lone error that could have gone unseen
    bad_blocks: tuple[tuple[slice, ...], ...]  # each indexes the result

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """As JSON: a block is a [start, stop] for each axis, and infinity is None."""
        error, floor = (value if math.isfinite(value) else None for value in (self.error, self.floor))
        blocks = [[[span.start, span.stop] for span in block] for block in self.bad_blocks]
        return {"ok": self.ok, "error": error, "floor": floor, "bad_blocks": blocks}

    def __str__(self) -> str:
        seen = f"The largest error seen is {self.error:.1e} of Σ|a||b|"
        if not math.isfinite(self.error):
            seen = "NaN or infinity is out of place, or a value that must be zero is not"
        figures = f"{seen}. The detection floor is {self.floor:.1e}."
        if self.ok:
            return f"The result passed its check. {figures}"
        named = ", ".join(
            f"[{', '.join(f'{span.start}:{span.stop}' for span in block) or '()'}]"
            for block in self.bad_blocks[:_NAMED]
        )
        more = len(self.bad_blocks) - _NAMED
        return f"The result is wrong in {named}{f' and {more} more' if more > 0 else ''}. {figures}"


def verify_product(
    product: Product, result: Source, executor: Executor, *, held: int = 0, on_gpu: bool = False
) -> Verdict:
    """Check `result`, which has its stored shape. `held` bytes of the budget are taken already."""
    in_fp16 = executor.options.precision == "fast" and product.dtype == np.complex64  # its only route
    tolerance = Tolerance.of(product.dtype, result.dtype, product.depth, product.alpha, _FP16_TERM * in_fp16)
    if on_gpu or executor.options.device == "cuda":  # cuBLAS may add all of K in one chain
        tolerance = replace(tolerance, drift=product.depth / 2 * float(np.finfo(product.dtype).eps))
    *batch, free, depth = range(len(product.shape))
    a = Matrix(product.a.source, product.a.conjugate)
    b = Matrix(AxesView(product.b.source, (*batch, depth, free)), product.b.conjugate)
    claim = Claim(
        factors=(a, b) if product.depth else (),
        addend=Matrix(product.addend.source) if product.addend else None,
        result=Matrix(AxesView(result, product.out_axes)),
        alpha=product.alpha,
        beta=product.beta,
        tolerance=tolerance,
        seed=secrets.randbits(128),
    )
    found = Findings()
    for part, problem in (
        _by_triangle(claim, product) if product.uplo in ("L", "U") else [(claim, product.problem)]
    ):
        found.add(examine(part, problem, executor, held))
    verdict = Verdict(
        not found.bad, found.error, found.floor, tuple(product.stored(index(b)) for b in found.bad)
    )
    executor.emit(Verified(verdict.ok, str(verdict)))
    return verdict


def _by_triangle(claim: Claim, product: Product) -> Iterator[tuple[Claim, Problem]]:
    """The named triangle, mirrored, must be the whole product. The other must be c's, or zero."""

    def viewed(view: Callable[[Source], Source], **changes: Any) -> tuple[Claim, Problem]:
        addend = claim.addend and Matrix(view(claim.addend.source))
        part = replace(claim, addend=addend, result=Matrix(view(claim.result.source)), **changes)
        depth = product.depth if part.factors else 0
        return part, replace(product.problem, depth=depth, c=addend.source.layout if addend else None)

    lower, widest = product.uplo == "L", np.result_type(product.dtype, claim.result.source.dtype)
    yield viewed(lambda source: Mirrored(source, lower, conjugate=True, real_diagonal=False))
    yield viewed(lambda source: Weighted(source, lower, named=0, other=1, arithmetic=widest), factors=())
