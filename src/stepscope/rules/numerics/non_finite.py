from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stepscope.rules.finding import Finding, spoken
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables

_TELLING = {
    "input": (
        "The model was given NaN or inf in {layer}, and the loss became non-finite.",
        "Clean or drop that sample. Look for missing values, and for a division by a standard deviation of zero.",
    ),
    "weights": (
        "The weights of {layer} were non-finite before the first update.",
        "Check the initialisation, and any checkpoint that was loaded.",
    ),
    "optimizer": (
        "The weights were non-finite after the update before this step, first in {layer}.",
        "Lower the learning rate. With float16 weights, keep them in float32 and use autocast, or raise Adam's eps.",
    ),
    "forward": (
        "The forward pass made NaN or inf, first in {layer}, from finite inputs and weights.",
        "If values grew before it, lower the learning rate or clip gradients. If not, look there for a log, root "
        "or division at zero, a fully masked row, or a float16 overflow.",
    ),
    "loss": (
        "The loss is NaN or inf, although the model's layers gave finite values.",
        "Check the targets for NaN, and that a batch has any valid ones. In a hand-written loss, use log_softmax or "
        "a with-logits loss, and keep logs, roots and divisions away from zero.",
    ),
    "backward": (
        "The loss was finite, but the backward pass made NaN or inf gradients, first in {layer}.",
        "Look just after that layer for a root, power or log at zero, or a `where` that hides an unsafe branch. "
        "Add an epsilon, or make the input safe first.",
    ),
    "forward or loss": (
        "The loss is NaN or inf. The layer that made it could not be seen.",
        "Check the data for NaN, lower the learning rate, and keep logs, roots and divisions away from zero.",
    ),
    "evaluation": (
        "The evaluation loss is NaN or inf, although the training loss was finite.",
        "Check the evaluation data for NaN and for empty batches, and BatchNorm's running statistics for inf.",
    ),
}


@dataclass
class NonFinite(Rule):
    """A loss or a gradient is NaN or infinite.

    **Harm.** One update with a non-finite gradient spoils every weight that it reaches, for good.

    **Fix.** It depends on where the value was born, so the finding names the phase (input, forward, loss,
    backward, optimizer or evaluation) and the first layer that was hit.

    **What can fool it.** Masks of -inf, and the overflows by which a loss scaler finds its level, are not
    reported. A non-finite loss whose step the scaler skipped is only a warning, since the weights survive.
    """

    explains = ("dead_relu", "loss_not_decreasing", "overfit", "vanishing_gradient")

    def __post_init__(self) -> None:
        self._has_losses = False
        self._origins: dict[tuple[str, int], Event] = {}
        self._first: dict[tuple[str, int, str], dict[Any, Any]] = {}
        self._counts: dict[tuple[str, int, str], int] = {}
        self._applied: set[tuple[str, int, str]] = set()

    def observe(self, new: Tables) -> None:
        for event in new.events("non_finite"):
            self._origins.setdefault((event.worker, event.attempt), event)
        if not new.has("steps"):
            return
        steps = new.steps
        self._has_losses = self._has_losses or bool((steps["loss"].notna() | steps["non_finite"]).any())
        if not steps["non_finite"].any():
            return
        for _, rows in steps[steps["non_finite"]].groupby(["worker", "attempt", "mode"]):
            first = rows.iloc[:1].to_dict("records")[0]
            key = (first["worker"], first["attempt"], first["mode"])
            self._first.setdefault(key, first)
            self._counts[key] = self._counts.get(key, 0) + len(rows)
            if not rows["skipped"].all():
                self._applied.add(key)

    def findings(self) -> list[Finding]:
        if not self._has_losses and not self._origins:
            raise NoData("no loss was seen")
        workers = {key[:2] for key in self._first} | set(self._origins)
        found = [self._judge(worker, attempt) for worker, attempt in sorted(workers)]
        # A NaN spreads to every rank within a step. The one where it was born knows the most.
        born = [f for f in found if f.evidence["phase"] not in ("backward", "optimizer", "evaluation")]
        first = min(found, key=lambda f: (f.evidence["attempt"], f.step, f not in born), default=None)
        return [] if first is None else [first]

    def _judge(self, worker: str, attempt: int) -> Finding:
        key = (worker, attempt, "train")
        origin, row = self._origins.get((worker, attempt)), self._first.get(key)
        if origin is None and row is None:
            key = (worker, attempt, "eval")
            row = self._first[key]
        if origin is not None and (row is None or origin.step <= row["step"]):
            step, where, facts = origin.step, origin.where, origin.data
        else:
            assert row is not None
            phase = "backward" if abs(row["loss"]) < float("inf") else "forward or loss"
            step, where = row["train_step"], row["source"]
            facts = {"phase": "evaluation" if row["mode"] == "eval" else phase}
        phase, layer = facts["phase"], facts.get("layer")
        place = "a layer that could not be seen" if layer is None else spoken(layer)
        if facts.get("inherited"):
            place = f"the code just before {place}"
        elif facts.get("type"):
            place = f"{place} ({facts['type']})"
        message, fix = _TELLING[phase]
        message, count = message.format(layer=place), self._counts.get(key, 0)
        if count > 1:
            message += f" {count:,} {'batches' if phase == 'evaluation' else 'steps'} were hit."
        survived = key in self._first and key not in self._applied
        return self.finding(
            "warning" if survived else "error",
            step,
            layer or "loss",
            message=message + (" The loss scaler skipped the update." if survived else ""),
            fix=fix,
            where=where if isinstance(where, str) else None,
            worker=worker,
            attempt=attempt,
            phase=phase,
            layer=layer,
            steps_hit=count,
        )

    def is_root_cause(self, finding: Finding) -> bool:
        return finding.evidence["phase"] in ("input", "weights")
