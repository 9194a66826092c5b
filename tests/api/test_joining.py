"""`concatenate`, `stack` and `merge`, and samples with offsets and levels."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dcgemm
from tests.oracle import assert_product, raises, random, stored


def as_xarray(view):
    return xr.DataArray(np.asarray(view), view.coords, view.dims)


@pytest.fixture
def field():
    coords = {"time": np.arange(6), "lat": ("lat", [10.0, 20, 30], {"units": "degrees"}), "lon": [1, 2, 3, 4]}
    return xr.DataArray(random((6, 3, 4)), coords, attrs={"units": "K"})


@settings(max_examples=40)
@given(data=st.data())
def test_a_product_of_joined_and_merged_arrays(data):
    shape = data.draw(st.tuples(*[st.integers(1, 6)] * 3))
    axis, lengths = (
        data.draw(st.integers(0, 2)),
        data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3)),
    )
    parts = [
        random((*shape[:axis], n, *shape[axis + 1 :]), data.draw(st.sampled_from(["f4", "c8"])), n)
        for n in lengths
    ]
    chunks = st.tuples(*[st.integers(1, 6)] * 3)
    view = dcgemm.concatenate([stored({}, part, chunks=data.draw(chunks)) for part in parts], axis)
    row, *columns = data.draw(st.permutations(range(3)))
    values = np.concatenate(parts, axis).transpose(row, *columns)
    values = values.reshape(len(values), values.shape[1] * values.shape[2])
    merged = view.merge(columns)
    matrix = merged.transpose() if min(columns) < row else merged
    np.testing.assert_array_equal(matrix, values)
    assert_product(dcgemm.herk(matrix), values, values, op_b="C")


def test_labels_follow_as_in_xarray(field):
    xr.testing.assert_equal(
        as_xarray(dcgemm.concatenate([field[4:], field[:4]], "time")), field.roll(time=2, roll_coords=True)
    )
    stacked = dcgemm.stack([field, 2 * field.assign_attrs(units="K")], -1, name="member")
    xr.testing.assert_equal(
        as_xarray(stacked), xr.concat([field, 2 * field], "member").transpose(..., "member")
    )
    merged = dcgemm.open(field).merge(("lon", "lat"), name="space")
    xr.testing.assert_equal(as_xarray(merged), field.stack(space=("lon", "lat")).reset_index("space"))
    assert (merged.units, stacked.units, merged.coords["lat"].attrs) == ("K", "K", {"units": "degrees"})
    assert dcgemm.open(field).merge((1, 2)).dims == ("time", "lat_lon")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :2], r"part 1 has the shape \(6, 2, 4\)"),
        (lambda x: x.assign_attrs(units="degC"), "unit 'degC'"),
        (lambda x: x.rename(lon="x"), "name of axis 2 'x'"),
        (lambda x: x.assign_coords(lon=x.lon + 1), "coordinates .* disagree"),
        (lambda x: x.drop_vars("time"), "lacks the coordinate 'time'"),
    ],
)
def test_operands_that_disagree_are_refused(field, change, message):
    with raises(ValueError, message):
        dcgemm.concatenate([field, change(field)], "time")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dcgemm.concatenate([], 0), "empty"),
        (lambda x: dcgemm.stack([x], 4), "cannot be stacked"),
        (lambda x: dcgemm.stack([x], "lat"), "use concatenate"),
        (lambda x: dcgemm.open(x).merge(("lat", 1)), "different axes"),
        (lambda x: dcgemm.open(x).merge((1, 2), name="time"), "no other axis"),
    ],
)
def test_bad_axes_are_refused(field, call, message):
    with raises(ValueError, message):
        call(field)


def test_joined_samples_stay_narrow_and_exact():
    pairs = np.random.default_rng(0).integers(-128, 128, (2, 32, 5000, 2), "i1")
    view = dcgemm.concatenate([dcgemm.samples(x, "pairs") for x in pairs], 1)
    values = np.hstack(pairs @ [1, 1j])
    np.testing.assert_array_equal(dcgemm.herk(view).array, (values @ values.conj().T).astype("c8"))


@pytest.mark.parametrize(
    ("dtype", "offset"), [("u1", 128), ("u1", 127.5), (">u2", 32768), ("u4", 2**31), ("u2", 2048)]
)
def test_unsigned_samples_with_an_offset(dtype, offset):
    codes = (
        np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 300, 2), endpoint=True).astype(dtype)
    )
    values = codes.astype(float) - offset
    np.testing.assert_array_equal(real := dcgemm.samples(codes, "real", offset=offset), values)
    np.testing.assert_array_equal(dcgemm.samples(codes, "pairs", offset=offset), values @ [1, 1j])
    np.testing.assert_array_equal(
        dcgemm.samples((codes[..., 0], codes[..., 1]), "parts", offset=offset), values @ [1, 1j]
    )
    assert (real.dtype.itemsize == codes.itemsize and real.dtype.kind == "i") == (
        offset in (128, 32768, 2**31)
    )


@pytest.mark.parametrize("bit_order", ["little", "big"])
@pytest.mark.parametrize("levels", [(-1, 1), (-3.25, -1, 1, 3.25), tuple(range(-8, 8))])
def test_packed_samples_with_levels(tmp_path, levels, bit_order):
    packed, bits = np.random.default_rng(0).integers(0, 256, (6, 50), "u1"), len(levels).bit_length() - 1
    fields = np.unpackbits(packed, 1, bitorder=bit_order).reshape(6, -1, bits)
    values = np.array(levels)[fields @ 2 ** np.arange(bits)[:: 1 if bit_order == "little" else -1]]
    array = stored(tmp_path / "x", packed, chunks=(4, 7))
    real, pairs = (
        dcgemm.samples(array, form, levels=levels, bit_order=bit_order) for form in ("real", "pairs")
    )
    np.testing.assert_array_equal(real[:, 3:-5], values[:, 3:-5])
    (tmp_path / "x/c/1/0").unlink()
    assert np.count_nonzero(~np.asarray(real.present())) == 2 * 7 * 8 // bits
    array[...] = packed
    assert real.dtype == (np.float32 if bits == 2 else np.int8)
    expected = values[:, ::2] + 1j * values[:, 1::2]
    assert_product(dcgemm.herk(pairs), expected, expected, op_b="C")


@pytest.mark.parametrize(
    ("dtype", "keywords", "error", "message"),
    [
        ("u1", {}, TypeError, "State the code of zero as offset"),
        ("f4", {"offset": 1}, TypeError, "offset concerns integers"),
        ("u1", {"bits": 2}, ValueError, "either levels, or an offset"),
        ("u1", {"bits": 2, "levels": (0, 1)}, ValueError, "does not fit 2 levels"),
        ("u1", {"levels": (0, 1, 2)}, ValueError, "2, 4, 16 or 256"),
        ("u2", {"levels": (0, 1)}, TypeError, "needs uint8"),
    ],
)
def test_a_coding_that_is_not_whole_is_refused(dtype, keywords, error, message):
    with raises(error, message):
        dcgemm.samples(np.zeros((2, 2), dtype), "real", **keywords)
