"""One named tensor of a trial, over its steps and workers."""

from __future__ import annotations

import bisect
from enum import Enum
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.core.reductions import get_numpy_reduction
from stepscope.compat.smdebug.exceptions import (
    InvalidWorker,
    ShapeUnavailableForStep,
    SMDebugNotImplementedError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
)

if TYPE_CHECKING:
    from stepscope.compat.smdebug.trials.history import History, Parts
    from stepscope.compat.smdebug.trials.trial import Trial

GLOBAL = ModeKeys.GLOBAL


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class Tensor:
    """`worker=None` means the first of those that wrote the step."""

    def __init__(self, name: str, trial: Trial, cache: bool) -> None:
        self.name, self.trial, self.cache = name, trial, cache
        self._cached: dict[tuple[str | None, str | None], NDArray[Any]] = {}

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self.trial.path!r}>"

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self.trial.maybe_refresh()
        index, steps = self.trial._index, sorted(self._history().latest)
        if not (show_incomplete_steps or index.source.ended):
            steps = steps[: bisect.bisect(steps, index.last_complete)]
        return steps if mode is GLOBAL else sorted({index.mode_steps[s] for s in steps if index.modes[s] is mode})

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` saved steps, up to and including `step`."""
        steps = self.steps(mode)
        steps = steps[: bisect.bisect(steps, step)]
        return steps[-n:] if n else steps

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        by_worker = self._at(step_num, mode)
        if by_worker is None:
            raise TensorUnavailableForStep(self.name, step_num, mode)
        return sorted(by_worker)

    def value(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> NDArray[Any]:
        return self._read(self._parts(step_num, mode, worker), "", step_num, mode)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        steps = self.steps(mode)
        numbers = steps if mode is GLOBAL else [self.trial._index.globals[mode][step] for step in steps]
        self.trial._lookups += len(steps)
        at_once = self._history().numbers(numbers, worker) if steps else None
        return dict(zip(steps, at_once or (self.value(step, mode, worker) for step in steps)))

    def shape(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> tuple[int, ...]:
        parts = self._parts(step_num, mode, worker)
        kept = parts.get("shape") or parts.get("")
        if kept is None:
            raise ShapeUnavailableForStep(self.name, step_num, mode)
        return tuple(kept.shape)

    def reduction_value(
        self, step_num: int, reduction_name: str, mode: ModeKeys = GLOBAL, worker: str | None = None, abs: bool = False
    ) -> Any:
        """The reduction as it was saved, or else computed from the value."""
        parts, part = self._parts(step_num, mode, worker), "abs_" * abs + reduction_name
        if part in parts and part not in ("", "shape"):
            return self._read(parts, part, step_num, mode)
        return get_numpy_reduction(reduction_name, self._read(parts, "", step_num, mode), abs)

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], NDArray[Any]]:
        parts = self._parts(step_num, mode, worker)
        return {
            (part.removeprefix("abs_"), part.startswith("abs_")): self._read(parts, part, step_num, mode)
            for part in parts
            if part not in ("", "shape")
        }

    def step(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> None:
        raise SMDebugNotImplementedError("a tensor has no step(). Call value() or reduction_value().")

    def _history(self) -> History:
        history = self.trial._index.history(self.name)
        self.trial._warn()
        return history

    def _at(self, step: int, mode: ModeKeys) -> dict[str, Parts] | None:
        number = self.trial._index.global_step(mode, step)
        return None if number is None else self._history().at(number)

    def _parts(self, step: int, mode: ModeKeys, worker: str | None) -> Parts:
        by_worker = self._at(step, mode)
        if by_worker is None or (worker is not None and worker not in by_worker):
            self.trial.maybe_refresh()
            by_worker = self._at(step, mode)
        if by_worker is None:
            state = self.trial.has_passed_step(step, mode)
            if state is StepState.AVAILABLE:
                raise TensorUnavailableForStep(self.name, step, mode)
            raise (StepUnavailable if state is StepState.UNAVAILABLE else StepNotYetAvailable)(step, mode)
        if worker is not None and worker not in by_worker:
            raise InvalidWorker(worker)
        self.trial._lookups += 1
        return by_worker[worker or min(by_worker)]

    def _read(self, parts: Parts, part: str, step: int, mode: ModeKeys) -> NDArray[Any]:
        kept = parts.get(part)
        if kept is None:
            raise TensorUnavailableForStep(self.name, step, mode, bool(parts.keys() - {"", "shape"}))
        value = self._cached.get((kept.file, kept.key)) if self.cache else None
        value = self.trial._source.read(kept) if value is None else value
        if value is None:
            self.trial._warn()
            raise TensorUnavailableForStep(self.name, step, mode)
        if self.cache and kept.file is not None:
            self._cached[kept.file, kept.key] = value
        return value
