from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

from stepscope.rules.finding import Finding, Severity
from stepscope.rules.progress import ModelKey
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables


@dataclass
class WrongMode(Rule):
    """A model with dropout or BatchNorm is trained in eval mode, or validated in train mode.

    **Harm.** In eval mode there is no dropout, and BatchNorm's statistics stand still. In train mode the validation
    loss is noisy, and the validation data seeps into BatchNorm's statistics.

    **Fix.** Call `model.eval()` before each validation, and `model.train()` after it.

    **What can fool it.** Single layers that are frozen are safe, as is a model with no such layers. One that is in
    eval mode from its first step is only noted, unless its BatchNorm has no statistics yet. Monte Carlo dropout with
    a loss trips it.
    """

    explains = ("loss_not_decreasing", "overfit", "overtraining", "exploding_tensor")

    def __post_init__(self) -> None:
        self._seen = False
        self._training: dict[ModelKey, Event] = {}
        self._evaluations: dict[tuple[ModelKey, str | None], list[Event]] = collections.defaultdict(list)
        self._trained: set[ModelKey] = set()

    def observe(self, new: Tables) -> None:
        for event in new.events("training_mode", "evaluation"):
            self._seen, key = True, (event.worker, event.attempt, event.subject)
            depends = event.data.get("batch_norms") or event.data.get("dropouts")
            if event.kind == "training_mode":
                self._trained.add(key)
                earlier = self._training.get(key)
                if depends and not event.data["training"] and (earlier is None or not earlier.data["before"]):
                    self._training[key] = event
            elif depends and event.data["training"] and len(self._evaluations[key, event.where]) < 4:
                self._evaluations[key, event.where].append(event)

    def findings(self) -> list[Finding]:
        if not self._seen:
            raise NoData("no model was seen with its optimizer")
        validated = [events for (key, _), events in self._evaluations.items() if key in self._trained]
        return [*map(self._of_training, self._training.values()), *map(self._of_evaluation, validated)]

    def _of_training(self, event: Event) -> Finding:
        facts = event.data
        severity: Severity = "error"
        if facts["before"] and facts["after_evaluation"]:
            cause, fix = (
                "It was put there for a validation, and not switched back.",
                "Call model.train() after each validation.",
            )
        else:
            severity = "error" if facts["untouched_statistics"] else "warning" if facts["before"] else "info"
            cause = (
                "Its BatchNorm has no statistics yet, so it does not normalise."
                if facts["untouched_statistics"]
                else ""
            )
            fix = "Call model.train() before training. To freeze single layers, call eval() on those alone."
        message = f"From here the model is trained in eval mode, which switches off its {_layers(facts)}. {cause}"
        return self._finding(severity, event, message.rstrip(), fix)

    def _of_evaluation(self, events: list[Event]) -> Finding:
        event = events[0]
        # A loss that is taken at every step is more likely part of the method.
        each_step = len(events) > 2 and events[-1].step - event.step == len(events) - 1
        harm = (
            "The validation data changes BatchNorm's statistics."
            if event.data["batch_norms"]
            else "The loss is noisy, and too high."
        )
        return self._finding(
            "info" if each_step else "error" if event.data["batch_norms"] else "warning",
            event,
            f"The model is evaluated in train mode, with its {_layers(event.data)} active. {harm}",
            "Call model.eval() before this, and model.train() after it.",
        )

    def _finding(self, severity: Severity, event: Event, message: str, fix: str) -> Finding:
        where, worker, attempt = event.where, event.worker, event.attempt
        return self.finding(
            severity, event.step, event.subject, message=message, fix=fix, where=where, worker=worker, attempt=attempt
        )


def _layers(facts: dict[str, Any]) -> str:
    return " and ".join(
        name for name, key in (("dropout", "dropouts"), ("BatchNorm updates", "batch_norms")) if facts[key]
    )
