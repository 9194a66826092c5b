"""The verdict on a result."""

import math
from dataclasses import dataclass
from typing import Any

_NAMED = 3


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
