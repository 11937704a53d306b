from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules.finding import Finding
from stepscope.rules.progress import NEAR, Curve, ModelKey, Progress
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Tables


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
        self._progress = Progress()

    def observe(self, new: Tables) -> None:
        self._progress.observe(new)

    def findings(self) -> list[Finding]:
        adversarial = self._progress.adversarial
        ready = [(k, c) for k, c in self._progress.curves() if c.count >= self.num_steps and k[:2] not in adversarial]
        if not ready:
            why = "optimizers work against each other, so no loss has to fall"
            raise NoData(why if adversarial else f"it needs {self.num_steps} steps with a finite loss")
        return [finding for key, curve in ready if (finding := self._judge(key, curve))]

    def _judge(self, key: ModelKey, curve: Curve) -> Finding | None:
        earlier, lately, start, chance = (
            curve.losses.over(0.25, 0.5),
            curve.losses.over(0.75, 1),
            curve.start,
            curve.chance,
        )
        falling = earlier.is_above(lately, 2) and lately.mean < earlier.mean * (1 - self.diff_percent / 100)
        if falling or curve.is_warming_up or min(start, lately.mean) <= 0:
            return None
        # Class weights and moving targets shift chance for the other losses, so those must not have fallen either.
        if (chance is not None and lately.mean < NEAR * chance) or (
            not curve.counts_classes and lately.mean < NEAR * start
        ):
            return None
        against = "" if chance is None else f", no better than guessing ({chance:.3g}),"
        proviso = "That is normal in reinforcement learning. Otherwise, try" if chance is None else "Try"
        return self.finding(
            "info" if chance is None else "warning",
            curve.last_step,
            key[2] or "loss",
            message=f"After {curve.count:,} steps the loss is {lately.mean:.3g}{against} and is not falling. "
            f"It began at {start:.3g}.",
            fix=f"{proviso} a learning rate ten times lower and ten times higher. Check that inputs are scaled and "
            "match their labels, and that the model can overfit one batch.",
            where=curve.source,
            worker=key[0],
            attempt=key[1],
            first_loss=start,
            loss=lately.mean,
            chance=chance,
        )
