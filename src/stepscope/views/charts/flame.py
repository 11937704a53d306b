"""A flame graph of sampled stacks, with the outermost frame at the top."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from stepscope.views import wording
from stepscope.views.charts import style
from stepscope.views.charts.style import Figure
from stepscope.views.profile.stacks import Samples

MOST_BOXES = 500

_LEAST_SHARE = 0.002
_MOST_LEVELS = 36
_LEVEL_PIXELS = 24
_OWN, _LIBRARY, _INK = "#fbbf24", "#bfd3ee", "#1a202c"


@dataclass
class _Node:
    ms: float = 0.0
    callees: dict[str, _Node] = field(default_factory=dict)


def flame(samples: Samples) -> Figure:
    own_files = {where.rpartition(":")[0] for _, where in samples.lines}

    @functools.cache
    def is_own(frame: str) -> bool:
        return frame.rpartition(" (")[2].rpartition(":")[0] in own_files

    root = _Node()
    for frames, ms in samples.stacks.items():
        node = root
        root.ms += ms
        for frame in _folded(frames, is_own):
            node = node.callees.setdefault(frame, _Node())
            node.ms += ms
    # The widest boxes first. A callee is never wider than its caller, so the tree stays whole.
    boxes: list[tuple[str, str, _Node, int]] = []
    order = itertools.count()
    waiting = [(-root.ms, next(order), "all", "", root, 1)]
    while waiting and len(boxes) < MOST_BOXES:
        _, _, frame, parent, node, level = heapq.heappop(waiting)
        for callee, below in node.callees.items():
            if below.ms >= _LEAST_SHARE * root.ms:
                heapq.heappush(waiting, (-below.ms, next(order), callee, str(len(boxes)), below, level + 1))
        boxes.append((frame, parent, node, level))
    trace = {
        "type": "icicle",
        "ids": [str(number) for number in range(len(boxes))],
        "parents": [parent for _, parent, _, _ in boxes],
        "labels": [style.text(frame if is_own(frame) else frame.partition(" (")[0], 60) for frame, *_ in boxes],
        # What is left of each box, in whole numbers: Plotly draws nothing if rounding makes the parts exceed a total.
        "values": _remainders(boxes, root.ms),
        "hovertext": [
            f"{style.text(frame, 100)}<br>{wording.duration(node.ms / 1e3)}, {wording.percent(node.ms / root.ms)}"
            for frame, _, node, _ in boxes
        ],
        "hoverinfo": "text",
        "customdata": [round(node.ms / root.ms, 4) for _, _, node, _ in boxes],  # For the page, which fits the labels.
        "marker": {
            "colors": [_OWN if is_own(frame) else _LIBRARY for frame, *_ in boxes],
            "line": {"width": 1, "color": "white"},
        },
        "textfont": {"color": _INK, "size": 12},
        "textposition": "middle left",
        "tiling": {"orientation": "v"},
        "leaf": {"opacity": 1},
        "pathbar": {"visible": False},
    }
    height = _LEVEL_PIXELS * max(level for *_, level in boxes) + 16
    margin = {"l": 0, "r": 0, "t": 8, "b": 8}
    return {
        "data": [trace],
        "layout": {"height": height, "margin": margin, "uniformtext": {"minsize": 11, "mode": "hide"}},
    }


def _folded(frames: tuple[str, ...], is_own: Callable[[str], bool]) -> list[str]:
    """Between two frames of the user's, a library is told by its first frame. After the last, by both its ends."""
    kept: list[str] = []
    runs = [(mine, list(run)) for mine, run in itertools.groupby(frames, is_own)]
    for number, (mine, run) in enumerate(runs, 1):
        if mine:
            kept += run
        elif number < len(runs):
            kept += run[:1]
        else:
            kept += run if len(run) <= 8 else [*run[:3], "…", *run[-4:]]
    if len(kept) >= _MOST_LEVELS:  # Where the time is spent matters more than the middle of a recursion.
        kept[_MOST_LEVELS // 2 - 2 : -(_MOST_LEVELS // 2)] = ["…"]
    return kept


def _remainders(boxes: list[tuple[str, str, _Node, int]], whole: float) -> list[int]:
    left = [node.ms for _, _, node, _ in boxes]
    for _, parent, node, _ in boxes[1:]:
        left[int(parent)] -= node.ms
    return [max(round(1e5 * ms / whole), 0) for ms in left]
