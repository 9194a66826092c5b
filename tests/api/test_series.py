"""`series`, against extended precision. What takes a `device` also runs on a GPU, if there is one."""

import json

import numpy as np
import pytest
import xarray

import dcgemm
from dcgemm.backends.cuda.kernels import compiler
from dcgemm.backends.cuda.series import constants
from dcgemm.cli.main import main
from tests.gpus import gpu
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off, values_at
from tests.oracle import TYPES, raises, random, stored

EXACT = {name: getattr(np, name) for name in ("exp", "sin", "cos", "sinh", "cosh")}
EXACT["cis"] = lambda z: np.exp(1j * z)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        gpu()
    return request.param


def wide(x):
    return np.asarray(x, np.clongdouble if np.iscomplexobj(x) else np.longdouble)


def assert_series(result, x, functions):
    """Each part of a named function is within 8 eps of itself. A polynomial is within n·eps of Σ|c||x|^k."""
    result, x = np.asarray(result), wide(x)
    limits = np.finfo(result.dtype)
    assert result.shape == (len(functions), *x.shape)
    for function, values in zip(functions, result, strict=True):
        if isinstance(function, str):
            exact = EXACT[function](x)
            for part in np.real, np.imag:
                np.testing.assert_allclose(
                    part(values), part(exact), 8 * limits.eps, limits.tiny, err_msg=function
                )
        else:
            exact, size = (
                np.polyval(wide(c)[::-1], z) for c, z in ((function, x), (np.abs(function), abs(x)))
            )
            assert (abs(values - exact) <= (len(function) + 2) * limits.eps * size).all(), function


def spread(dtype, circular, hyperbolic, seed=0):
    """Magnitudes of every order up to these limits, and the numbers nearest to multiples of π/2."""
    rng, real = np.random.default_rng(seed), np.finfo(dtype).dtype

    def up_to(limit):
        zeros = np.round(np.geomspace(1, limit / 2, 2000)) * np.arccos(np.longdouble(0))
        return rng.permutation(
            [*np.geomspace(1e-30, limit, 2000), *rng.uniform(0, limit, 2000), *zeros]
        ) * rng.choice([-1, 1], 6000)

    return (up_to(circular).astype(real), up_to(hyperbolic).astype(real))


@pytest.mark.parametrize("dtype", TYPES)
def test_named_functions_over_their_whole_range_and_beyond(dtype, device):
    t, h = spread(dtype, 4e6, 88 if np.finfo(dtype).bits == 32 else 709)
    is_complex = np.dtype(dtype).kind == "c"
    for x, names in (
        (t + 1j * h if is_complex else t, ["sin", "cis", "cos"]),
        (h + 1j * t if is_complex else h, ["exp", "sinh", "cosh"]),
    ):
        result = dcgemm.series(x, names, device=device)
        assert result.array.dtype == (np.result_type(dtype, "c8") if "cis" in names else dtype)
        assert result.report.device == device
        assert_series(result, x, names)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_what_is_not_finite_is_as_in_numpy_and_spoils_no_neighbour(dtype, device):
    parts = np.array([np.nan, np.inf, -np.inf, 0, 0.5, 1e30, -800, 800], np.finfo(dtype).dtype)
    x = np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel() if dtype[0] == "c" else parts
    names = ["exp", "sin", "cos", "sinh", "cosh"]
    *values, line, constant = dcgemm.series(x, [*names, [1, 2, 0], [3, 0]], device=device).array
    with np.errstate(all="ignore"):
        for name, found in zip(names, values, strict=True):
            for part in np.real, np.imag:
                np.testing.assert_allclose(part(found), part(EXACT[name](x)), 1e-6, err_msg=name)
        np.testing.assert_array_equal(line, 2 * x + 1)
    assert (constant == 3).all()
    assert dcgemm.series([complex(0, np.inf)], ["cis"], device=device).array == 0


@pytest.mark.parametrize(
    ("dtype", "coefficients"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        ("complex64", "float32"),
        ("float64", "complex128"),
        ("complex64", "complex64"),
    ],
)
def test_polynomials(dtype, coefficients, device):
    x = random((7, 333), dtype)
    for count in 1, 6, 19:
        table = random((count, 32), coefficients, count)
        functions = [row[: 32 - 7 * number % 32] for number, row in enumerate(table)]
        result = dcgemm.series(x, functions, device=device)
        assert result.array.dtype == np.result_type(dtype, coefficients)
        assert_series(result, x, functions)
    assert result.report.flops == (8 if result.array.dtype.kind == "c" else 2) * 19 * 32 * x.size


def test_an_overflow_or_underflow_on_the_way_does_not_spoil_a_sum_that_fits(device):
    x = np.float32([0, 1e-20, 1e-12, 1e-3, 1, 30, -1e3, 1e6])
    for functions in (
        [[1, 2], [1e-30] * 12],
        [[0, 0, 0, 0, 1e10]],
        [[1e-15, 0, 0, 0, 1e14]],
        [[1e-25, 0, 0, 0, 1e-47]],
    ):
        with np.errstate(over="ignore"):
            exact = np.float32([np.polyval(wide(row)[::-1], wide(x)) for row in functions])
        np.testing.assert_allclose(dcgemm.series(x, functions, device=device).array, exact, 1e-6, 1e-44)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (5, 1), (2, 3, 4, 5)])
def test_any_shape(shape, out, device):
    x, functions = random(shape, "float32"), ["cos", [1, -2, 3], "exp"]
    assert_series(dcgemm.series(x, functions, device=device), x, functions)
    assert_series(dcgemm.series(x, functions, out, device=device), x, functions)


def test_integers_and_a_wider_type():
    x = np.arange(-100, 100, dtype="i1")
    result = dcgemm.series(x, [[0, 0, 1]]).array
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result[0], x.astype(int) ** 2)
    result = dcgemm.series(x, ["SIN"], dtype="complex128").array
    assert result.dtype == np.complex128
    assert_series(result, x, ["sin"])


@pytest.mark.parametrize("chunks", [(1, 200, 250), None])
def test_out_of_core_in_any_chunks_and_resumed(tmp_path, out, chunks, device):
    x, functions = random((600, 700), "float32"), ["exp", [1, 2, 3], "sin", [0, 1, 0, -1], "cis"]
    stored(tmp_path / "x", x, chunks=(90, 250))
    options = {"chunks": chunks, "device": device, "threads": 2}
    options |= {"memory": "24MiB"} if device == "cpu" else {"device_memory": "40MiB"}
    calm = dcgemm.series(tmp_path / "x", functions, tmp_path / "calm", **options)
    assert_series(calm.array[:, ::7], x[::7], functions)
    assert calm.report.blocks > 1
    with cut_off(after=1):
        dcgemm.series(tmp_path / "x", functions, out, **options)
    with raises(FileExistsError, "functions was"):
        dcgemm.series(tmp_path / "x", [*functions[:3], [0, 1, 0, 1], "cis"], out, **options)
    result = dcgemm.series(tmp_path / "x", functions, out, **options)
    assert_partly_resumed(result)
    assert_same_bits(result, calm)


def test_a_view_of_samples():
    pairs = np.arange(-30, 30, dtype="i1").reshape(5, 6, 2)
    view = dcgemm.samples(pairs, "pairs").conj()[1:]
    assert_series(dcgemm.series(view, ["exp", [1, 2j]]), pairs[1:] @ [1, -1j], ["exp", [1, 2j]])


def test_axes_keep_their_names():
    x = xarray.DataArray(random((2, 3), "float32"), dims=("time", "antenna"), coords={"time": [10, 20]})
    result = dcgemm.series(x, ["cos"]).to_xarray()
    xarray.testing.assert_allclose(result.isel(function=0), np.cos(x))


@pytest.mark.parametrize(
    ("functions", "options", "builtin", "cause"),
    [
        ("exp", {}, TypeError, "must be a list"),
        ([], {}, ValueError, "1 to 1,024"),
        (["sin", "tan"], {}, ValueError, r"functions\[1\]='tan': expected exp"),
        ([1, 2, 3], {}, TypeError, "One polynomial is"),
        ([np.exp], {}, TypeError, "neither a name nor a row"),
        ([["1", "2"]], {}, TypeError, "neither a name nor a row"),
        ([[]], {}, ValueError, "1 to 256 coefficients"),
        ([[1] * 257], {}, ValueError, "1 to 256 coefficients"),
        ([[1, np.nan]], {}, ValueError, "finite"),
        ([[1e300]], {}, ValueError, "too large for float32"),
        (["cis"], {"dtype": "float32"}, TypeError, "imaginary part"),
        (["exp"], {"verify": True}, ValueError, "verify"),
        (["exp"], {"memory": "1MiB"}, ValueError, "least that works"),
    ],
)
def test_bad_calls_write_nothing(out, functions, options, builtin, cause):
    with raises(builtin, cause):
        dcgemm.series(np.ones(3, "f4"), functions, out, **options)
    assert not out.exists()


def test_the_command(tmp_path, out, capsys):
    np.save(tmp_path / "x.npy", x := random((4, 5), "float32"))
    command = ["series", str(tmp_path / "x.npy"), str(out), "--json", "--functions"]
    assert main([*command, "tan"]) == 2
    assert main([*command, "-1,0, 2e-1 sin", "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["m"] == 2
    assert not out.exists()
    assert main([*command, "-1,0, 2e-1 sin"]) == 0
    assert_series(values_at(out), x, [[-1, 0, 0.2], "sin"])


@pytest.mark.parametrize(("x", "table"), [("f4", "f4"), ("c8", "f4"), ("c16", "c16")])
def test_the_gpus_kernel_compiles(x, table):
    pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    assert compiler.cubin("polynomials.cu", "90", **constants(np.dtype(x), np.dtype(table))).startswith(
        b"\x7fELF"
    )
