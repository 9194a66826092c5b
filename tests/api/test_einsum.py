"""Contractions and arithmetic on views, against NumPy and xarray."""

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import dcgemm
from dcgemm.cli.main import main
from tests.mishaps import cut_off
from tests.oracle import raises, random, stored


def assert_einsum(result, subscripts, *arrays):
    result = np.asarray(result)
    expected = np.einsum(subscripts, *(x.astype(np.clongdouble) for x in arrays))
    bound = 16 * np.finfo(result.dtype).eps * np.einsum(subscripts, *map(abs, arrays))
    assert result.shape == expected.shape
    assert (abs(result - expected) <= bound).all()


@st.composite
def expressions(draw):
    sizes = {letter: draw(st.integers(1, 5)) for letter in "abcdE"}
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, shapes = [], []
    for _ in range(draw(st.sampled_from([1, 2, 2, 2, 3, 4]))):
        term = draw(st.text("abcdE", max_size=4))
        own = {letter: draw(st.sampled_from([sizes[letter]] * 5 + [1])) for letter in sorted(set(term))}
        leading = batch[draw(st.integers(0, 2)) :] if (dots := draw(st.integers(0, 3)) == 0) else []
        terms.append("..." * dots + term)
        shapes.append((*leading, *map(own.get, term)))
    letters = draw(st.permutations(sorted(set("".join(terms)) - {"."})))
    output = draw(st.sampled_from(["", "->..." + "".join(letters[: draw(st.integers(0, 5))])]))
    return ",".join(terms) + output, shapes


@settings(max_examples=120)
@given(expressions(), st.data())
def test_any_expression_follows_numpy(tmp_path_factory, expression, data):
    subscripts, shapes = expression
    arrays = [random(shape, data.draw(st.sampled_from(["f4", "c8"])), n) for n, shape in enumerate(shapes)]
    operands = [
        stored({}, x, chunks=[data.draw(st.integers(1 + n // 3, n)) for n in x.shape])
        if data.draw(st.booleans())
        else x
        for x in arrays
    ]
    out = tmp_path_factory.mktemp("einsum") / "out" if data.draw(st.booleans()) else None
    assert_einsum(
        dcgemm.einsum(subscripts, *operands, out=out, **{"chunks": 2} if out else {}), subscripts, *arrays
    )
    assert not out or [*out.parent.iterdir()] == [out]


@pytest.mark.parametrize("subscripts", ["tac,tbc->cab", "tac,tbc->bca", "tac,tbd->adbc", "tac,tbc->ab"])
def test_a_view_against_its_conjugate_takes_half_the_arithmetic(tmp_path, out, subscripts):
    x = random((300, 70, 3))
    view = dcgemm.open(stored(tmp_path / "x", x, chunks=(64, 32, 2)))
    options = {"chunks": 32, "memory": "32MiB", "verify": True}
    assert_einsum(
        result := dcgemm.einsum(subscripts, view, view.conj(), out=out, **options), subscripts, x, x.conj()
    )
    assert_einsum(plain := dcgemm.einsum(subscripts, view, view), subscripts, x, x)
    assert result.report.flops < 0.52 * plain.report.flops
    assert result.report.verification["ok"]


def test_views_that_only_look_like_conjugates_are_not_taken_for_them():
    x, w = random((4, 9)), random((9,), seed=1)
    view = dcgemm.open(x)
    assert_einsum(dcgemm.einsum("ik,jk", view.scale(w), view.conj().scale(w)), "ik,jk", x * w, x.conj() * w)
    assert_einsum(dcgemm.einsum("ik,jk", view[:2], view[2:].conj()), "ik,jk", x[:2], x[2:].conj())
    assert_einsum(dcgemm.einsum("ik,kj", view[:, :4], view[:, :4].conj()), "ik,kj", x[:, :4], x[:, :4].conj())


def test_a_long_sum_into_permuted_axes_resumes(tmp_path, out):
    a, b = random((3, 150, 40, 50)), random((50, 40, 130), seed=1)
    given = stored(tmp_path / "a", a, chunks=(1, 50, 20, 25)), stored(tmp_path / "b", b, chunks=(25, 20, 65))
    options = {"out": out, "memory": "12MiB", "chunks": (32, 1, 32), "threads": 1}
    with cut_off(after=1):
        dcgemm.einsum("xikl,lkj->jxi", *given, **options)
    result = dcgemm.einsum("xikl,lkj->jxi", *given, **options)
    assert 0 < result.report.flops_resumed < result.report.flops
    np.testing.assert_allclose(result.array[...], np.einsum("xikl,lkj->jxi", a, b, optimize=True), atol=1e-3)


def test_a_chain_takes_the_cheapest_order_resumes_and_leaves_nothing(tmp_path, out):
    a, b, v = random((200, 300)), random((300, 200), seed=1), random((200,), seed=2)
    chain = dcgemm.open(a) @ b @ v
    assert chain.shape == (200,)
    assert chain.compute(out, dry_run=True).array is None
    assert not [*tmp_path.iterdir()]
    with cut_off("/out/.*records"):
        chain.compute(out)
    result = chain.compute(out)
    assert_einsum(result, "ij,jk,k", a, b, v)
    assert result.report.flops == 8 * 200 * 300  # the first product was kept
    assert [*tmp_path.iterdir()] == [out]
    assert chain.compute(out, verify=True).report.tasks == 0
    with raises(FileExistsError):
        (dcgemm.open(a) @ (2 * b) @ v).compute(out)


@pytest.mark.parametrize(
    "shapes", [[(2, 1, 3, 4), (5, 4, 2), (2,)], [(4,), (2, 4, 3), (3, 5)], [(3, 4), (4,), (3, 2)]]
)
def test_a_chain_follows_matmul(shapes):
    a, b, c = (random(shape, "c16", n) for n, shape in enumerate(shapes))
    np.testing.assert_allclose((a @ dcgemm.open(b) @ c).compute().array, a @ b @ c, atol=1e-12)


@pytest.fixture
def field():
    coords = {"time": np.arange(6), "lat": [10.0, 20, 30], "lon": [1, 2, 3, 4]}
    return xr.DataArray(random((6, 3, 4), "f8"), coords, attrs={"units": "K"})


@pytest.mark.parametrize("dim", [None, "time", ["lon", "time"], ..., "mode", []])
def test_dot_follows_xarray(field, dim):
    modes = xr.DataArray(random((2, 4, 6), "f8"), {"mode": ["a", "b"], "lon": field.lon, "time": field.time})
    result = dcgemm.dot(field, modes, dim=dim).to_xarray()
    xr.testing.assert_allclose(result, xr.dot(field, modes, dim=dim) if dim != [] else field * modes)
    assert result.units == "K"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dcgemm.dot(x, x.assign_coords(time=x.time + 1)), "coordinates .* disagree"),
        (lambda x: dcgemm.dot(x, x[:1].drop_vars("time")), "6 along 'time', but y has 1"),
        (lambda x: dcgemm.dot(x, x.values), "different name for each axis"),
        (lambda x: dcgemm.dot(x, x, dim="level"), "'level' is none of"),
        (lambda x: dcgemm.einsum("ab", x), "does not fit 3 axes"),
        (lambda x: dcgemm.einsum("abc,d", x), "2 terms"),
        (lambda x: dcgemm.einsum("a1c", x), "is not letters"),
        (lambda x: dcgemm.einsum("abc->aa", x), "once"),
        (lambda x: dcgemm.einsum("...c->c", x), 'needs a "..."'),
        (lambda x: dcgemm.einsum("abc,cba", x, x), "has 6 along 'c'"),
        (lambda x: dcgemm.open(x) @ x, "cannot be multiplied"),
        (lambda x: dcgemm.open(x) + x.values.T, "do not broadcast"),
        (lambda x: dcgemm.open(x) - x.assign_attrs(units="degC"), "cannot be added"),
        (lambda x: dcgemm.open(x[:4]) - x[:4, 0, 0].drop_vars(["lat", "lon"]), "'time' .* would go with"),
    ],
)
def test_what_does_not_fit_is_refused(field, call, message):
    with raises(ValueError, message):
        call(field)


def test_arithmetic_broadcasts_and_keeps_labels(field, tmp_path):
    view, mean, std = dcgemm.open(field), field.mean("time"), field.std("time")
    scores = (view - mean) / std.assign_attrs(units="K")
    expected = (field - mean) / std
    xr.testing.assert_allclose(
        dcgemm.dot(scores, view[:, 0, 0]).to_xarray(),
        xr.dot(expected, field[:, 0, 0].drop_vars(["lat", "lon"])),
    )
    assert (scores.units, (view * view).units, (1 / view).units) == ("", "K^2", "1/(K)")

    column, row = random((5, 1)), np.int8([[100, -100, 7]])
    x = dcgemm.open(stored(tmp_path / "x", column, chunks=(2, 1)))
    for ours, theirs in [
        (row - x * 2, row - column * 2),
        (-x.H.imag + x.T.real, column.T.imag + column.T.real),
        (dcgemm.open(row) + row, 2.0 * row),
        (dcgemm.open(row).astype(float) / 3, row / 3),
    ]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert (x * 2.0).dtype == np.complex64
    with raises(TypeError, "imaginary"):
        x.astype(float)


def test_the_commands(tmp_path):
    x, path = random((9, 4)), str(tmp_path / "x")
    stored(path, x, dimension_names=["time", "site"])
    assert main(["einsum", "ta,tb->ab", path, path, str(tmp_path / "e"), "--conjugate", "1"]) == 0
    assert_einsum(zarr.open_array(tmp_path / "e")[...], "ta,tb->ab", x, x.conj())
    assert main(["dot", path, path, str(tmp_path / "d"), "--dim", "time"]) == 0
    assert_einsum(zarr.open_array(tmp_path / "d")[...], "ta,ta->a", x, x)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_array_brings_the_coordinates_in_its_group(tmp_path, zarr_format):
    days = np.arange("2024-01-01", "2024-01-05", dtype="M8[D]").astype("M8[ns]")
    coords = {"time": days, "lat": [1.0, 2, 3], "depth": ("time", [5, 6, 7, 8])}
    field = xr.DataArray(random((4, 3)), coords, ("time", "lat"), "x")
    for name, x in {"field": field, "same": field[0], "reversed": field[0, ::-1]}.items():
        x.to_zarr(tmp_path / name, zarr_format=zarr_format, consolidated=False)
    x, same, reversed_ = (tmp_path / name / "x" for name in ("field", "same", "reversed"))

    expected = xr.dot(field, field[0].drop_vars(["time", "depth"]))
    xr.testing.assert_allclose(dcgemm.dot(dcgemm.open(x), same).to_xarray(), expected.rename(None))
    assert dcgemm.svd(zarr.open_array(x), 1).vh.to_xarray().lat.values.tolist() == [1, 2, 3]
    assert (dcgemm.concatenate([x, x], "time").coords["time"].values == np.tile(days, 2)).all()
    with raises(ValueError, "coordinates .* disagree"):
        dcgemm.dot(x, reversed_)
    with raises(ValueError, "coordinates .* disagree"):
        dcgemm.svd(x, 1, weights=reversed_)
    with raises(ValueError, "coordinates .* disagree"):
        dcgemm.stack([same, reversed_])


def test_what_would_lose_the_names_or_compute_nothing_is_refused():
    array = xr.DataArray(np.eye(2), dims=("a", "b"))
    view = dcgemm.open(array)
    with raises(TypeError, "Wrap the DataArray"):
        array - view
    with raises(TypeError, "compute"):
        np.asarray(view @ view)
    with raises(TypeError, "expected names"):
        dcgemm.dot(view, view, dim=0)
