from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.trend import Trend
from stepscope.store.tables import Tables

_NEAR = 0.95  # A loss above this share of its reference has not left it.
_FIRST_STEPS = 5


class _Series:
    def __init__(self) -> None:
        self.losses = Trend()
        self.rates = Trend()
        self.first: list[float] = []
        self.last_step = 0


@dataclass
class LossNotDecreasing(Rule):
    """The training loss is no better than guessing, and is not falling.

    **Harm.** The run is using time without learning.

    **Fix.** This is a symptom, so it is folded under any finding that explains it. On its own, try a learning
    rate ten times lower and ten times higher, check that inputs and labels belong together and are scaled, and
    try to overfit one batch.

    **What can fool it.** A plateau below chance, a warm-up, a fine-tuning and the losses of a GAN are left alone.
    Chance is unknown for a hand-written loss, which need not fall at all (a policy gradient's does not), so a
    flat one is only noted. A task that is learnt suddenly looks stuck until then; the finding is then withdrawn.
    """

    num_steps: int = parameter(200, "steps before the first verdict", least=20)
    diff_percent: float = parameter(0.1, "a fall of fewer percent over half of the run is no progress", most=100)

    def __post_init__(self) -> None:
        self._series: dict[tuple[str, int, str, str], _Series] = collections.defaultdict(_Series)
        self._chances: dict[tuple[str, int, str], collections.deque[tuple[str, float]]] = {}
        self._adversarial: set[tuple[str, int]] = set()

    def observe(self, new: Tables) -> None:
        self._adversarial.update((e.worker, e.attempt) for e in new.events("several_objectives"))
        for event in new.events("loss_call"):
            if event.data["is_the_loss"] and isinstance(event.data.get("chance"), float):
                key = (event.worker, event.attempt, event.data["model"] or "")
                chances = self._chances.setdefault(key, collections.deque(maxlen=16))
                chances.append((event.subject, event.data["chance"]))
        for (worker, attempt, model, source), steps in new.losses.items():
            series = self._series[worker, attempt, model, source]
            series.losses.extend(steps.loss)
            series.rates.extend(np.nan_to_num(steps.lr))
            series.first += steps.loss[: _FIRST_STEPS - len(series.first)].tolist()
            series.last_step = int(steps.step[-1])

    def findings(self) -> list[Finding]:
        ready = {
            key: series
            for key, series in self._series.items()
            if series.losses.count >= self.num_steps and key[:2] not in self._adversarial
        }
        if not ready:
            why = "optimizers work against each other, so no loss has to fall"
            raise NoData(why if self._adversarial else f"it needs {self.num_steps} steps with a finite loss")
        return [finding for key, series in ready.items() if (finding := self._judge(key, series))]

    def _judge(self, key: tuple[str, int, str, str], series: _Series) -> Finding | None:
        losses, start = series.losses, float(np.median(series.first))
        earlier, lately = losses.over(0.25, 0.5), losses.over(0.75, 1)
        falling = earlier.is_above(lately, 2) and lately.mean < earlier.mean * (1 - self.diff_percent / 100)
        warming_up = series.rates.over(0.75, 1).mean > 1.2 * series.rates.over(0.5, 0.75).mean
        if falling or warming_up or min(start, lately.mean) <= 0:
            return None
        chances = self._chances.get(key[:3])
        chance = float(np.mean([value for _, value in chances])) if chances else None
        # Class weights and moving targets shift chance for the other losses, so those must not have fallen either.
        counts_classes = chances is not None and chances[-1][0] in ("cross_entropy", "nll_loss")
        if (chance is not None and lately.mean < _NEAR * chance) or (
            not counts_classes and lately.mean < _NEAR * start
        ):
            return None
        against = "" if chance is None else f", no better than guessing ({chance:.3g}),"
        return self.finding(
            "info" if chance is None else "warning",
            series.last_step,
            key[2] or "loss",
            message=f"After {losses.count:,} steps the loss is {lately.mean:.3g}{against} and is not falling. "
            f"It began at {start:.3g}.",
            fix="Try a learning rate ten times lower and ten times higher. Check that inputs are scaled and match "
            "their labels, and that the model can overfit one batch.",
            where=key[3] or None,
            worker=key[0],
            attempt=key[1],
            first_loss=start,
            loss=lately.mean,
            chance=chance,
        )
