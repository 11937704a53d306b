from __future__ import annotations

from dataclasses import dataclass

from stepscope.rules.finding import Finding
from stepscope.rules.rule import parameter
from stepscope.rules.selected import OnSelectedTensors
from stepscope.store.tables import Tables


@dataclass
class AllZero(OnSelectedTensors):
    """A tensor that you selected is all zero.

    **Harm.** A zero activation or gradient carries nothing, so what depends on it cannot learn.

    **Fix.** Follow it back to the first layer where it is zero, and look there for a mask, a dead ReLU or a factor of
    0.

    **What can fool it.** Biases and some layers start at zero, so only a tensor that is still zero in the latest
    samples counts. A share under 100% is judged on a sample of about 1,000 values.
    """

    threshold: float = parameter(100.0, "percent of the values that are zero", most=100)

    def observe(self, new: Tables) -> None:
        for key, sample, stat in self.selected(new):
            zero = stat.norm == 0 if self.threshold == 100 else 100 * stat.zero_share >= self.threshold
            self._streaks.note(key, sample.step, f"has stayed {stat.zero_share:.0%} zero" if zero else None)

    def findings(self) -> list[Finding]:
        return self.first_lasting(2, "Follow it back to the first layer where it is zero.")
