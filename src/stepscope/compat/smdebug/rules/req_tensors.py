"""The tensors that a rule needs at a step."""

from __future__ import annotations

from collections.abc import Iterable, KeysView

from stepscope.compat.smdebug.core.tensor import Tensor
from stepscope.compat.smdebug.trials import Trial


class RequiredTensorsForTrial:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._steps: dict[str, list[int]] = {}

    def add(self, name: str, steps: Iterable[int], should_match_regex: bool = False) -> None:
        steps = list(steps)
        for each in self.trial.tensor_names(regex=name) if should_match_regex else [self.trial.tensor(name).name]:
            self._steps.setdefault(each, []).extend(steps)

    def get(self) -> list[Tensor]:
        return list(map(self.trial.tensor, self._steps))

    def get_names(self) -> KeysView[str]:
        return self._steps.keys()

    def get_tensor_steps(self, name: str) -> list[int]:
        return self._steps[name]

    def clear(self) -> None:
        self._steps.clear()

    def fetch(self) -> None:
        """Wait for them, and raise if one is missing. One that has only reductions will do."""
        self.trial.wait_for_steps(sorted({step for steps in self._steps.values() for step in steps}))
        for tensor in self.get():
            for step in self._steps[tensor.name]:
                tensor.workers(step)


class RequiredTensors:
    """The same for several trials. `trial=None` means the base trial."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None) -> None:
        self.base_trial = base_trial
        self._by_trial = {trial: RequiredTensorsForTrial(trial) for trial in (base_trial, *(other_trials or ()))}

    def _of(self, trial: Trial | None) -> RequiredTensorsForTrial:
        return self._by_trial[trial or self.base_trial]

    def add(
        self, name: str, steps: Iterable[int], trial: Trial | None = None, should_match_regex: bool = False
    ) -> None:
        self._of(trial).add(name, steps, should_match_regex)

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        return self._of(trial).get()

    def get_names(self, trial: Trial | None = None) -> KeysView[str]:
        return self._of(trial).get_names()

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._of(trial).get_tensor_steps(name)

    def clear(self) -> None:
        for each in self._by_trial.values():
            each.clear()

    def fetch(self) -> None:
        for each in self._by_trial.values():
            each.fetch()
