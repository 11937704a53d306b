from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding, Severity
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables

_LEAST_STEPS = 3
_LEAST_PASSES = 8
_IDLE_STEPS = 25


@dataclass
class GradientsDiscarded(Rule):
    """Backward passes make gradients that no update uses.

    **Harm.** If they are cleared before the step, or there is no step, nothing is learnt. If each micro-batch clears
    those of the one before, only the last counts.

    **Fix.** Keep the order: `zero_grad()`, then every `backward()` of the step, then `step()` of every optimizer.

    **What can fool it.** A GAN, an adversarial attack, sharpness-aware minimisation and a batch that is skipped now and
    then are safe. Backward passes that only measure something, in train mode and in most steps, trip it.
    """

    explains = (
        *SYMPTOMS,
        "weight_update_ratio",
        "no_gradient",
        "clipping_misplaced",
        "precision_loss",
        "schedule_mismatch",
    )

    def __post_init__(self) -> None:
        self._latest: dict[tuple[str, int, str, str | None], Event] = {}
        self._stepped: set[tuple[str, int, int]] = set()
        self._trained: set[tuple[str, int]] = set()

    def observe(self, new: Tables) -> None:
        self._stepped.update((event.worker, event.attempt, event.data["serial"]) for event in new.events("optimizer"))
        self._trained.update(new.training)
        for event in new.events("discarded_gradients", "unused_gradients", "idle_optimizer"):
            key = (event.worker, event.attempt, event.kind, event.where)
            if (
                event.kind != "discarded_gradients"
                or _is_habit(event)
                or key not in self._latest
                or not _is_habit(self._latest[key])
            ):
                self._latest[key] = event

    def findings(self) -> list[Finding]:
        if not self._stepped and not self._latest:
            raise NoData("no optimizer was seen")
        found = []
        for event in self._latest.values():
            if told := self._judge(event):
                severity, step, message, fix = told
                evidence = {"worker": event.worker, "attempt": event.attempt, "passes": event.data.get("passes")}
                found.append(
                    self.finding(severity, step, event.subject, message=message, fix=fix, where=event.where, **evidence)
                )
        return found

    def _judge(self, event: Event) -> tuple[Severity, int, str, str] | None:
        facts, order = event.data, "Keep the order: zero_grad(), backward(), step()."
        if event.kind == "idle_optimizer":
            if (event.worker, event.attempt, facts["serial"]) in self._stepped or event.step - facts[
                "since"
            ] < _IDLE_STEPS:
                return None
            message = f"This optimizer's parameters get gradients, but it has not stepped once in {event.step:,} steps."
            return "warning", facts["since"], message, "Call its step() and zero_grad() too."
        never = (event.worker, event.attempt) not in self._trained
        if event.kind == "unused_gradients" or (never and facts["passes"] >= _LEAST_PASSES):
            message = "Backward passes run here, but no optimizer step follows them, so the weights do not change."
            # After a training, such passes may be a measurement.
            return "error" if never else "info", event.step, message, "Call optimizer.step() after backward()."
        if not _is_habit(event):
            return None
        if facts["last"]:
            message = (
                "The gradients of this backward pass are cleared before the optimizer steps, so it has nothing "
                "to apply."
            )
            return "error", facts["since"], message, order
        return (
            "error",
            facts["since"],
            f"The gradients of this backward pass are cleared before any step uses them: {facts['passes']:,} times in "
            f"the first {event.step - facts['since'] + 1:,} steps from here.",
            "When accumulating, call zero_grad() only after step(), not for each micro-batch.",
        )


def _is_habit(event: Event) -> bool:
    steps: int = event.data["steps"]
    return steps >= max(_LEAST_STEPS, 0.3 * (event.step - event.data["since"] + 1))
