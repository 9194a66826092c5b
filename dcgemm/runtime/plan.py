"""What every operation's plan has in common."""

from typing import Any, Protocol


class Plan(Protocol):
    """It also prints for people."""

    @property
    def flops(self) -> int: ...

    @property
    def blocks(self) -> int: ...

    @property
    def device(self) -> str: ...

    @property
    def sums(self) -> str:
        """What the range of a stored partial sum stands for."""

    def to_dict(self) -> dict[str, Any]:
        """JSON, with at least `tasks`, `peak_memory`, `bytes_read` and `occupancy`."""
