"""One quadratic form for each row of a matrix."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from dcgemm.algorithms.product.epilogues.reduce import Reduce
from dcgemm.algorithms.product.operation import Multiplication
from dcgemm.api.arguments.product import oriented, require_square, state_product
from dcgemm.api.call import Call, perform
from dcgemm.api.result import Result
from dcgemm.api.types import CallOptions, OperandLike, OutLike
from dcgemm.core.reduction import Reduction
from dcgemm.io.labels import matched


def quadform(a: OperandLike, r: OperandLike, out: OutLike = None, **options: Unpack[CallOptions]) -> Result:
    """Compute the diagonal of A·R·Aᴴ, without storing A·R.

        result[m] = Σᵢⱼ A[m, i]·R[i, j]·conj(A[m, j])

    Parameters
    ----------
    a
        The rows, of shape (…, M, n), or one vector.
    r
        The matrix of the form, of shape (…, n, n).
    out
        Where the result goes, as for `gemm`.
    **options
        The options that every operation takes, as for `gemm`.

    Returns
    -------
    Result
        An array of shape (…, M). For a Hermitian R, its imaginary part is rounding error.

    Examples
    --------
    >>> import dcgemm
    >>> dcgemm.quadform([[1.0, 0], [1, 1]], [[2.0, 1], [1, 3]]).array
    array([2., 7.])
    """
    return perform("quadform", partial(_state, a, r), out, options)


def _state(a: Any, r: Any, call: Call) -> Multiplication:
    rows, square = call.dense("a", a), call.dense("r", r)
    require_square(square, "quadform")
    left, right = oriented(rows, square, ("N", "N"))
    matched("a's columns and r's", rows.labels[-1], square.labels[-1])
    product = state_product(left, right, None, 1, 0, call.options, {"operation": "quadform"})
    columns = max(square.shape[-1], 1)  # even an empty sum has a result
    reduced = replace(
        product,
        shape=(*product.shape[:-1], columns),
        out_axes=(*product.out_axes[:-1], None),
        epilogue=Reduce(Reduction(columns, with_a=True)),
        units=product.units + rows.units,
    )
    return Multiplication(reduced, call.output, call.options)
