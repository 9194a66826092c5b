"""A picture for each workflow. Matplotlib is optional, so only this file imports it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dcgemm.errors import StorageError

from .named import Array

_MAP: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise StorageError(f"plot: writing {path}: {error}") from error


def correlate(
    matrix: Array,
    antennas: int,
    fringes: Array,
    reference: int,
    frequencies: Array | None,
    delays: Array | None,
    simulated: Array | None,
) -> Figure:
    figure, panels = _panels(2 if delays is None else 3, "The first integration")
    edges = -0.5, antennas - 0.5
    shown = panels[0].imshow(_decibels(abs(matrix)), extent=edges * 2, **_MAP)
    figure.colorbar(shown, label="dB")
    panels[0].set(title="Amplitude, in the middle channel", xlabel="antenna_2", ylabel="antenna")

    band, label = (-0.5, len(fringes) - 0.5), "channel"
    if frequencies is not None and delays is not None:  # so they are evenly spaced
        band, label = (frequencies[0] / 1e6, frequencies[-1] / 1e6), "frequency (MHz)"
    phases = np.where(fringes == 0, np.nan, np.angle(fringes, deg=True)).T
    shown = panels[1].imshow(phases, cmap="twilight", vmin=-180, vmax=180, extent=(*band, *edges), **_MAP)
    figure.colorbar(shown, label="degrees", ticks=[-180, -90, 0, 90, 180])
    panels[1].set(title=f"Phase against antenna {reference}", xlabel=label, ylabel="antenna")

    if delays is not None:
        if simulated is not None:
            panels[2].plot(1e9 * simulated, color="darkorange", label="simulated")
        panels[2].plot(1e9 * delays, ".", markersize=4, label="found")
        panels[2].set(title=f"Delay after antenna {reference}", xlabel="antenna", ylabel="ns")
        panels[2].legend()
    return figure


def beamform(power: Array, mean: Array, step: int, azimuth: Array, elevation: Array, mvdr: bool) -> Figure:
    spectral = len(power) > 1
    figure, panels = _panels(1 + spectral, f"{'MVDR' if mvdr else 'Conventional'} beams, first integration")
    level, scans = _decibels(mean), {"azimuth": (azimuth, elevation), "elevation": (elevation, azimuth)}
    if scan := next((name for name, (_, fixed) in scans.items() if np.ptp(fixed) < 1e-6), None):
        order = np.argsort(angles := scans[scan][0])
        panels[0].plot(angles[order], level[order], ".-", markersize=3)
        panels[0].set(xlabel=f"{scan} (degrees)", ylabel="power (dB)")
    else:
        figure.colorbar(panels[0].scatter(azimuth, elevation, c=level), label="power (dB)")
        panels[0].set(xlabel="azimuth (degrees)", ylabel="elevation (degrees)")
    if spectral:
        extent = -0.5, len(mean) - 0.5, -0.5, step * len(power) - 0.5
        figure.colorbar(panels[1].imshow(_decibels(power), extent=extent, **_MAP), label="power (dB)")
        panels[0].set_title("Mean over the channels")
        panels[1].set(title="Each channel", xlabel="beam", ylabel="channel")
    return figure


def image(sky: Array, grid: Array, peaks: Sequence[dict[str, float]], frequencies: Array) -> Figure:
    figure = Figure(figsize=(5.6, 4.6), layout="constrained")
    panel, half = figure.subplots(), (grid[1] - grid[0]) / 2
    edges = grid[0] - half, grid[-1] + half
    shown = panel.imshow(sky, origin="lower", extent=edges * 2, cmap="inferno", interpolation="nearest")
    figure.colorbar(shown, label="power")
    for rank, peak in enumerate(peaks, 1):
        panel.annotate(str(rank), (peak["l"], peak["m"]), (7, 7), textcoords="offset points", color="cyan")
    band = " to ".join(dict.fromkeys(f"{f / 1e6:.2f}" for f in (frequencies.min(), frequencies.max())))
    panel.set(title=f"The sky at {band} MHz", xlabel="l (east)", ylabel="m (north)")
    panel.invert_xaxis()  # as seen from below
    return figure


def coils(kept: Array, virtual: int, picture: Array | None) -> Figure:
    figure, panels = _panels(1 if picture is None else 2, f"{len(kept)} coils compressed to {virtual}")
    numbers = np.arange(1, len(kept) + 1)
    panels[0].bar(numbers, 100 * kept, color=np.where(numbers <= virtual, "C0", "lightgrey"))
    panels[0].set(title=f"{kept[virtual - 1]:.1%} of the energy", xlabel="virtual coils", ylabel="kept (%)")
    panels[0].locator_params(axis="x", integer=True)
    if picture is not None:
        panels[1].imshow(picture, cmap="grey", vmin=0, interpolation="nearest")
        panels[1].set(title="Root sum of squares", xlabel="x", ylabel="y")
    return figure


def _panels(count: int, title: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(0.8 + 3.7 * count, 3.7), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(1, count, squeeze=False)[0]


def _decibels(power: Array) -> Array:
    return np.asarray(10 * np.log10(np.where(power > 0, power, np.nan)))
