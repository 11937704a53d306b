"""What `stepscope stacks` prints."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from stepscope.rules import hangs
from stepscope.views import wording

_STATES = {
    "ended": "has ended",
    "stopped": "is suspended, as by Ctrl-Z",
    "silent": "gave no stack: it is on another machine and holds the GIL, or the kernel holds it",
}


def describe(groups: Sequence[hangs.Seen], width: int, *, whole: bool) -> list[Text]:
    lines: list[Text] = []
    for group in groups:
        lines += [*([Text()] if lines else []), _heading(group), *_frames(group, whole)]
    verdict = hangs.verdict(groups)
    if verdict is not None and verdict.kind in ("absent", "mismatch"):
        lines += [Text(), *Text(wording.printable(f"At this moment {verdict.story}"), "bold").wrap(Console(), width)]
    for line in lines:
        line.rstrip()
    return lines


def _heading(group: hangs.Seen) -> Text:
    facts = [
        _STATES.get(group.state),
        None if group.step is None else f"step {group.step:,}",
        f"waits in {group.waits_in}" if group.waits_in else None if group.phase == "other" else group.phase,
        "holds the GIL" if group.holds_gil and group.frames else None,
    ]
    names = wording.printable(wording.some(group.workers))
    return Text.assemble((names, "bold cyan"), *(f" · {wording.printable(fact)}" for fact in facts if fact))


def _frames(group: hangs.Seen, whole: bool) -> list[Text]:
    """Outermost first, as in a traceback. Below the user's own line, only the ends of a long stack are shown."""
    lines = [Text(f"  {wording.printable(frame)}", "dim") for frame in group.frames]
    if group.own_frame not in group.frames:
        return lines
    own = len(lines) - 1 - group.frames[::-1].index(group.own_frame)
    lines[own] = Text(lines[own].plain, "bold")
    code = [Text(f"    {wording.printable(group.code)}")] if group.code else []
    return [*_shortened(lines[:own], whole), lines[own], *code, *_shortened(lines[own + 1 :], whole)]


def _shortened(lines: list[Text], whole: bool) -> list[Text]:
    if whole or len(lines) <= 7:
        return lines
    return [*lines[:3], Text(f"  … {len(lines) - 6} more (--all shows them)", "dim"), *lines[-3:]]
