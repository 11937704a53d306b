"""Decides whether the graphs that a holder keeps are of any use.

A list of losses from a validation looks just like the log-probabilities of an episode, which a backward pass is
still to use. Only what happens to the graphs next tells them apart.
"""

from __future__ import annotations

import weakref
from typing import Any

LEAST_GRAPHS = 8
SPENT_STEPS = 16

_LEAST_SAVED = 4e6
_PATIENCE = 256  # Steps, for a graph that was built in train mode.
_EVALUATION_PATIENCE = 64  # Batches.


class _Hook:
    """Held by a node alone, so it dies with the graph. It leaves the gradients as they are."""

    def __init__(self, runs: list[None]) -> None:
        self._runs = runs

    def __call__(self, gradients: object) -> None:
        self._runs[:] = [None]


class _Suspect:
    def __init__(self, holder: dict[str, Any], node: Any, steps: int, passes: int, in_eval_mode: bool) -> None:
        self.holder = holder
        self.steps, self.passes, self.in_eval_mode = steps, passes, in_eval_mode
        self.runs: list[None] = []
        hook = _Hook(self.runs)
        self.hook = weakref.ref(hook)
        node.register_prehook(hook)


class Suspects:
    def __init__(self) -> None:
        self.open: dict[str, _Suspect] = {}
        self._closed: set[str] = set()
        self._verdicts: list[tuple[dict[str, Any], str]] = []

    def consider(self, holder: dict[str, Any], node: Any, steps: int, passes: int, in_eval_mode: bool) -> None:
        name = holder["name"]
        if name in self._closed or min(holder.get("graphs", 0), holder.get("passes", 0)) < LEAST_GRAPHS:
            return
        if name in self.open:
            self.open[name].holder = holder
        elif holder["saved"] >= _LEAST_SAVED:
            self.open[name] = _Suspect(holder, node, steps, passes, in_eval_mode)
        elif holder["steps"] >= SPENT_STEPS:
            self._closed.add(name)
            self._verdicts.append((holder, "spent"))

    def verdicts(self, steps: int, passes: int, ending: str | None = None) -> list[tuple[dict[str, Any], str]]:
        """The holders that have just been found guilty. `ending` is "finished" or "failed", once the script has."""
        for name, suspect in list(self.open.items()):
            alive, waited = suspect.hook() is not None, steps - suspect.steps
            if suspect.runs:
                decided = not alive or waited >= SPENT_STEPS
                verdict = "retained" if alive and suspect.holder["steps"] >= SPENT_STEPS else None
            elif suspect.in_eval_mode:
                late = passes - suspect.passes >= _EVALUATION_PATIENCE
                decided, verdict = not alive or waited > 0 or late or ending is not None, "unused"
            else:
                decided, verdict = not alive or waited >= _PATIENCE or ending == "finished", "unused"
            if decided:
                del self.open[name]
                self._closed.add(name)
                self._verdicts += [] if verdict is None else [(suspect.holder, verdict)]
        found, self._verdicts = self._verdicts, []
        return found
