from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, parameter
from stepscope.rules.selected import OnSelectedTensors
from stepscope.store.catalog import find_run
from stepscope.store.reader import Store
from stepscope.store.samples import Stat
from stepscope.store.tables import Tables


@dataclass
class SimilarAcrossRuns(OnSelectedTensors):
    """A tensor that you selected is the same as in another run, long after the start.

    **Harm.** If the two runs were meant to differ, the change had no effect: a flag was ignored, or a seed is fixed.

    **Fix.** `stepscope compare` shows what differs between the runs. Check that your change reaches the code.

    **What can fool it.** It compares norm, mean and extremes at the steps that both runs sampled. The same seed makes
    step 0 equal, so three samples in a row must be.
    """

    other_trials: str = parameter("", "the folder of the other run")
    rtol: float = parameter(1e-5, "the relative tolerance")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._other: dict[tuple[str, int, str, str], tuple[float, ...]] | None = None

    def _theirs(self) -> dict[tuple[str, int, str, str], tuple[float, ...]]:
        if self._other is None:
            pieces = Store(find_run(self.other_trials)).follow().new_rows()
            chosen = (found for piece in pieces for found in self.selected(piece))
            self._other = {(sample.worker, sample.step, s.kind, s.name): _numbers(s) for _, sample, s in chosen}
        return self._other

    def observe(self, new: Tables) -> None:
        for key, sample, stat in self.selected(new) if self.other_trials else ():
            theirs = self._theirs().get((sample.worker, sample.step, stat.kind, stat.name))
            if theirs is not None:
                same = np.allclose(theirs, _numbers(stat), self.rtol, 0)
                self._streaks.note(key, sample.step, f"has been the same as in {self.other_trials}" if same else None)

    def findings(self) -> list[Finding]:
        if not self.other_trials:
            raise NoData("it needs other_trials")
        return self.first_lasting(3, "If the runs were meant to differ, see `stepscope compare`.")


def _numbers(stat: Stat) -> tuple[float, ...]:
    return stat.rms, stat.mean, stat.min, stat.max
