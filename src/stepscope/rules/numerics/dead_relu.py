from __future__ import annotations

import collections
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Tables

_LEAST_OBSERVATIONS = 128


class _Layer:
    def __init__(self, window: int, position: int, units: int) -> None:
        self.position = position
        self.units = units
        # For each recent sampled batch: which units fired, and on how many inputs.
        self.batches: collections.deque[tuple[NDArray[np.uint8], int]] = collections.deque(maxlen=window)
        self.dying_since: int | None = None


@dataclass
class DeadRelu(Rule):
    """Nearly all units of a ReLU layer output zero for every input.

    **Harm.** A dead unit passes neither a signal nor a gradient, so it cannot recover. With a whole layer dead,
    the model's output no longer depends on its input.

    **Fix.** It usually follows an early blow-up. Lower the learning rate or add a warm-up, and start again.
    GELU and LeakyReLU cannot die.

    **What can fool it.** It counts units that never fire, not zeros, so ordinary sparsity and dropout are safe.
    A layer that is meant to be almost silent, as in a sparse autoencoder, may trip it.
    """

    explains = ("class_imbalance", "loss_not_decreasing", "vanishing_gradient")

    threshold_layer: float = parameter(90.0, "percent of a layer's units that must be dead", most=100)
    threshold_inactivity: float = parameter(1.0, "a unit is dead if it fires in fewer percent of batches", most=100)
    tensor_regex: str = parameter("", "only layers whose name contains a match")
    batches: int = parameter(8, "how many of the latest sampled batches are judged", least=2, most=1000)

    def __post_init__(self) -> None:
        self._models: dict[tuple[str, int, str], dict[tuple[str, int], _Layer]] = {}

    def observe(self, new: Tables) -> None:
        for sample, stat in ((each, stat) for each in new.samples for stat in each.of("activation") if stat.units):
            name, call, units, step = stat.name, stat.call, stat.units, sample.step
            position, elements, active = stat.position, stat.elements, stat.active_units or ""
            if not re.search(self.tensor_regex, name):
                continue
            layers = self._models.setdefault(sample.key, {})
            layer = layers.get((name, call))
            if layer is None or layer.units != units:
                layer = layers[name, call] = _Layer(self.batches, position, units)
            fired = np.unpackbits(np.frombuffer(bytes.fromhex(active), np.uint8), count=units)
            layer.batches.append((fired, elements // units))
            if 100 * (1 - fired.mean()) <= self.threshold_layer:
                layer.dying_since = None
            elif layer.dying_since is None:
                layer.dying_since = step

    def findings(self) -> list[Finding]:
        found, judged = [], False
        for (worker, attempt, model), layers in self._models.items():
            shares = {key: self._dead_share(layer) for key, layer in layers.items()}
            judged = judged or any(share is not None for share in shares.values())
            dead = [
                (layers[key].position, key, share)
                for key, share in shares.items()
                if share is not None and share > self.threshold_layer and layers[key].dying_since is not None
            ]
            if not dead:
                continue
            _, key, share = min(dead)
            layer = layers[key]
            others = f" {len(dead) - 1} more of the {len(layers)} ReLU layers are as dead." if len(dead) > 1 else ""
            found.append(
                self.finding(
                    "warning",
                    layer.dying_since or 0,
                    key[0],
                    message=f"{share:.0f}% of this ReLU's {layer.units} units gave zero for every input of the last "
                    f"{self.batches} sampled batches, so almost no signal passes it.{others}",
                    fix="Lower the learning rate or add a warm-up, and start again: dead units do not recover. "
                    "GELU and LeakyReLU cannot die.",
                    worker=worker,
                    attempt=attempt,
                    model=model,
                    dead_percent=share,
                    layers=[name for _, (name, _), _ in sorted(dead)],
                )
            )
        if not judged:
            raise NoData(f"no ReLU was sampled in {self.batches} batches")
        return found

    def _dead_share(self, layer: _Layer) -> float | None:
        if len(layer.batches) < self.batches:
            return None
        # On a handful of inputs, many healthy units are silent by chance.
        few = sum(inputs for _, inputs in layer.batches) < _LEAST_OBSERVATIONS
        activity = 100 * np.mean([fired for fired, _ in layer.batches], axis=0)
        share = 100 * float(np.mean((activity < self.threshold_inactivity) | (activity == 0)))
        return 0.0 if few and (share < 100 or layer.units < 16) else share
