from __future__ import annotations

import collections
import math
import re
from dataclasses import dataclass

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding
from stepscope.rules.progress import ModelKey
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.rules.streak import Streak, Streaks
from stepscope.store.samples import Sample, Stat
from stepscope.store.tables import Event, Tables

_SAMPLES = 3
_LEAST_VALUES = 200


@dataclass
class _Spread:
    """The range of one input's mean and standard deviation over its training batches."""

    samples: int = 0
    means: tuple[float, float] = (math.inf, -math.inf)
    deviations: tuple[float, float] = (math.inf, -math.inf)


@dataclass
class InputScale(Rule):
    """The model's inputs are far from unit scale, or are scaled differently in validation than in training.

    **Harm.** Initial weights and learning rates assume inputs near 1. Far above that the first steps blow up, and far
    below the signal drowns in the biases. A validation on another scale says nothing about the model.

    **Fix.** Normalise once, with the training set's mean and deviation, and in the same way for every split.

    **What can fool it.** Token ids are safe, as are raw inputs that the model rescales or normalises itself. Only the
    first input is judged. Validation data that really is different, such as later years of a trend, trips it.
    """

    explains = (
        *SYMPTOMS,
        "poor_weight_initialization",
        "exploding_tensor",
        "weight_update_ratio",
        "weights_collapsing",
    )

    large: float = parameter(20.0, "the root mean square above which an input is too large")
    small: float = parameter(0.03, "the largest value under which it is too small")
    mismatch: float = parameter(1.7, "the factor by which validation's spread may differ from training's", least=1)
    threshold_mean: float = parameter(math.inf, "the largest mean allowed, if you want inputs centred")
    threshold_samples: int = parameter(0, "training samples before the first verdict")
    regex: str = parameter("", "only an input whose name contains a match")

    def __post_init__(self) -> None:
        self._streaks: Streaks[ModelKey, Stat] = Streaks()
        self._spreads: dict[tuple[ModelKey, str], _Spread] = collections.defaultdict(_Spread)
        self._evaluations: dict[tuple[ModelKey, str | None], collections.deque[Event]] = {}
        self._rows: collections.Counter[ModelKey] = collections.Counter()

    def observe(self, new: Tables) -> None:
        for event in new.events("evaluation"):
            if isinstance(event.data.get("input", {}).get("norm"), float):
                key = ((event.worker, event.attempt, event.subject), event.where)
                self._evaluations.setdefault(key, collections.deque(maxlen=32)).append(event)
        for sample in new.samples:
            for stat in sample.of("input")[:1]:
                if "float" in stat.dtype and stat.norm > 0 and re.search(self.regex, stat.name):
                    self._streaks.note(sample.key, sample.step, stat if self._is_off(stat, sample) else None)
                    self._rows[sample.key] += stat.shape[0] if stat.shape else 1
                    spread = self._spreads[sample.key, stat.name]
                    spread.samples += 1
                    spread.means = (min(spread.means[0], stat.mean), max(spread.means[1], stat.mean))
                    spread.deviations = (min(spread.deviations[0], stat.std), max(spread.deviations[1], stat.std))

    def _is_off(self, stat: Stat, sample: Sample) -> bool:
        if abs(stat.mean) > self.threshold_mean:
            return True
        layers = sample.of("activation")[:2]
        if not layers or any("Norm" in layer.layer_type for layer in layers):
            return False
        rescaled = [other for other in sample.of("input") if other.name.endswith("<input>")]
        return all(s.rms > self.large or (s.peak < self.small and s.elements >= 16) for s in (stat, *rescaled))

    def findings(self) -> list[Finding]:
        if not self._streaks.has_data:
            raise NoData("no floating-point input was sampled")
        found = [
            self._of_scale(key, s)
            for key, s in self._streaks.lasting(_SAMPLES)
            if self._rows[key] >= self.threshold_samples
        ]
        return found + [
            finding
            for (key, _), events in self._evaluations.items()
            if (finding := self._of_mismatch(key, list(events)))
        ]

    def _of_scale(self, key: ModelKey, streak: Streak[Stat]) -> Finding:
        stat = streak.latest
        advice = "Check that they are not divided twice. " if stat.peak < self.small else ""
        return self.finding(
            "warning",
            streak.since,
            stat.name,
            message=f"The inputs are not normalised: they range from {stat.min:.3g} to {stat.max:.3g}, with a mean of "
            f"{stat.mean:.3g} and a standard deviation of {stat.std:.3g}.",
            fix=f"{advice}Subtract the training set's mean, and divide by its standard deviation.",
            worker=key[0],
            attempt=key[1],
            model=key[2],
            mean=stat.mean,
            std=stat.std,
        )

    def _of_mismatch(self, key: ModelKey, events: list[Event]) -> Finding | None:
        seen = events[-1].data["input"]
        spread = self._spreads.get((key, seen["name"]))
        if spread is None or spread.samples < 8 or seen["elements"] < _LEAST_VALUES:
            return None
        (low, high), mean = spread.deviations, seen["mean"]
        deviation = math.sqrt(max(seen["norm"] * seen["norm"] / seen["elements"] - mean * mean, 0.0))
        shifted = max(spread.means[0] - mean, mean - spread.means[1]) > high * (self.mismatch - 1)
        if not shifted and low / self.mismatch <= deviation <= high * self.mismatch:
            return None
        return self.finding(
            "warning",
            events[0].step,
            seen["name"],
            message=f"The validation inputs have a mean of {mean:.2g} and a standard deviation of {deviation:.2g}. In "
            f"training those are {sum(spread.means) / 2:.2g} and {(low + high) / 2:.2g}.",
            fix="Give the validation data the same normalisation as the training data.",
            where=events[0].where,
            worker=key[0],
            attempt=key[1],
            model=key[2],
            mean=mean,
            std=deviation,
        )
