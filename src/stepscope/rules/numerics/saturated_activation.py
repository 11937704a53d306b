from __future__ import annotations

import math
import re
from dataclasses import dataclass

from stepscope.rules.finding import Finding
from stepscope.rules.progress import ModelKey, Progress
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.streak import Streaks
from stepscope.store.tables import Tables

_SAMPLES = 8


@dataclass
class SaturatedActivation(Rule):
    """A hidden tanh or sigmoid layer sits on its flat ends, and the model is not learning.

    **Harm.** On the flat ends the slope is nearly zero, so hardly any gradient passes to the layers before.

    **Fix.** Scale down the inputs or the initial weights, put a normalisation before it, or use ReLU or GELU.

    **What can fool it.** Gates and output layers saturate when they are sure, so the last layer is left out, as is
    any model that learns well. It sees the mean slope over a layer's outputs, and counts the layer as saturated if
    that is no more than with `threshold_layer` percent of them at the bounds.
    """

    explains = ("loss_not_decreasing", "vanishing_gradient", "class_imbalance")

    tensor_regex: str = parameter("", "only layers whose name contains a match")
    threshold_tanh_max: float = parameter(3.0, "the input above which tanh is flat")
    threshold_tanh_min: float = parameter(-3.0, "and below which", least=-math.inf, most=0)
    threshold_sigmoid_max: float = parameter(6.0, "the same for sigmoid")
    threshold_sigmoid_min: float = parameter(-6.0, "and below which", least=-math.inf, most=0)
    threshold_layer: float = parameter(85.0, "percent of a layer that must be flat", most=100)

    def __post_init__(self) -> None:
        self._progress = Progress()
        self._streaks: Streaks[tuple[ModelKey, int, str], float] = Streaks()

    def observe(self, new: Tables) -> None:
        self._progress.observe(new)
        for sample in new.samples:
            for stat in sample.of("activation")[:-1]:
                kind = stat.layer_type.lower()
                if kind in ("tanh", "sigmoid") and not stat.call and re.search(self.tensor_regex, stat.name):
                    # As shares of the steepest slope: 1 - y² for tanh, and 4y(1 - y) for sigmoid.
                    slope = max(1 - stat.rms**2 if kind == "tanh" else 4 * (stat.mean - stat.rms**2), 0.0)
                    flat = slope <= 1 - self.threshold_layer / 100 * (1 - self._slope_at_bound(kind))
                    self._streaks.note((sample.key, stat.position, stat.name), sample.step, slope if flat else None)

    def _slope_at_bound(self, kind: str) -> float:
        if kind == "tanh":
            return 1 - math.tanh(min(self.threshold_tanh_max, -self.threshold_tanh_min)) ** 2
        return 1 - math.tanh(min(self.threshold_sigmoid_max, -self.threshold_sigmoid_min) / 2) ** 2

    def findings(self) -> list[Finding]:
        if not self._streaks.has_data:
            raise NoData("no hidden tanh or sigmoid was sampled")
        flat = sorted(self._streaks.lasting(_SAMPLES, 30), key=lambda pair: pair[0])
        for (key, _, name), streak in flat:
            curve = self._progress.of(key)
            if curve is not None and not curve.has_learnt(0.7):
                names = [other[2] for other, _ in flat if other[0] == key]
                more = f" {len(names) - 1} more layers are as flat." if len(names) > 1 else ""
                return [
                    self.finding(
                        "warning",
                        streak.since,
                        name,
                        message=f"This layer is saturated: on average it passes {streak.latest:.1%} of the gradient "
                        f"that it could, and the loss is still {curve.lately:.3g}.{more}",
                        fix="Scale down the inputs or the initial weights, normalise before it, or use ReLU or GELU.",
                        worker=key[0],
                        attempt=key[1],
                        model=key[2],
                        layers=names,
                        slope=streak.latest,
                    )
                ]
        return []
