"""The result of a dry run as a source, with which the next step can be planned."""

from collections.abc import Iterator
from dataclasses import dataclass

from dcgemm.core.arrays import DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext


@dataclass(frozen=True)
class PlannedSource:
    dtype: DType
    layout: Layout
    unguarded = False

    def check(self) -> None:
        """Nothing is stored."""

    def fingerprint(self) -> None:
        return None

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        raise InputValueError("a dry run has a plan, but no array")
