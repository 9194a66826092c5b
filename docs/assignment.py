"""Draws assignment.png: python docs/assignment.py"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from dcgemm.api.sizing import plan_sizes
from dcgemm.core.resources import Resources

M, N, K = 20_000, 14_000, 30_000
FLEET = Resources((8, 8, 4), memory=1 << 30, remote=True)

plan = plan_sizes((M, N), K, np.dtype("complex64"), 1024, FLEET, 100e9)
figure, (output, timeline) = plt.subplots(
    1, 2, figsize=(11, 3.8), width_ratios=(1, 3.2), layout="constrained"
)
patches = {}
for turn in plan.assignments():
    (rows, columns), depth = turn.share.patch, turn.share.depth
    number = patches.setdefault(turn.share.patch, len(patches) + 1)
    style = {"color": f"C{turn.worker}", "alpha": 0.45, "edgecolor": "white", "align": "edge"}
    # A patch that workers share is drawn in strips, each as wide as its part of K.
    left, width = columns.start + len(columns) * depth.start / K, len(columns) * len(depth) / K
    output.bar(left, len(rows), width, rows.start, **style)
    if not depth.start:
        output.text(np.mean(columns), np.mean(rows), number, ha="center", va="center")
    start, stop = (fraction * plan.cost.steady for fraction in (turn.start, turn.stop))
    timeline.barh(turn.worker - 0.4, stop - start, 0.8, start, **style)
    label = f"{number}" if len(depth) == K else f"{number}\n{len(depth) / K:.0%}\nof K"
    timeline.text((start + stop) / 2, turn.worker, label, ha="center", va="center", fontsize=9)

output.set(title="Patches of the output", xlabel="N", ylabel="M", xlim=(0, N), ylim=(M, 0), aspect=1)
timeline.set(title="Shares of each worker (simulated)", xlabel="seconds", ylim=(len(FLEET.slots) - 0.5, -0.5))
timeline.set_yticks(range(len(FLEET.slots)), [f"{slots} slots" for slots in FLEET.slots])
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
