"""A call of each operation, with each kind of operand and of output. Each checks its own result.

The archive holds what the release made of these very calls, so their arguments must not change.
"""

import numpy as np
import scipy.io
import xarray
import zarr

import dcgemm
from tests.csr import assert_transpose, loaded
from tests.mishaps import CHUNK, METADATA, RECORD, values_at
from tests.oracle import assert_product, mirrored
from tests.signals import assert_close

from .cases import OPERATIONS, Stop, case, printed

OPTIONS = {"memory": "32MiB", "threads": 2}
SCALARS = {"alpha": 0.5 - 2j, "beta": 1.5 + 1j}
PART_WAY = Stop(RECORD, 1, leaves=RECORD)
UNSEALED = Stop(METADATA, leaves=RECORD)


def factors(inputs):
    return values_at(inputs / "a"), values_at(inputs / "b")


def complex_pairs(inputs):
    return values_at(inputs / "pairs") @ np.array([1, 1j])


# Outputs


@case(OPERATIONS, part_way=PART_WAY, killed=Stop(RECORD, 1, leaves=r"/lease/\d+$", kill=True))
def gemm(inputs, out):
    result = dcgemm.gemm(inputs / "a", inputs / "b", out, c=inputs / "c", chunks=64, **SCALARS, **OPTIONS)
    assert_product(result, *factors(inputs), c=values_at(inputs / "c"), **SCALARS)
    return result


@case(OPERATIONS, partial_sums=Stop(RECORD, 1, leaves="/sums/"))
def gemm_with_a_long_k(inputs, out):
    long, c = inputs / "long", 1000 * np.arange(64, dtype="complex64").reshape(8, 8)
    memory = "128MiB" if out.exists() else "10MiB"  # only many steps leave sums, and few resume quickly
    result = dcgemm.gemm(long, long, out, op_b="C", c=c, **SCALARS, memory=memory, threads=2)
    chunks = zarr.open_array(long, mode="r").blocks
    varying = np.hstack([chunks[0, number] for number in (0, 40, 100, 129)]).astype(complex)
    product = varying @ varying.conj().T + 126 * 8192  # the other chunks are absent, and filled with ones
    assert_close(result.array, SCALARS["alpha"] * product + SCALARS["beta"] * c)
    return result


@case(OPERATIONS, part_way=PART_WAY)
def gemm_into_shards(inputs, out):
    layout = {"chunks": 32, "shards": 64, "compressors": "zstd", "dims": ["x", "y"], "attrs": {"band": 3}}
    result = dcgemm.gemm(inputs / "a", inputs / "b", out, verify=True, missing="error", **layout, **OPTIONS)
    assert_product(result, *factors(inputs))
    assert (result.array.attrs["band"], result.report.verification["ok"]) == (3, True)
    return result


@case(OPERATIONS, unsealed=Stop(r"/out/zarr\.json$", leaves=RECORD))
def gemm_into_a_group(inputs, out):
    a, b = factors(inputs)
    labelled = xarray.DataArray(a[:9], {"antenna": 10 * np.arange(9)}, ("antenna", "time"))
    result = dcgemm.gemm(labelled, b[:, :7], out, **OPTIONS)
    opened = xarray.open_zarr(out.parent, consolidated=False)["out"]
    assert_product(opened, a[:9], b[:, :7])
    assert opened.antenna.values.tolist() == labelled.antenna.values.tolist()
    return result


@case(OPERATIONS, existing="c_v2", part_way=PART_WAY)
def gemm_into_an_existing_array(inputs, out):
    result = dcgemm.gemm(inputs / "a", inputs / "b", zarr.open_array(out, mode="r+"), **OPTIONS)
    assert_product(values_at(out), *factors(inputs))
    return result


@case(
    OPERATIONS,
    existing="c",
    staging=Stop(RECORD, 1, leaves="/staged/"),
    copying=Stop(r"/out/c/\d+/\d+$", 7, leaves="/staged/"),
)
def update_in_place(inputs, out):
    result = dcgemm.gemm(inputs / "a", inputs / "b", out, c=out, run_id="night 1", **SCALARS, **OPTIONS)
    assert_product(values_at(out), *factors(inputs), c=values_at(inputs / "c"), **SCALARS)
    return result


# Other products, and series


@case(OPERATIONS, part_way=Stop(RECORD, 2, leaves=RECORD))
def herk(inputs, out):
    result = dcgemm.herk(inputs / "a", out, chunks=64, **OPTIONS)
    assert_product(result, a := values_at(inputs / "a"), a, op_b="C")
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def herk_of_one_triangle(inputs, out):
    result = dcgemm.herk(inputs / "a", out, op="C", uplo="U", alpha=2, chunks=8, **OPTIONS)
    a = values_at(inputs / "a").astype(complex)
    assert_close(result.array, np.triu(2 * a.conj().T @ a))
    return result


@case(OPERATIONS, partial_sums=Stop(RECORD, 1, leaves="/sums/"))
def hemm_of_a_vector(inputs, out):
    square = values_at(inputs / "square")
    vector = (np.arange(len(square)) % 17 - 8j).astype("complex64")
    result = dcgemm.hemm(inputs / "square", vector, out, **OPTIONS)
    assert_close(result.array, mirrored(square, lower=True) @ vector.astype(complex))
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def symm(inputs, out):
    c, a = dcgemm.open(inputs / "c")[:24, :24], values_at(inputs / "a")
    result = dcgemm.symm(c, inputs / "a", out, side="R", uplo="U", **OPTIONS)
    assert_product(result, a, mirrored(values_at(inputs / "c")[:24, :24], lower=False, conjugate=False))
    return result


@case(OPERATIONS, part_way=PART_WAY)
def reduction(inputs, out):
    a, b = dcgemm.open(inputs / "square")[:2048, :2048], dcgemm.open(inputs / "square")[:2048, :64]
    result = dcgemm.gemm(a, b, out, reduce="power", integrate=8, chunks=(128, 8), **OPTIONS)
    x = zarr.open_array(inputs / "square", mode="r")[:2048, :2048].astype(complex)
    assert_close(result.array, (abs(x @ x[:, :64]) ** 2).reshape(-1, 8, 8).sum(axis=-1))
    return result


@case(OPERATIONS, part_way=PART_WAY)
def quadform(inputs, out):
    a, r = dcgemm.open(inputs / "square")[:1024, :320], dcgemm.open(inputs / "c")[:320]
    result = dcgemm.quadform(a, r, out, chunks=128, memory="16MiB", threads=2)
    x = zarr.open_array(inputs / "square", mode="r")[:1024, :320].astype(complex)
    assert_close(result.array, (x @ values_at(inputs / "c")[:320] * x.conj()).sum(axis=1))
    return result


@case(OPERATIONS, part_way=PART_WAY)
def series(inputs, out):
    result = dcgemm.series(inputs / "c", ["cos", [1, 0, -0.5j]], out, chunks=(2, 64, 64), **OPTIONS)
    x = values_at(inputs / "c").astype(complex)
    np.testing.assert_allclose(result, [np.cos(x), 1 - 0.5j * x**2], rtol=1e-5, atol=1e-5)
    return result


# Operands


@case(OPERATIONS, unsealed=UNSEALED)
def arrays_in_memory(inputs, out):
    a, b = np.load(inputs / "a.npy")[:40:2], np.load(inputs / "b.npy")[:, :30]  # strided, and in F order
    result = dcgemm.gemm(a, b, out, method="3m", chunks=8, **OPTIONS)
    assert_product(result, a, b)
    return result


@case(OPERATIONS, part_way=PART_WAY)
def npy_files(inputs, out):
    result = dcgemm.gemm(inputs / "b.npy", inputs / "a.npy", out, op_a="T", op_b="C", chunks=64, **OPTIONS)
    assert_product(result, *factors(inputs)[::-1], op_a="T", op_b="C")
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def views_of_samples(inputs, out):
    samples = dcgemm.samples(inputs / "pairs", "pairs")[5:, :, ::-1]
    weighted = samples.scale(inputs / "weights").scale(~dcgemm.open(np.array([0, 1, 0]))).conj()
    result = dcgemm.herk(weighted.split(0, 100, "drop").transpose(0, 3, 2, 1), out, **OPTIONS)
    x = (complex_pairs(inputs)[5:505, :, ::-1] * values_at(inputs / "weights") * [1, 0, 1]).conj()
    x = x.reshape(5, 100, 12, 3).transpose(0, 3, 2, 1)
    assert_product(result, x, x, op_b="C")
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def fourier_of_nibbles(inputs, out):
    samples = dcgemm.samples(inputs / "nibbles.npy", "ci4", order="ir", offset=8)
    result = dcgemm.gemm(dcgemm.fourier(24, inverse=True), samples, out, **OPTIONS)
    high, low = np.divmod(np.load(inputs / "nibbles.npy").astype(int), 16)
    assert_close(result.array, np.fft.ifft(low - 8 + 1j * (high - 8), axis=0, norm="ortho"))
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def steering_and_generated(inputs, out):
    positions = np.arange(24).reshape(12, 2) / 4
    vectors = dcgemm.steering(inputs / "directions.npy", positions, wavelength=2)
    ramp = dcgemm.generated(lambda i, j: i - 1j * j, (12, 3), key=["ramp", 1])
    result = dcgemm.gemm(vectors, ramp, out, **OPTIONS)
    phases = np.exp(2j * np.pi * np.load(inputs / "directions.npy") @ positions.T / 2)
    assert_close(result.array, phases @ (np.arange(12)[:, None] - 1j * np.arange(3)))
    return result


@case(OPERATIONS, unsealed=UNSEALED)
def records_and_parts(inputs, out):
    pairs = values_at(inputs / "pairs")[:20, :, 0]
    records = np.ascontiguousarray(pairs).view([("re", "i1"), ("im", "i1")])[..., 0]
    stored = dcgemm.open(inputs / "pairs")[:20, :, 1]
    result = dcgemm.gemm(
        records, dcgemm.samples((stored[..., 0], stored[..., 1]), "parts"), out, op_a="T", **OPTIONS
    )
    x = complex_pairs(inputs)[:20]
    assert_product(result, x[..., 0], x[..., 1], op_a="T")
    return result


# Transposing and converting


@case(
    OPERATIONS,
    in_the_stage=Stop("/stages/.*/records/", 3, leaves="/stages/.*/records/"),
    after_the_stage=Stop(r"/\.dcgemm/\w+/records/", 3, leaves="/stages/.*/records/"),
)
def transpose(inputs, out):
    result = dcgemm.transpose(inputs / "rows", out, chunks=(15, 1000), memory="8MiB", threads=1)
    np.testing.assert_array_equal(result, values_at(inputs / "rows").T)
    return result


@case(OPERATIONS, part_way=Stop(RECORD, 2, leaves=RECORD))
def convert_npy(inputs, out):
    printed("convert", inputs / "b.npy", out, "--chunks", "24,64")
    np.testing.assert_array_equal(values_at(out), np.load(inputs / "b.npy"))


@case(OPERATIONS, part_way=Stop(RECORD, 2, leaves=RECORD))
def convert_raw(inputs, out):
    printed("convert", inputs / "a.raw", out, "--dtype=>c8", "--shape=-1,24", "--offset=6", "--chunks=64,24")
    np.testing.assert_array_equal(values_at(out), np.load(inputs / "a.npy"))


@case(OPERATIONS, part_way=Stop("/indices/records/", 1, leaves="/indices/records/"))
def convert_matrix_market(inputs, out):
    printed("convert", inputs / "small.mtx", out, "--chunks", "20")
    assert_close(loaded(out).toarray(), scipy.io.mmread(inputs / "small.mtx").toarray(), 1e-15)


# Sparse matrices


@case(
    OPERATIONS,
    sorting=Stop("/sorted-1/", 2, leaves="/sorted-1/"),
    merging=Stop("/indices/records/", 2, leaves="/sorted-1/"),
)
def csr_transpose(inputs, out):
    result = dcgemm.transpose(inputs / "csr", out, conjugate=True, memory="9MiB", threads=1)
    assert_transpose(result, loaded(inputs / "csr"), conjugate=True)
    return result


@case(OPERATIONS, part_way=PART_WAY)
def csr_times_dense(inputs, out):
    result = dcgemm.gemm(inputs / "csr", inputs / "short", out, chunks=(2000, 4), **OPTIONS)
    assert_close(result.array, loaded(inputs / "csr").astype(complex) @ values_at(inputs / "short"))
    return result


@case(OPERATIONS, partial_sums=Stop(CHUNK, leaves="/sums/"))
def csr_adjoint_times_dense(inputs, out):
    result = dcgemm.gemm(inputs / "csr", inputs / "tall.npy", out, op_a="C", **OPTIONS)
    assert_close(result.array, loaded(inputs / "csr").astype(complex).conj().T @ np.load(inputs / "tall.npy"))
    return result
