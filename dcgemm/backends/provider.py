"""How a family of back ends describes itself to the registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dcgemm.backends.cuda.gpu import Gpu
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Backend
from dcgemm.backends.series.expansions import Expansions
from dcgemm.core.arrays import DType
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Shape


@dataclass(frozen=True)
class Triangle:
    """Says that one factor is a Hermitian or symmetric matrix, of which one triangle is stored."""

    side: Side
    lower: bool
    conjugate: bool


@dataclass(frozen=True)
class Streamed:
    """Says that one factor is large and the other a few vectors, so one block uses each element."""

    side: Side
    conjugate: bool


@dataclass(frozen=True)
class Request:
    """What a product asks of a back end."""

    dtype: DType
    shape: Shape  # (*batch, M, N)
    depth: int
    given: tuple[DType, ...] = ()  # the types in which A and B reach the pads
    method: str = "auto"
    fast: bool = False  # factors may be rounded to half precision, and residues need no guard
    bulky: bool = False  # pads of whole chunks would be large, so they should stay as narrow as they can
    reduction: Reduction | None = None  # the back end must be a `Reducer`
    expansions: Expansions | None = None  # the product is a series
    triangle: Triangle | None = None  # the back end must be a `Hemv`
    streamed: Streamed | None = None  # the back end may be a `Streamer`
    exact: bool = False  # the factors are integers of at most 8 bits, and their sums should not be rounded

    @property
    def is_plain(self) -> bool:
        """Whether it asks for no more than a `Backend` does."""
        return not (self.reduction or self.expansions or self.triangle)

    @property
    def wants_integers(self) -> bool:
        """Whether a back end on integer units must be taken if there is one, whatever it costs."""
        return self.method == "residues" or (self.exact and self.method != "3m")


@dataclass(frozen=True)
class Accuracy:
    """The errors that a back end may add to those of ordinary sums in panels."""

    term_error: float = 0  # the relative error of one product of two elements
    one_chain: bool = False  # it may add all of K in one chain


@dataclass(frozen=True)
class Provider:
    """A family of back ends for one device.

    `probe` runs on each worker, with its GPU if one was found. It returns what the family needs to know of
    the hardware, as a value that sorts weakest first, or None if the family cannot run there. A plan is made
    for the weakest worker, so that all give the same bits.
    """

    name: str
    device: str  # "cpu" or "cuda"
    probe: Callable[[Gpu | None], Any]
    offer: Callable[[Request, Any], Backend[Any, Any] | None]  # for a request on such hardware
    accuracy: Callable[[Request], Accuracy] = lambda _: Accuracy()
    can_run: Callable[[Any, Any], bool] = lambda found, planned: True  # a back end chosen for other hardware
    insists: Callable[[Request], bool] = lambda _: False  # that what it offers be taken, whatever it costs
