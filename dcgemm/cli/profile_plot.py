"""The plot of a profile. Matplotlib is optional, so only this file imports it."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from dcgemm.api.profile import Point, crossover, gpu_is_faster
from dcgemm.backends.cuda.timing import STAGES


def draw(points: Sequence[Point], title: str) -> Figure:
    sizes = [point.size for point in points]
    stages = [point.stages for point in points if point.stages]
    figure = Figure(figsize=(11 if stages else 6, 4), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, 2 if stages else 1, squeeze=False)[0]

    calls = panels[0]
    devices = {"CPU": [p.cpu for p in points], "GPU": [p.cuda for p in points if p.cuda]}
    for name, timings in devices.items():
        if timings:
            [line] = calls.plot(sizes, [timing.seconds for timing in timings], "o-", label=name)
            modelled = [timing.modelled_seconds for timing in timings]
            calls.plot(sizes, modelled, ":", color=line.get_color(), label=f"{name}, modelled")
    if size := crossover(points, gpu_is_faster):
        calls.axvline(size, color="grey", linewidth=1, label="crossover")
    calls.set_title("A whole call")

    if stages:
        for stage in STAGES:
            panels[1].plot(sizes, [seconds[stage] for seconds in stages], ".-", label=stage.replace("_", " "))
        panels[1].set_title("The GPU's stages, one after another")
    for panel in panels:
        panel.set_xscale("log", base=2)
        panel.set(xlabel="n", ylabel="seconds", yscale="log")
        panel.legend()
    return figure
