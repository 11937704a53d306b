from __future__ import annotations

import math
from dataclasses import dataclass

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, parameter
from stepscope.rules.selected import OnSelectedTensors
from stepscope.store.tables import Tables


@dataclass
class TensorVariance(OnSelectedTensors):
    """The variance of a tensor that you selected is outside your bounds.

    **Harm.** Too much may saturate or overflow what follows. Too little carries no signal.

    **Fix.** Check the scale of the layer's input and of its initial weights.

    **What can fool it.** A normalisation layer's weights start with no variance. Single numbers are left out. A
    variance under a millionth of the squared mean is below what the statistics resolve.
    """

    max_threshold: float = parameter(math.inf, "the highest variance allowed")
    min_threshold: float = parameter(0.0, "the lowest")

    def observe(self, new: Tables) -> None:
        for key, sample, stat in self.selected(new):
            if stat.elements > 1:
                variance = stat.std * stat.std
                side = "over" if variance > self.max_threshold else "under" if variance < self.min_threshold else None
                bound = self.max_threshold if side == "over" else self.min_threshold
                self._streaks.note(key, sample.step, side and f"has a variance of {variance:.3g}, {side} {bound:g}")

    def findings(self) -> list[Finding]:
        if self.max_threshold == math.inf and not self.min_threshold:
            raise NoData("it needs max_threshold or min_threshold")
        return self.first_lasting(1, "Check the scale of this layer's input and of its initial weights.")
