"""Whatever text a flag is given, it means what it would in Python, or gets our error."""

import contextlib
from dataclasses import fields

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.core.options import Options, count
from dcgemm.view_flags import FLAGS, with_views
from dcgemm.workflows.geometry import hertz

X = np.arange(24, dtype="int8").reshape(3, 4, 2)
_PIECES = [
    *":,-.e0123 ()[]{}=²٣_",
    "9" * 10,
    "...",
    "None",
    "GiB",
    "MHz",
    "nan",
    "drop",
    "pairs",
    "ci4",
    "offset",
]
TEXT = st.text(max_size=12) | st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)


@given(st.sampled_from([field.name for field in fields(Options)]), TEXT)
def test_any_text_as_an_option(name, text):
    with contextlib.suppress(dcgemm.DcgemmError):
        value = getattr(Options.parse({name: text}), name)
        assert name not in ("memory", "device_memory", "threads", "timeout") or value >= 0
    with contextlib.suppress(dcgemm.DcgemmError):
        assert np.isfinite(hertz("frequency", text))


@given(st.integers(1, 10**18), st.integers(0, 18))
def test_a_count_is_read_exactly(number, digits):
    assert count(str(number)) == count(f"{number}{'0' * digits}e-{digits}") == number


@given(st.sampled_from(sorted(FLAGS)), TEXT)
def test_any_text_as_a_view(flag, text):
    with contextlib.suppress(dcgemm.DcgemmError):
        view = with_views({"a": X, "a_samples": None, f"a_{flag}": text})["a"]
        assert np.asarray(view).shape == view.shape


@given(st.lists(st.slices(4) | st.integers(-2, 1) | st.none(), max_size=3), st.sampled_from([",", " , "]))
def test_a_slice_means_what_it_does_in_numpy(items, comma):
    def spelt(item):
        if not isinstance(item, slice):
            return str(item)
        return ":".join("" if end is None else str(end) for end in (item.start, item.stop, item.step))

    view = with_views({"a": X, "a_samples": None, "a_slice": comma.join(map(spelt, items))})["a"]
    np.testing.assert_array_equal(view, X[tuple(items)], strict=True)
