from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding, spoken
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Event, Tables


@dataclass
class _Scaler:
    since: int = 0  # The first step of the latest run of steps that were mostly skipped.
    skips: int = 0
    applied: int = 0  # In a row, since the last skip.
    steps: int = 0
    first_scale: float = 0.0
    scale: float = 0.0


@dataclass
class LossScaleCollapse(Rule):
    """The loss scaler skips step after step, and its scale falls towards zero.

    **Harm.** A skipped step changes nothing, so the job runs without training. With a scale under 1, the gradients
    that do get through underflow.

    **Fix.** No scale helps where the forward pass overflows float16. Normalise the inputs, run that layer in float32,
    or use bfloat16.

    **What can fool it.** A scaler that finds its level skips a dozen steps at first, and one now and then later.
    Neither counts.
    """

    explains = (
        *SYMPTOMS,
        "non_finite",
        "input_scale",
        "poor_weight_initialization",
        "weight_update_ratio",
        "precision_loss",
    )

    skips: int = parameter(30, "skipped steps, with never ten good ones between them", least=1)
    min_scale: float = parameter(0.1, "or a scale below this")

    def __post_init__(self) -> None:
        self._scalers: dict[tuple[str, int], _Scaler] = {}
        self._origins: dict[tuple[str, int], Event] = {}

    def observe(self, new: Tables) -> None:
        for event in new.events("non_finite"):
            self._origins.setdefault((event.worker, event.attempt), event)
        for key, steps in new.training.items():
            scaled = ~np.isnan(steps.loss_scale)
            if scaled.any():
                state = self._scalers.setdefault(key, _Scaler())
                for step, scale, skipped in zip(
                    *(c[scaled].tolist() for c in (steps.step, steps.loss_scale, steps.skipped)), strict=True
                ):
                    if skipped and not state.skips:
                        state.since, state.first_scale = step, scale
                    state.applied = 0 if skipped else state.applied + 1
                    state.skips = state.skips + skipped if state.applied < 10 else 0
                    state.steps, state.scale = step - state.since + 1, scale

    def findings(self) -> list[Finding]:
        if not self._scalers:
            raise NoData("no loss scaler was seen")
        found = []
        for key, state in self._scalers.items():
            if state.skips >= self.skips or (state.skips >= 3 and state.scale < self.min_scale):
                origin = self._origins.get(key)
                layer = origin.data.get("layer") if origin else None
                cause = f" The first overflow was in {spoken(layer)}." if layer else ""
                found.append(
                    self.finding(
                        "error",
                        state.since,
                        "loss scaler",
                        message=f"The loss scaler has skipped {state.skips:,} of the {state.steps:,} steps "
                        "since, and its "
                        f"scale has fallen from {state.first_scale:.3g} to {state.scale:.2g}. Hardly anything "
                        f"is learnt.{cause}",
                        fix="Normalise the inputs, run the overflowing layer in float32, or use bfloat16.",
                        where=origin.where if origin else None,
                        worker=key[0],
                        attempt=key[1],
                        skips=state.skips,
                        scale=state.scale,
                    )
                )
        return found
