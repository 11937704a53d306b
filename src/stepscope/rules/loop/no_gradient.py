from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding, Severity
from stepscope.rules.progress import ModelKey, Progress
from stepscope.rules.rule import NoData, Rule
from stepscope.rules.streak import Streaks
from stepscope.store.tables import Event, Tables


@dataclass
class NoGradient(Rule):
    """The backward pass does not reach the model, or some of its layers.

    **Harm.** Those layers run, and the optimizer holds them, but they stay as they began. Where the rest still learns,
    the loss falls and hides it.

    **Fix.** Keep the way from the layer to the loss in tensor operations: no `detach()`, `.data`, `item()`, NumPy or
    `torch.tensor(...)` on it. Clip gradients, not the loss. Give `checkpoint` `use_reentrant=False`.

    **What can fool it.** Layers that do not run in a step, such as idle experts, are safe, as are those under
    `no_grad`. A head whose output the loss ignores is only noted. A backbone that is detached on purpose trips it.
    """

    explains = (*SYMPTOMS, "weight_update_ratio", "clipping_misplaced")

    def __post_init__(self) -> None:
        self._progress = Progress()
        self._unreached: dict[ModelKey, tuple[int, Event]] = {}
        self._zero: Streaks[ModelKey, bool] = Streaks()

    def observe(self, new: Tables) -> None:
        self._progress.observe(new)
        for event in new.events("unreached"):
            key = (event.worker, event.attempt, event.subject)
            since = self._unreached[key][0] if event.data["samples"] > 1 and key in self._unreached else event.step
            self._unreached[key] = (since, event)
        for sample in new.samples:
            if gradients := sample.of("gradient"):
                self._zero.note(sample.key, sample.step, all(stat.norm == 0 for stat in gradients) or None)

    def findings(self) -> list[Finding]:
        if not self._unreached and not self._zero.has_data:
            raise NoData("no gradients were sampled")
        lasting = [(since, event) for since, event in self._unreached.values() if event.data["samples"] >= 3]
        found = [self._of_unreached(since, event) for since, event in lasting if event.data["missing"]]
        for key, streak in self._zero.lasting(3):
            curve = self._progress.of(key)
            # A margin loss that is met has no gradient, and rightly so.
            if (
                curve is not None
                and abs(curve.losses.between(streak.since - curve.first_step, curve.count).mean) > 1e-6
            ):
                found.append(
                    self.finding(
                        "error",
                        streak.since,
                        key[2],
                        message="Every gradient is exactly zero from here on, although the loss is "
                        f"{curve.lately:.3g}.",
                        fix="Look between the model and the loss for what has no slope: clamp, round, argmax "
                        "or a factor of 0.",
                        where=curve.source,
                        worker=key[0],
                        attempt=key[1],
                        model=key[2],
                    )
                )
        return found

    def _of_unreached(self, since: int, event: Event) -> Finding:
        facts, names = event.data, event.data["names"]
        listed = ", ".join(names[:2]) + (f" and {facts['missing'] - 2} more" if facts["missing"] > 2 else "")
        severity: Severity = "error" if facts["upstream"] else "warning" if facts["detached"] else "info"
        subject = names[-1].rpartition(".")[0] or event.subject
        message = f"No gradient reaches {listed}, although they run and the optimizer holds them. They never change."
        fix = "Remove the detach(), .data or torch.tensor(...) after them. To freeze them, call requires_grad_(False)."
        if not facts["reached"]:
            subject, message = (
                event.subject,
                "The backward pass reaches none of the model's parameters, so nothing is learnt.",
            )
            fix = "Compute the loss from the model's output with tensor operations: no item(), detach() or NumPy."
        if facts["checkpointed"]:
            fix = (
                "Pass use_reentrant=False to checkpoint(). The reentrant form needs an input that requires a gradient."
            )
        elif severity == "info":
            fix = "If the loss is not meant to use their output, call requires_grad_(False) on them."
        return self.finding(
            severity,
            since,
            subject,
            message=message,
            fix=fix,
            where=event.where,
            worker=event.worker,
            attempt=event.attempt,
            model=event.subject,
            parameters=names,
        )
