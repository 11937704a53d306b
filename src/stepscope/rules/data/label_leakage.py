from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

from stepscope.rules.finding import Finding, Severity
from stepscope.rules.progress import ModelKey, Progress
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables

_BATCHES = 8
_LEAST_SEQUENCES = 24
_LOOKAHEAD = 0.08  # Of the scores' spread. Rounding in 16 bits stays well below it.


@dataclass
class LabelLeakage(Rule):
    """The model can see what it is asked to predict, or its labels are shifted wrongly.

    **Harm.** It learns to copy. The loss is excellent, in validation too, and the model is useless where the answer is
    not at hand, as in generation.

    **Fix.** Give attention a causal mask. Shift the labels by exactly one, either in the data or in the model. Take the
    target out of the features.

    **What can fool it.** Without dropout, a model that looks ahead shows at once, since sequences that begin alike
    get different scores. One that keeps a state of its own between batches can trip that. With dropout it shows once
    all positions have become easy but the last, if that has a label. Reconstructing the input on purpose, as an
    autoencoder does, trips it once the loss is near zero.
    """

    explains = ("loss_not_decreasing", "overfit", "overtraining")

    def __post_init__(self) -> None:
        self._progress = Progress()
        self._first: dict[tuple[ModelKey, str | None], int] = {}
        self._recent: dict[tuple[ModelKey, str | None], collections.deque[Event]] = {}

    def observe(self, new: Tables) -> None:
        self._progress.observe(new)
        for event in new.events("labels"):
            key = ((event.worker, event.attempt, event.data["model"] or ""), event.where)
            self._first.setdefault(key, event.step)
            self._recent.setdefault(key, collections.deque(maxlen=_BATCHES)).append(event)

    def findings(self) -> list[Finding]:
        ready = {key: list(events) for key, events in self._recent.items() if len(events) == _BATCHES}
        if not ready:
            raise NoData(f"it needs the labels of {_BATCHES} sampled batches")
        found = []
        for key, events in ready.items():
            if told := self._judge(key[0], [event.data for event in events]):
                last, (severity, message, fix) = events[-1], told
                evidence = {"worker": last.worker, "attempt": last.attempt}
                found.append(
                    self.finding(
                        severity, self._first[key], last.subject, message=message, fix=fix, where=last.where, **evidence
                    )
                )
        return found

    def _judge(self, key: ModelKey, batches: list[dict[str, Any]]) -> tuple[Severity, str, str] | None:
        columns, shifts = ({batch.get(name) for batch in batches} for name in ("copied_column", "shift"))
        curve, once = (
            self._progress.of(key),
            "Shift the labels by one, either in the data or in the model, but not in both.",
        )
        if len(columns) == 1 and None not in columns:
            return "error", f"Column {columns.pop()} of the input is the label itself.", "Take it out of the features."
        if shifts == {2}:
            return "error", "The labels are the input shifted by two, so the model learns to skip a token.", once
        if shifts == {0} and curve is not None and curve.has_learnt(0.3):
            message = (
                "The labels are the input itself, not the next token, and the model has learnt to copy: its loss "
                f"is {curve.lately:.2g}."
            )
            return "error", message, once
        mask = "Give attention a causal mask and a softmax over the keys, and let no other layer look ahead."
        gaps = [b["lookahead"] for b in batches if b.get("pure") and isinstance(b.get("lookahead"), float)]
        if shifts == {1} and len(gaps) >= 3 and min(gaps) > _LOOKAHEAD:
            message = "The model sees the tokens that it should predict: sequences that begin with the same token get"
            return "error", f"{message} different scores at that first position.", mask
        along, across = ([batch.get(name, 0.0) for batch in batches] for name in ("repeats_in_time", "repeats_across"))
        if shifts == {1} and all(b > a for a, b in zip(along, across, strict=True)) and sum(across) > 1.6 * sum(along):
            message = "The text seems to run across the batch: pairs of tokens recur far more between neighbouring"
            return (
                "warning",
                f"{message} sequences than along one. So a label is not the next token of the text.",
                "Check the view or reshape that cuts the text into batches: it may need a transpose.",
            )
        sequences = sum(batch.get("sequences", 0) for batch in batches)
        if shifts != {1} or sequences < _LEAST_SEQUENCES:
            return None
        last, earlier = (sum(batch[name] for batch in batches) / sequences for name in ("last_loss", "earlier_loss"))
        steady = sum(batch["last_loss"] > 1.25 * batch["earlier_loss"] for batch in batches) >= _BATCHES - 1
        if not (steady and last > 1.6 * earlier and last - earlier > 0.6):
            return None
        return (
            "error",
            f"The model sees the tokens that it should predict. Its loss is {earlier:.2g} where the next "
            "token is in the "
            f"input, but {last:.2g} at the last position, where it is not.",
            mask,
        )
