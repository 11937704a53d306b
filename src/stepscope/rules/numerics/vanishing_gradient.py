from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Tables

_LEAST_LAYERS = 3
_STEADY_SHARE = 0.7
_MOVING = 1e-5  # An update of this size, relative to the weights, is progress.


@dataclass
class _Streak:
    """The latest run of sampled steps in which the gradient vanished."""

    since: int
    samples: int = 0
    last: int = 0
    layers: list[str] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)


@dataclass
class VanishingGradient(Rule):
    """The gradient shrinks from layer to layer, until the first layers no longer learn.

    **Harm.** The first layers stay as they were initialised. The total gradient norm hides this, because the
    last layers dominate it.

    **Fix.** Use ReLU-like activations in place of sigmoid or tanh, add residual connections or normalisation,
    and check the initialisation.

    **What can fool it.** Only weight matrices count, since some biases have no gradient by algebra. A gradient
    of exactly zero is left alone, as in a branch that starts at zero. So is one that an adaptive optimizer
    turns into real updates, or that recovers.
    """

    explains = ("loss_not_decreasing",)

    threshold: float = parameter(1e-6, "the first layer's gradient, as root mean square, must be below this")
    ratio: float = parameter(1e-4, "and below this share of the largest later layer's", most=1)
    num_steps: int = parameter(20, "for at least this many steps", least=1)

    def __post_init__(self) -> None:
        self._streaks: dict[tuple[str, int, str], _Streak | None] = {}
        self._judged = False

    def observe(self, new: Tables) -> None:
        for sample in new.samples:
            kinds = {
                kind: {(stat.position, name): stat.rms for name, stat in sample.matrices(kind).items()}
                for kind in ("gradient", "weight", "update")
            }
            self._observe_step(sample.key, sample.step, kinds)

    def _observe_step(
        self, key: tuple[str, int, str], step: int, kinds: dict[str, dict[tuple[int, str], float]]
    ) -> None:
        gradients = sorted((layer, size) for layer, size in kinds.get("gradient", {}).items() if size > 0)
        if len(gradients) < _LEAST_LAYERS:
            return
        self._judged = self._judged or step >= self.num_steps
        first, sizes = gradients[0][0], np.array([size for _, size in gradients])
        top = int(sizes.argmax())
        vanishes = (
            top >= _LEAST_LAYERS - 1
            and sizes[0] < min(self.threshold, self.ratio * sizes[top])
            and np.mean(np.diff(sizes[: top + 1]) > 0) >= _STEADY_SHARE
            # One small layer is not a decay with depth: the second must be far down too.
            and sizes[1] < self.ratio**0.5 * sizes[top]
            and not kinds.get("update", {}).get(first, 0.0) > _MOVING * kinds.get("weight", {}).get(first, 0.0)
        )
        streak = self._streaks[key] = (self._streaks.get(key) or _Streak(step)) if vanishes else None
        if streak is not None:
            streak.samples, streak.last = streak.samples + 1, step
            streak.layers = [name for (_, name), _ in gradients[: top + 1]]
            streak.sizes = sizes[: top + 1].tolist()

    def findings(self) -> list[Finding]:
        if not self._judged:
            raise NoData(f"it needs {self.num_steps} steps of gradients in {_LEAST_LAYERS} or more layers")
        return [
            self.finding(
                "warning",
                streak.since,
                streak.layers[0],
                message=f"The gradient shrinks by {np.log10(streak.sizes[-1] / streak.sizes[0]):.0f} orders of "
                f"magnitude over {len(streak.layers)} layers, from {streak.sizes[-1]:.1e} in {streak.layers[-1]} to "
                f"{streak.sizes[0]:.1e} here, so the first layers hardly change.",
                fix="Use ReLU or GELU in place of sigmoid or tanh, add residual connections or normalisation, "
                "and check the initialisation.",
                worker=worker,
                attempt=attempt,
                model=model,
                first_gradient=streak.sizes[0],
                largest_gradient=streak.sizes[-1],
                last_step=streak.last,
            )
            for (worker, attempt, model), streak in self._streaks.items()
            if streak is not None and streak.samples >= 3 and streak.last - streak.since >= self.num_steps
        ]
