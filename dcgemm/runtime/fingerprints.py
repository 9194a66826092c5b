"""Notes what a job's operands are like before they are read, so that no result mixes two versions of one."""

from collections.abc import Hashable, Iterable

from dcgemm.io.formats.absent import Constant
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.binary import FileSource
from dcgemm.io.formats.csr import Csr
from dcgemm.io.formats.hdf5_chunks import Hdf5Source
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView, leaves
from dcgemm.io.zarr.source import ZarrSource


class OperandFingerprints:
    """Each stored array is fingerprinted when it is first used, whichever views and steps use it later."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[Source, str | None]] = {}
        self._operands: list[Operand] = []

    def of(self, operand: Operand) -> str | None:
        if not any(operand is known for known in self._operands):
            self._operands.append(operand)
        return self._of(operand.stored)

    def changed(self, operands: Iterable[Operand] | None = None) -> Operand | None:
        """Find an operand that differs from its fingerprint, among these or all that have one."""
        seen: set[Hashable] = set()
        for operand in self._operands if operands is None else operands:
            for leaf in leaves(operand.stored):
                if (key := _identity(leaf)) not in seen:
                    seen.add(key)
                    leaf.check()
                    if leaf.fingerprint() != self._first[key][1]:
                        return operand
        return None

    def _of(self, source: Source) -> str | None:
        if isinstance(source, SourceView):
            return source.combine([self._of(inner) for inner in source.sources])
        if (key := _identity(source)) not in self._first:
            # The source is kept, or its address could be reused.
            self._first[key] = source, source.fingerprint()
        return self._first[key][1]


def structure_of(source: Source) -> str | None:
    """Give text that is equal for two like views of the same arrays, without reading or listing those."""
    if isinstance(source, SourceView):
        return source.combine([*map(structure_of, source.sources)])
    return repr(_identity(source))


def _identity(source: Source) -> Hashable:
    """Give a value that is equal each time the same array is opened."""
    match source:
        case ZarrSource():
            return str(source.location)
        case Csr():
            return source.shape, *map(_identity, source.members)
        case ArraySource(values):
            return values.__array_interface__["data"], values.shape, values.strides, values.dtype
        case FileSource():
            return source.file.path, source.offset, source.dtype, source.shape, source.frame
        case Hdf5Source():
            return source.file.path, source.dataset
        case Constant():
            return repr(source.value), source.dtype, source.shape
    return id(source)
