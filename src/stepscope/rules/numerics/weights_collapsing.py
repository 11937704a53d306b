from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding
from stepscope.rules.progress import ModelKey, Progress
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.streak import Streaks
from stepscope.store.tables import Event, Tables

_LEAST_STEPS = 30


@dataclass
class WeightsCollapsing(Rule):
    """The weights shrink towards zero, and the model is not learning.

    **Harm.** Weight decay outweighs the gradient, so the model ends as a constant.

    **Fix.** Use far less decay. With Adam, use AdamW: Adam adds the decay to the gradient and then normalises it, which
    makes even a small one strong. Leave biases and norms undecayed.

    **What can fool it.** Weights that shrink in a model that learns are left alone, as in a normalised network.
    """

    explains = (*SYMPTOMS, "weight_update_ratio", "no_gradient", "precision_loss")

    threshold: float = parameter(0.15, "the share of its first norm that a typical layer has fallen to", most=1)

    def __post_init__(self) -> None:
        self._progress = Progress()
        self._first: dict[tuple[ModelKey, str], float] = {}
        self._shrinking: Streaks[ModelKey, tuple[float, float, str]] = Streaks()
        self._optimizers: dict[tuple[str, int], Event] = {}

    def observe(self, new: Tables) -> None:
        self._progress.observe(new)
        for event in new.events("optimizer"):
            self._optimizers[event.worker, event.attempt] = event
        for sample in new.samples:
            weights = sample.matrices("weight")
            firsts = {name: self._first.setdefault((sample.key, name), w.norm) for name, w in weights.items()}
            shares = sorted((weights[name].norm / first, name) for name, first in firsts.items() if first > 0)
            if shares:
                typical = shares[(len(shares) - 1) // 2][0]
                self._shrinking.note(sample.key, sample.step, (typical, *shares[0]) if typical < 1 else None)

    def findings(self) -> list[Finding]:
        if not self._shrinking.has_data:
            raise NoData("no weights were sampled")
        found = []
        for key, streak in self._shrinking.lasting(3):
            (typical, least, name), curve = streak.latest, self._progress.of(key)
            if typical > self.threshold or curve is None or curve.count < _LEAST_STEPS or curve.has_learnt(0.8):
                continue
            optimizer = self._optimizers.get(key[:2])
            decay = max((g.get("weight_decay", 0) for g in optimizer.data["groups"]), default=0) if optimizer else 0
            cause = f"Cut weight_decay from {decay:g}" if decay else "Cut the penalty on the weights in the loss"
            found.append(
                self.finding(
                    "warning",
                    streak.since,
                    name,
                    message=f"The weights are shrinking away: this layer's to {least:.2g} of their first norm, and a "
                    f"typical one's to {typical:.2g}. The loss is still {curve.lately:.3g}.",
                    fix=cause + (", and use AdamW." if decay and optimizer and optimizer.subject == "Adam" else "."),
                    where=optimizer.where if optimizer else None,
                    worker=key[0],
                    attempt=key[1],
                    model=key[2],
                    layers=[name],
                    share=typical,
                )
            )
        return found
