"""Lazy views of operands: what a caller may do to one before it is multiplied."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dcgemm.api.arguments.operands import Opener, Recipe, with_numbers
from dcgemm.api.types import Index, OperandLike
from dcgemm.api.views import arithmetic, steps
from dcgemm.core.arrays import Array, DType
from dcgemm.core.options import Options, checked, label
from dcgemm.core.region import Shape, whole
from dcgemm.core.units import product_of
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.absent import Constant
from dcgemm.io.labels import coordinates
from dcgemm.io.operand import Operand
from dcgemm.io.source import Source, read_into
from dcgemm.io.storage.location import is_url, local_path
from dcgemm.io.views.base import Keyed
from dcgemm.io.views.elementwise import as_numbers, unexpanded
from dcgemm.runtime.job import Job
from dcgemm.runtime.workers.info import require_room

if TYPE_CHECKING:
    from dcgemm.api.algebra.expression import Expression


def open(
    x: OperandLike, *, key: str | int | None = None, storage_options: Mapping[str, Any] | None = None
) -> "View":
    """Make a lazy view of any dense operand. Only its metadata is read until the view is used.

    Parameters
    ----------
    x
        The operand. An object with a shape, a dtype and slicing is enough.
    key
        Stands for the values of an operand that nothing else identifies, such as a Dask array, so that a run
        with it can resume. Change it whenever they change.
    storage_options
        The options of fsspec for a URL, which then hold for this operand in every call.

    Returns
    -------
    View
        It can be sliced, transposed and weighted, and is an operand itself.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> np.save("x.npy", np.arange(12.0).reshape(3, 4))
    >>> rows = dcgemm.open("x.npy")[1:]
    >>> dcgemm.gemm(rows, np.ones(4)).array
    array([22., 38.])
    """
    if isinstance(x, View) and storage_options is None and key is None:
        return x
    named = None if key is None else checked("key", key, label)
    return view_of(partial(_as_it_is, anchored(x), named), storage_options)


def view_of(make: Callable[[Opener], Operand], storage_options: Mapping[str, Any] | None = None) -> "View":
    options = Options.parse({"storage_options": storage_options})
    return View(make, options.storage_options, make(Opener("x", options)))


def pinned(operand: Operand) -> "View":
    """Make a view of what is open already, which no call then opens again."""
    return view_of(lambda opener: replace(operand, name=opener.name))


def constant(value: np.generic, shape: Shape) -> "View":
    return pinned(Operand.of("x", Constant(value, shape), steps=f"constant({value})"))


def anchored(x: Any) -> Any:
    """Each call opens a view's paths again, perhaps from another directory."""
    return local_path(os.fspath(x)) if isinstance(x, str | os.PathLike) and not is_url(os.fspath(x)) else x


def _as_it_is(given: Any, key: str | None, opener: Opener) -> Operand:
    x = with_numbers(opener(given))
    source, conjugate = unexpanded(x.stored)
    return x if key is None else replace(x, stored=as_numbers(Keyed(source, key), conjugate))


@dataclass(frozen=True, eq=False, repr=False)
class View(Recipe):
    """An operand that is sliced, transposed or weighted as it is read. Nothing is copied or stored.

    `dcgemm.open`, `recording`, `samples` and their like make one, and each method gives another.
    It takes integers, slices, `...` and `None` as indices. `~view` is true where it is zero or false, and
    `numpy.asarray(view)` reads all of it.

    Examples
    --------
    >>> import dcgemm, numpy as np
    >>> view = dcgemm.open(np.arange(6).reshape(2, 3))[:, ::2].transpose()
    >>> np.asarray(view).tolist()
    [[0, 3], [2, 5]]
    """

    _make: Callable[[Opener], Operand]
    _storage_options: dict[str, Any] | None
    _seen: Operand  # as it was when the view was made

    __array_ufunc__ = None  # or `gains * view` would load it all

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._seen.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type of the numbers that it shows."""
        return self._seen.stored.dtype.newbyteorder("=")

    @property
    def dims(self) -> tuple[str | None, ...]:
        """The names of its axes, as far as they have any."""
        return tuple(label.name for label in self._seen.labels)

    @property
    def units(self) -> str:
        """The unit of its numbers, which is empty if they have none."""
        return product_of(self._seen.units)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of what it shows. A recording's times and frequencies follow its slices."""
        return dict(self._seen.attrs)

    @property
    def coords(self) -> dict[str, Any]:
        """Its coordinates by name, each an `xarray.Variable` along one axis."""
        found = coordinates(self._seen.labels, [*map(str, self.dims)])
        return {name: sys.modules["xarray"].Variable(*coordinate) for name, coordinate in found.items()}

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths or URLs of the stored arrays that it reads, with those of its weights."""
        return self._seen.places

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "View":
        """Index it with integers, slices, `...` and `None`, as in NumPy."""
        return self._then(steps.indexed, key)

    @property
    def T(self) -> "View":
        """The view with its axes reversed."""
        return self.transpose()

    @property
    def H(self) -> "View":
        """The conjugate, with the last two axes swapped."""
        return self.conj().transpose(*range(self.ndim - 2), *range(self.ndim)[:-3:-1])

    @property
    def real(self) -> "View":
        """The real parts."""
        return self._then(arithmetic.part, np.real)

    @property
    def imag(self) -> "View":
        """The imaginary parts."""
        return self._then(arithmetic.part, np.imag)

    def astype(self, dtype: DTypeLike) -> "View":
        """Convert each element as it is read.

        Parameters
        ----------
        dtype
            The new type, which must be complex if the view is.
        """
        return self._then(arithmetic.converted, dtype)

    def conj(self) -> "View":
        """Take the complex conjugate of each element."""
        return self._then(steps.conjugated)

    def transpose(self, *axes: int | str | Sequence[int | str]) -> "View":
        """Put its axes in another order.

        Parameters
        ----------
        *axes
            Each axis once, by number or by name. By default they are reversed.
        """
        return self._then(steps.transposed, axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes)

    def split(self, axis: int | str, length: int, remainder: Literal["error", "drop"] = "error") -> "View":
        """Make two axes of one: the groups of `length` elements, and the place in a group.

            result[…, g, i, …] = view[…, g·length + i, …]

        Parameters
        ----------
        axis
            The axis, by number or by name.
        length
            The number of elements in a group.
        remainder
            An incomplete last group is refused with "error", and left out with "drop".

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> np.asarray(dcgemm.open(np.arange(5)).split(0, 2, remainder="drop")).tolist()
        [[0, 1], [2, 3]]
        """
        return self._then(steps.split, axis, length, remainder)

    def merge(self, axes: Sequence[int | str], name: str | None = None) -> "View":
        """Make one axis of several, which undoes `split`.

            result[…, i·n + j, …] = view[…, i, j, …]

        Parameters
        ----------
        axes
            The axes, by number or by name, with the slowest first. The new one stands where the first of them
            did in the view, and has all their coordinates.
        name
            Its name. By default that is theirs, joined by underscores.

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> dcgemm.open(np.zeros((5, 2, 3))).merge((1, 2)).shape
        (5, 6)
        """
        return self._then(steps.merge, axes, name)

    def channelise(
        self,
        axis: int | str,
        length: int,
        taps: int = 1,
        window: "str | tuple[Any, ...] | ArrayLike | None" = None,
        *,
        delays: ArrayLike | None = None,
        times: ArrayLike | None = None,
        carrier: ArrayLike = 0,
    ) -> "View":
        """Turn an axis into spectra by a polyphase filter bank. A new axis `subchannel` follows it.

            result[…, s, k, …] = Σₙ Σₜ h[t·F + n] · view[…, (s + t)·F + n, …] · exp(−2πi·(k − z)·n/F) / √F

        F is `length`. Complex samples give F channels, with z = F // 2; real ones give F // 2, with z = 0.
        There is a spectrum for each s that has all its samples. Of a boolean view, such as flags, the result
        has one subchannel, and is true for each spectrum that a true sample touches.

        Parameters
        ----------
        axis
            The axis of time, by number or by name.
        length
            The samples from one spectrum to the next.
        taps
            The number of such runs in each spectrum.
        window
            h itself, or what `scipy.signal.get_window` takes, which then multiplies sinc(n/F − taps/2). The
            default is "hamming", but with one tap it is h = 1.
        delays
            By how many samples each element of the other axes is late, as an array that broadcasts to the
            view. Whole samples are removed before the DFT, and the rest after it, as a phase. A spectrum
            that then leaves the data is 0, and counts as flagged.
        times
            The indices along `axis` at which `delays` are given, if they change. They are linear in between.
        carrier
            The frequency that was mixed down to zero, over the sample rate. Its phase is removed with the
            delays, which stops the fringes. It broadcasts as they do.

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> tone = dcgemm.open(1j ** np.arange(8))
        >>> abs(np.asarray(tone.channelise(0, 4))).round(6).tolist()
        [[0.0, 0.0, 0.0, 2.0], [0.0, 0.0, 0.0, 2.0]]
        """
        from dcgemm.api.views.channels import channelised  # SciPy's signal takes half a second to import

        return self._then(channelised, axis, length, taps, window, delays, times, carrier)

    def scale(self, weights: OperandLike) -> "View":
        """Multiply each element by a weight. A weight of zero also removes NaN.

        Parameters
        ----------
        weights
            Gains, weights or a mask: any dense operand that broadcasts to the view.

        Examples
        --------
        >>> import dcgemm, numpy as np
        >>> flags = dcgemm.open([False, True])
        >>> np.asarray(dcgemm.open([3, np.nan]).scale(~flags))
        array([3., 0.])
        """
        return self._then(steps.scaled, anchored(weights))

    def __add__(self, other: OperandLike) -> "View":
        """Add an operand that broadcasts with it."""
        return self._then(arithmetic.combined, np.add, anchored(other), False)

    def __radd__(self, other: OperandLike) -> "View":
        return self._then(arithmetic.combined, np.add, anchored(other), True)

    def __sub__(self, other: OperandLike) -> "View":
        """Subtract an operand that broadcasts with it."""
        return self._then(arithmetic.combined, np.subtract, anchored(other), False)

    def __rsub__(self, other: OperandLike) -> "View":
        return self._then(arithmetic.combined, np.subtract, anchored(other), True)

    def __mul__(self, other: OperandLike) -> "View":
        """Multiply by an operand that broadcasts with it."""
        return self._then(arithmetic.combined, np.multiply, anchored(other), False)

    def __rmul__(self, other: OperandLike) -> "View":
        return self._then(arithmetic.combined, np.multiply, anchored(other), True)

    def __truediv__(self, other: OperandLike) -> "View":
        """Divide by an operand that broadcasts with it."""
        return self._then(arithmetic.combined, np.divide, anchored(other), False)

    def __rtruediv__(self, other: OperandLike) -> "View":
        return self._then(arithmetic.combined, np.divide, anchored(other), True)

    def __neg__(self) -> "View":
        return self * -1

    def __matmul__(self, other: "OperandLike | Expression") -> "Expression":
        """Begin a matrix product, which its `compute` carries out."""
        from dcgemm.api.algebra.expression import matmul  # which is made of views

        return matmul(self, other)

    def __rmatmul__(self, other: OperandLike) -> "Expression":
        return open(other) @ self

    def __invert__(self) -> "View":
        """Give true where it is zero or false, so that `v.scale(~flags)` leaves out what is flagged."""
        return self._then(steps.inverted)

    def present(self) -> "View":
        """Give false where its values stand in for a chunk or frame that is absent, and true elsewhere.

        Examples
        --------
        >>> import dcgemm, numpy as np, zarr
        >>> x = zarr.create_array("x.zarr", shape=(4,), chunks=(2,), dtype="float32")
        >>> x[:2] = 1
        >>> np.asarray(dcgemm.open(x).present()).tolist()
        [True, True, False, False]
        """
        return self._then(steps.present)

    def all(self) -> bool:
        """Tell whether no element is zero or false. It is read in this process, a piece at a time."""
        with self._readable() as source:
            return all(values.all() for _, values in source.read(whole(self.shape), IOContext()))

    def fingerprint(self) -> str | None:
        """Give text that changes with its values, as far as a resume would notice, or None if nothing can."""
        operand = self._opened(Opener("x", Options()))
        return operand.identify(operand.stored.fingerprint())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Read all of it, in this process."""
        if copy is False:
            raise InputValueError("a view holds no values, so it cannot give them without a copy")
        require_room("the view", math.prod(self.shape) * self.dtype.itemsize, "Slice it first")
        with self._readable() as source:
            values = read_into(np.empty(self.shape, self.dtype), source, whole(self.shape), IOContext())
        return np.asarray(values, dtype)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name == "variable":  # which xarray's operators ask for, before they load it and drop its names
                raise InputTypeError("xarray cannot compute with a view. Wrap the DataArray in dcgemm.open")
            raise AttributeError(f"'View' object has no attribute {name!r}", name=name, obj=self)

    def __repr__(self) -> str:
        return f"<dcgemm.View {self.shape} {self.dtype}: {steps.text(self._seen)}>"

    @contextlib.contextmanager
    def _readable(self) -> Iterator[Source]:
        with Job(Options(), lambda _: None) as job:
            job.make_readable([self._seen])
            yield self._seen.stored

    def _opened(self, opener: Opener) -> Operand:
        if self._storage_options:
            opener = replace(opener, options=replace(opener.options, storage_options=self._storage_options))
        return replace(self._make(opener), deliberate=True)

    def _then(self, step: Callable[..., Operand], *arguments: Any) -> "View":
        seen = step(self._seen, Opener("x", Options(storage_options=self._storage_options)), *arguments)
        return View(partial(_after, self._make, step, arguments), self._storage_options, seen)


def _after(
    make: Callable[[Opener], Operand], step: Callable[..., Operand], arguments: Any, opener: Opener
) -> Operand:
    return step(make(opener), opener, *arguments)
