"""The verdict on a result."""

import math
from dataclasses import dataclass
from typing import Any

_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    """What `verify` found. It is true if the result passed.

    Attributes
    ----------
    ok
        Whether the result is right to within rounding.
    error
        The largest error that the probes saw, as a fraction of an element's Σ|a||b|. It is infinite if NaN
        or infinity is out of place, or if a value that must be zero is not.
    floor
        The largest lone error outside the bad blocks that could have gone unseen, as the same fraction.
    bad_blocks
        The parts that are wrong. Each is a tuple of slices that indexes the result.

    Examples
    --------
    >>> import dcgemm
    >>> verdict = dcgemm.verify([[2.0]], [[3.0]], [[7.0]])
    >>> bool(verdict), verdict.bad_blocks
    (False, ((slice(0, 1, None), slice(0, 1, None)),))
    """

    ok: bool
    error: float
    floor: float
    bad_blocks: tuple[tuple[slice, ...], ...]

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Give it as JSON, in which a block is a [start, stop] for each axis, and infinity is None."""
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
