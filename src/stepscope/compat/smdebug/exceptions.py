"""smdebug's exceptions. Each keeps its arguments as attributes, and survives pickling."""

from __future__ import annotations

from typing import Any

from stepscope.compat.smdebug.core.modes import ModeKeys

modes = ModeKeys  # Programs get this name by importing everything from here.


class SMDebugError(Exception):
    _message = ""

    def __str__(self) -> str:
        return self._message.format(**vars(self)) if self._message else super().__str__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[SMDebugError], args: tuple[Any, ...]) -> SMDebugError:
    return kind.__new__(kind, *args)


class SMDebugCustomerError(SMDebugError):
    pass


class SMDebugTypeError(SMDebugError, TypeError):
    pass


class SMDebugValueError(SMDebugError, ValueError):
    pass


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    pass


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    pass


class TensorUnavailable(SMDebugError):
    _message = "the tensor {tname!r} was not saved. trial.tensor_names() lists those that were."

    def __init__(self, tname: str) -> None:
        self.tname = tname


class TensorUnavailableForStep(SMDebugError):
    _message = "the value of {tname!r} is not available at step {step} of mode {mode.name}."

    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL, has_reductions: bool = False) -> None:
        self.tname, self.step, self.mode, self.has_reductions = tname, step, mode, has_reductions

    def __str__(self) -> str:
        way_out = (
            "reduction_values() gives what was saved of it." if self.has_reductions else "Its steps() say where it is."
        )
        return f"{super().__str__()} {way_out}"


class ShapeUnavailableForStep(SMDebugError):
    _message = "the shape of {tname!r} was not saved at step {step} of mode {mode.name}. Record with save_shape=True."

    def __init__(self, tname: str, step: int, mode: ModeKeys = ModeKeys.GLOBAL) -> None:
        self.tname, self.step, self.mode = tname, step, mode


class StepUnavailable(SMDebugError):
    _message = "step {step} of mode {mode.name} was not saved. trial.steps() lists those that were."

    def __init__(self, step: int, mode: ModeKeys) -> None:
        self.step, self.mode = step, mode


class StepNotYetAvailable(SMDebugError):
    _message = "step {step} of mode {mode.name} has not been written yet. trial.wait_for_steps() waits for it."

    def __init__(self, step: int, mode: ModeKeys) -> None:
        self.step, self.mode = step, mode


class NoMoreData(SMDebugError):
    _message = "step {step} of mode {mode.name} will not come: {why}. The last saved step is {last_step}."

    def __init__(self, step: int, mode: ModeKeys, last_step: int, why: str = "the training has ended") -> None:
        self.step, self.mode, self.last_step, self.why = step, mode, last_step, why
        self.msg = str(self)


class NoMoreProfilerData(SMDebugError):
    _message = "the training ended before the time {timestamp}."

    def __init__(self, timestamp: float) -> None:
        self.timestamp = timestamp
        self.msg = str(self)


class InvalidWorker(SMDebugError):
    _message = "the worker {worker!r} did not write that. The tensor's workers(step) lists those that did."

    def __init__(self, worker: str) -> None:
        self.worker = worker


class MissingCollectionFiles(SMDebugError):
    _message = "{message}"

    def __init__(self, message: str = "the training has ended, and has left no collections.") -> None:
        self.message = message


class IndexReaderException(SMDebugError):
    _message = "{message}"

    def __init__(self, message: str) -> None:
        self.message = message


class InvalidCollectionConfiguration(SMDebugError):
    _message = "the collection {c_name!r} has neither a regex nor tensor names. Give it one with include()."

    def __init__(self, c_name: str) -> None:
        self.c_name = c_name


class RuleEvaluationConditionMet(SMDebugError):
    _message = "the condition of the rule {rule_name} was met at step {step}."

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule


class InsufficientInformationForRuleInvocation(SMDebugError):
    _message = "the rule {rule_name} lacks what it needs: {message}"

    def __init__(self, rule_name: str, message: str) -> None:
        self.rule_name, self.message = rule_name, message
