"""Covers marked elements with a bounded number of boxes."""

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, index, size_of, whole

MOST_BOXES = 64


def cover(marked: Array) -> list[Region]:
    """Boxes that hold all marked elements, and no others if there are boxes enough."""
    spare = dict([_trimmed(marked, whole(marked.shape))]) if marked.any() else {}
    while 0 < len(spare) < MOST_BOXES and spare[box := max(spare, key=spare.__getitem__)]:
        del spare[box]
        axis = int(np.argmax([len(span) for span in box]))
        middle = len(box[axis]) // 2
        for half in box[axis][:middle], box[axis][middle:]:
            spare.update([_trimmed(marked, (*box[:axis], half, *box[axis + 1 :]))])
    return list(spare)


def fewer(boxes: list[Region]) -> list[Region]:
    """The boxes in order, with neighbours joined if there are too many."""
    boxes = sorted(boxes, key=lambda box: [span.start for span in box])
    while len(boxes) > MOST_BOXES:
        boxes = [_hull(boxes[first : first + 2]) for first in range(0, len(boxes), 2)]
    return boxes


def _trimmed(marked: Array, box: Region) -> tuple[Region, int]:
    """The least box around the marks in this one, and the number of its other elements."""
    inside, axes = marked[index(box)], set(range(marked.ndim))
    found = (np.flatnonzero(inside.any(axis=tuple(axes - {axis}))) for axis in range(marked.ndim))
    box = tuple(span[at[0] : at[-1] + 1] for span, at in zip(box, found, strict=True))
    return box, size_of(box) - int(np.count_nonzero(inside))


def _hull(boxes: list[Region]) -> Region:
    along_axes = zip(*boxes, strict=True)
    return tuple(range(min(s.start for s in spans), max(s.stop for s in spans)) for spans in along_axes)
