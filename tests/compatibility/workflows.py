"""Calls of the four workflows. Each checks its own result against NumPy in double precision.

The archive holds what the release made of these very calls, so their arguments must not change.
"""

import numpy as np

from dcgemm import workflows
from tests.mishaps import RECORD, values_at
from tests.signals import ANTENNAS, CHANNELS, FREQUENCIES, assert_close, integrations, steering

from .cases import WORKFLOWS, Stop, case

OPTIONS = {"memory": "32MiB", "threads": 2}
BAND = {"frequency": "150MHz", "channel_width": "1MHz"}
# Unit vectors, since angles would pass through sines, whose last bits differ between processors.
DIRECTIONS = np.array([[0.6, 0, 0.8], [0, -0.8, 0.6]])


def in_product(name):
    return Stop(f"/{name}/.dcgemm/.*{RECORD}", 1, leaves=f"/{name}/.dcgemm/.*{RECORD}")


def unsealed(name):
    return Stop(f"/{name}/zarr.json", leaves=f"/{name}/.dcgemm/.*{RECORD}")


def in_numpy_step(name):
    return Stop(f"/out/{name}/c/", 1, leaves=f"/out/{name}/c/", slow=True)


def voltages(inputs):
    """Return the samples by (time, antenna, channel), and their weights, which are zero where flagged."""
    return values_at(inputs / "voltages") @ np.array([1, 1j]), ~np.load(inputs / "flags.npy") * 1.0


def sums(x, length):
    x = integrations(x, length)
    return np.einsum("itac,itbc->icab", x, x.conj())


def positions(inputs):
    return np.load(inputs / "positions.npy")


@case(
    WORKFLOWS,
    in_a_product=in_product("work/means"),
    in_a_numpy_step=in_numpy_step("vis"),
    killed=Stop(f"/work/means/.dcgemm/.*{RECORD}", 1, leaves=r"/work/means/.dcgemm/lease/\d+$", kill=True),
)
def correlate(inputs, out):
    more = {"flags": inputs / "flags.npy", "attrs": {"site": "A"}}
    outcome = workflows.correlate.run(inputs / "voltages", out, integrate=2, **more, **BAND, **OPTIONS)
    x, w = voltages(inputs)
    assert_close(outcome["weight"], weight := sums(w, 2))
    assert_close(outcome["vis"], sums(w * x, 2) / np.where(weight, weight, 1))
    opened = outcome.to_xarray()
    assert opened.vis.start.values.tolist() == list(range(0, len(x), 2))
    assert (opened.vis.frequency.values.tolist(), opened.site) == (FREQUENCIES.tolist(), "A")
    return outcome


@case(WORKFLOWS, in_a_product=unsealed("vis"))
def correlate_fine_channels(inputs, out):
    outcome = workflows.correlate.run(inputs / "voltages", out, channelise=4, integrate=2100, **OPTIONS)
    spectra = np.fft.fftshift(np.fft.fft(integrations(voltages(inputs)[0], 4), axis=1, norm="ortho"), axes=1)
    spectra = integrations(spectra, 525)
    assert_close(outcome["vis"], np.einsum("isfac,isfbc->icfab", spectra, spectra.conj()) / 525)
    return outcome


@case(WORKFLOWS, in_a_product=unsealed("work/power"))
def beamform(inputs, out):
    beams = {"positions": inputs / "positions.npy", "directions": DIRECTIONS, "flags": inputs / "flags.npy"}
    outcome = workflows.beamform.run(
        inputs / "voltages", out, integrate=1050, keep_voltages=True, **beams, **BAND, **OPTIONS
    )
    x, w = voltages(inputs)
    gain = np.sqrt((integrations(w, 1050).sum(axis=2) ** 2).mean(axis=1))[..., None, None]
    vectors = steering(DIRECTIONS, positions(inputs))
    y = np.einsum("cba,itac->icbt", vectors.conj(), integrations(w * x, 1050)) / gain
    assert_close(outcome["voltages"], y)
    assert_close(outcome["power"], (abs(y) ** 2).mean(axis=-1))
    assert_close(outcome["azimuth"], np.array([90, 180]))
    return outcome


@case(WORKFLOWS, in_a_product=in_product("covariance"), in_a_numpy_step=in_numpy_step("coefficients"))
def beamform_mvdr(inputs, out):
    beams = {"positions": positions(inputs), "directions": DIRECTIONS, "mvdr": True, "loading": 0.5}
    outcome = workflows.beamform.run(inputs / "voltages", out, integrate=2, **beams, **BAND, **OPTIONS)
    r, a = sums(voltages(inputs)[0], 2) / 2, steering(DIRECTIONS, positions(inputs))
    q = np.linalg.inv(r + 0.5 * np.einsum("icaa->ic", r)[..., None, None] / ANTENNAS * np.eye(ANTENNAS))
    u = np.einsum("icjk,cbk->icbj", q, a)
    u /= np.vecdot(a, u)[..., None]
    assert_close(outcome["coefficients"], u)
    assert_close(outcome["power"], np.einsum("icbj,icjk,icbk->icb", u.conj(), r, u).real)
    return outcome


@case(
    WORKFLOWS,
    in_a_copy=unsealed("work/visibilities"),
    in_a_product=in_product("work/sky"),
    in_a_numpy_step=in_numpy_step("work/calibrated"),
)
def image(inputs, out):
    sky = {"positions": positions(inputs), "gains": inputs / "gains.npy", "pixels": 3, "extent": 0.5}
    # With missing="error" it copies its inputs into work/ first.
    outcome = workflows.image.run(
        inputs / "visibilities", out, exclude=[4], missing="error", **sky, **BAND, **OPTIONS
    )
    north, east = np.meshgrid(*[np.linspace(-0.5, 0.5, 3)] * 2, indexing="ij")
    directions = np.stack([east, north, np.sqrt(1 - east**2 - north**2)], axis=-1).reshape(-1, 3)
    a, gains = steering(directions, positions(inputs)), np.load(inputs / "gains.npy").astype(complex)
    v = values_at(inputs / "visibilities") / np.outer(gains, gains.conj())
    w = (v != 0) * (1 - np.eye(ANTENNAS))
    w[..., 4, :] = w[..., 4] = 0
    levels = np.einsum("cpa,tcab,cpb->tcp", a.conj(), w * v, a).real / w.sum(axis=(2, 3))[..., None]
    assert_close(outcome["image"], levels.reshape(-1, CHANNELS, 3, 3))
    return outcome


@case(WORKFLOWS, in_a_product=unsealed("work/kx"), in_a_numpy_step=in_numpy_step("work/covariance"))
def coils(inputs, out):
    more = {"noise": inputs / "noise.npy", "flags": inputs / "kspace_flags.npy", "weight_axes": "ky,kx"}
    outcome = workflows.coils.run(
        inputs / "kspace.npy", out, axes="slice,coil,ky,kx", virtual_coils=2, **more, **OPTIONS
    )
    k, scan = np.load(inputs / "kspace.npy") * ~np.load(more["flags"]), np.load(more["noise"]).astype(complex)
    whitening = np.linalg.inv(np.linalg.cholesky(scan @ scan.conj().T / scan.shape[1]))
    _, singular, rows = np.linalg.svd(whitening @ k.reshape(3, 4, -1), full_matrices=False)
    best = (singular[..., None] * rows)[:, :2].reshape(3, 2, 6, 8)
    picture = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(best, (2, 3)), norm="ortho"), (2, 3))
    assert_close(outcome["energy"], singular**2 / (singular**2).sum(axis=1, keepdims=True))
    assert_close(outcome["kspace"], np.einsum("svc,scyx->syvx", outcome["matrix"][...], k))
    assert_close(outcome["image"], np.linalg.norm(picture, axis=1), 1e-4)
    return outcome
