from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding
from stepscope.rules.progress import ModelKey
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Tables

_SETTLING = 20  # Steps within which a spike must be over.


@dataclass
class _Runaway:
    """The loss since it was last near where it began."""

    reference: float
    calm_at: int
    last: int = 0
    peak: float = 0.0


@dataclass
class _Growth:
    first: float
    since: int
    latest: float = 0.0
    samples: int = 0


@dataclass
class ExplodingTensor(Rule):
    """The loss, an activation or the scores of an attention layer grow without bound, while still finite.

    **Harm.** A diverging run ends in NaN, or with weights that are of no use. Huge attention scores make each
    position look at just one other, and stop its gradient.

    **Fix.** Cut the learning rate tenfold, and add a warm-up and gradient clipping. For attention, normalise queries
    and keys.

    **What can fool it.** Growth is measured against the run's own start, so values that are large but stable are
    safe, as is a spike that is over within 20 steps. Masks are left out. `non_finite` covers NaN and inf.
    """

    explains = (*SYMPTOMS, "non_finite", "weight_update_ratio")

    growth: float = parameter(1000.0, "how many times its start a loss or an activation must reach", least=2)
    attention_score: float = parameter(500.0, "and the score that attention must reach, from under a tenth of it")
    only_nan: bool = parameter(False, "leave growth alone, so that only `non_finite` speaks")

    def __post_init__(self) -> None:
        self._losses: dict[tuple[str, int, str, str], _Runaway] = {}
        self._layers: dict[tuple[ModelKey, str, bool], _Growth] = {}
        self._spoiled_at: dict[tuple[str, int], int] = {}

    def observe(self, new: Tables) -> None:
        for key, steps in new.training.items():
            if len(spoiled := steps.step[steps.non_finite]):
                self._spoiled_at.setdefault(key, int(spoiled[0]))
        for key, steps in new.losses.items():
            # A loss may begin near zero, as a policy gradient's does.
            state = self._losses.setdefault(key, _Runaway(max(abs(steps.loss[0]), 1.0), int(steps.step[0])))
            calm = np.flatnonzero(np.abs(steps.loss) < 3 * state.reference)
            if len(calm):
                state.calm_at, state.peak = int(steps.step[calm[-1]]), 0.0
            state.peak = float(np.abs(steps.loss[calm[-1] if len(calm) else 0 :]).max(initial=state.peak))
            state.last = int(steps.step[-1])
        for sample in new.samples:
            for stat in sample.of("activation"):
                attends = stat.layer_type == "attention"
                size = abs(stat.max) if attends else abs(stat.mean) + stat.std if stat.min > -1e4 else abs(stat.max)
                if stat.call or not size > 0:
                    continue
                layer = self._layers.setdefault((sample.key, stat.name, attends), _Growth(size, sample.step))
                layer.latest, layer.since = size, layer.since if size > 3 * layer.first else sample.step
                limit = max(self.attention_score, 10 * layer.first) if attends else self.growth * max(layer.first, 10)
                layer.samples = layer.samples + 1 if size > limit else 0

    def findings(self) -> list[Finding]:
        if not self._losses:
            raise NoData("no finite loss was seen")
        if self.only_nan:
            return []
        found = [finding for key, state in self._losses.items() if (finding := self._of_loss(key, state))]
        grown = [(not key[2], layer.since, key) for key, layer in self._layers.items() if layer.samples >= 3]
        return found or [self._of_layer(min(grown)[2], len(grown))] if found or grown else []

    def _of_loss(self, key: tuple[str, int, str, str], state: _Runaway) -> Finding | None:
        spoiled = self._spoiled_at.get(key[:2], -1) > state.calm_at
        if state.peak < self.growth * state.reference or not (spoiled or state.last - state.calm_at >= _SETTLING):
            return None
        ending = "and then became NaN or inf" if spoiled else "and has not come back"
        return self.finding(
            "error",
            state.calm_at,
            key[2] or "loss",
            message=f"The training diverges. From here the loss grew from under {3 * state.reference:.2g} to "
            f"{state.peak:.2g}, {ending}.",
            fix="Cut the learning rate tenfold. Add a warm-up, and clip the gradients.",
            where=key[3] or None,
            worker=key[0],
            attempt=key[1],
            peak=state.peak,
        )

    def _of_layer(self, key: tuple[ModelKey, str, bool], count: int) -> Finding:
        (worker, attempt, model), name, attends = key
        layer = self._layers[key]
        what = "The largest attention score" if attends else "This layer's output"
        harm = ", so each position sees only one other and gets no gradient" if attends else ""
        more = f" {count - 1} more layers have grown like it." if count > 1 else ""
        return self.finding(
            "warning",
            layer.since,
            name,
            message=f"{what} has grown from {layer.first:.3g} to {layer.latest:.3g}{harm}.{more}",
            fix="Lower the learning rate and lengthen the warm-up. "
            + ("Normalise queries and keys." if attends else "Add normalisation, or weight decay."),
            worker=worker,
            attempt=attempt,
            model=model,
            layers=[name],
            first=layer.first,
            latest=layer.latest,
        )
