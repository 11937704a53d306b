"""Which tensors of the step or batch under way the user wants whole."""

from __future__ import annotations

from collections.abc import Sequence

from stepscope.format.saving import COLLECTIONS, Selection
from stepscope.probe.recorder import Recorder


class Wish:
    """Some selections that are due together. Its answers are remembered, since names repeat at every step."""

    def __init__(self, selections: Sequence[Selection], unmatched: set[Selection]) -> None:
        self.selections = selections
        self.kinds = {kind for kinds in COLLECTIONS.values() for kind in kinds if self._may_hold(kind)}
        self._unmatched = unmatched
        self._answers: dict[tuple[str, str], bool] = {}

    def _may_hold(self, kind: str) -> bool:
        return any(selection.may_hold(kind) for selection in self.selections)

    def holds(self, kind: str, name: str) -> bool:
        answer = self._answers.get((kind, name))
        if answer is None:
            matching = {selection for selection in self.selections if selection.holds(kind, name)}
            self._unmatched -= matching
            answer = self._answers[kind, name] = bool(matching)
        return answer

    def lists(self, step: int) -> bool:
        return any(step in selection.steps for selection in self.selections)


class Wishes:
    def __init__(self, recorder: Recorder) -> None:
        self.selections = recorder.settings.selections()
        self._recorder = recorder
        self._unmatched = set(self.selections)
        self._known: dict[tuple[Selection, ...], Wish] = {}

    def at(self, *places: tuple[str, int]) -> Wish | None:
        """What is due at any of these modes and steps."""
        worker = self._recorder.record.name
        due = tuple(s for s in self.selections if any(s.is_due(worker, *place) for place in places))
        if due and due not in self._known:
            self._known[due] = Wish(due, self._unmatched)
        return self._known.get(due)

    def declare_unmatched(self) -> None:
        """A selection that saved nothing must not look as if it had."""
        worker = self._recorder.record.name
        for selection in self.selections:
            if selection in self._unmatched and worker in (selection.workers or (worker,)):
                why = "no tensor matched it at a step when it was due. `run.stats()` has the names"
                self._recorder.missed(f"tensors to save as {selection.select!r}", why)
