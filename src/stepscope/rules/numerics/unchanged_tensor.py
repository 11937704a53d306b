from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.rules.finding import Finding
from stepscope.rules.rule import parameter
from stepscope.rules.selected import OnSelectedTensors, TensorKey
from stepscope.store.tables import Tables


@dataclass
class UnchangedTensor(OnSelectedTensors):
    """A tensor that you selected stays the same from one sampled step to the next.

    **Harm.** A weight that stands still does not learn. An input that does is the same batch again.

    **Fix.** For a weight, check its gradient and its learning rate. For an input, check the loader.

    **What can fool it.** It compares norm, mean and extremes, so values that only change places look unchanged.
    Weights that no optimizer holds are not sampled.
    """

    num_steps: int = parameter(3, "in this many samples in a row", least=2)
    rtol: float = parameter(1e-5, "the relative tolerance")
    atol: float = parameter(1e-8, "the absolute tolerance")
    equal_nan: bool = parameter(False, "whether a tensor of NaN equals another")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._before: dict[TensorKey, tuple[float, ...]] = {}

    def observe(self, new: Tables) -> None:
        for key, sample, stat in self.selected(new):
            now, before = (stat.rms, stat.mean, stat.min, stat.max), self._before.get(key)
            self._before[key] = now
            same = before is not None and np.allclose(before, now, self.rtol, self.atol, self.equal_nan)
            self._streaks.note(key, sample.step, "has not changed since this step" if same else None)

    def findings(self) -> list[Finding]:
        return self.first_lasting(self.num_steps - 1, "Check its gradient and learning rate, or the loader.")
