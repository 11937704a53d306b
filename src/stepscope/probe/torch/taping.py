"""Decides when the way from a model's output to the loss is taped, and knows the step's targets."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepscope.probe import callsite
from stepscope.probe.faults import contained
from stepscope.probe.torch import graph
from stepscope.probe.torch.calls import ModelCall
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.loss_inputs import LossCall
from stepscope.probe.torch.tape import CALLS, Slot, Tape, is_risky, parts_of
from stepscope.probe.torch.tensors import find_tensors

SECONDS_PER_CALL = 25e-6
SECONDS_PER_STEP = 150e-6  # What the general path costs over the routine.


class Taping:
    """Sampled steps are taped. Others are if the loss is written with risky operators, and the budget allows."""

    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self.tape: Tape | None = None
        self.loss: Slot | None = None
        self.is_on = False  # In steps that are not sampled.
        self.only_function: dict[str, Any] = {}  # The operator and line of a loss that is one call of torch's.
        self._context = context
        self._risky_calls = 0
        self._target: Tensor | None = None
        self._target_kind: tuple[object, ...] | None = None

    def forget(self) -> None:
        self.tape = self.loss = self._target = None

    @contained("the loss's operators")
    def after_model(self, call: ModelCall, outputs: list[Tensor]) -> None:
        if self._context.recorder.settings.nan_replay:
            self.tape = self.tape or Tape()
            self.tape.add(call, call.args, call.kwargs, outputs, None)

    @contained("the loss's operators")
    def on_call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if self.tape is None or len(self.tape.calls) >= CALLS:
            return
        name = getattr(func, "__name__", "")
        if name == "__getitem__" and not args[0].requires_grad and self.tape.slot_of(args[0]) is None:
            return  # The batch's targets, and not the whole dataset that they are taken from.
        changed = args[0] if name == "__setitem__" else result
        results = [changed] if type(changed) is Tensor else [tensor for _, tensor in find_tensors(changed)]
        if results:
            self.tape.add(func, args, kwargs, results, callsite.user_line())
            self._context.timeline.batch.hidden += SECONDS_PER_CALL

    def saw_loss_call(self, call: LossCall) -> None:
        self._target, self._target_kind = call.target, (call.target.shape[1:], call.target.dim(), call.target.dtype)

    @contained("the loss's operators")
    def before_backward(self, loss: Tensor) -> None:
        publisher, tape = self._context.publisher, self.tape
        self.loss = None if tape is None else tape.slot_of(loss)
        if self._target is None and self._target_kind is not None:
            self._target = graph.saved_target(loss)
        if publisher.sampled and tape is not None and self.loss is not None:
            calls = [call for call in tape.leading_to(self.loss) if not isinstance(call.function, ModelCall)]
            risky = any(is_risky(call.function, call.args) for call in calls)
            self._risky_calls = len(tape.calls) if risky else 0
            known = [call for call in calls if LossCall.is_one(call.function)]
            alone = len(known) == 1 and not risky
            self.only_function = {"operator": known[0].function.__name__, "line": known[0].line} if alone else {}
        seconds = SECONDS_PER_STEP + SECONDS_PER_CALL * self._risky_calls
        self.is_on = bool(self._risky_calls) and publisher.budget.spares(seconds)

    def targets(self) -> list[Tensor]:
        """The tensors that went into the loss beside the model's output, as far as they are known."""
        if self._target is not None:
            return [self._target]
        if self.tape is not None and self.loss is not None:
            calls = [call for call in self.tape.leading_to(self.loss) if not isinstance(call.function, ModelCall)]
            parts = parts_of([(call.args, call.kwargs) for call in calls])
            return list({id(p): p for p in parts if isinstance(p, Tensor) and p.dim() and not p.requires_grad}.values())
        return self._targets_among_variables()

    def _targets_among_variables(self) -> list[Tensor]:
        """The graph is gone after the backward pass, but the script still has its labels."""
        sizes = {len(t) for call in self._context.calls for _, t in find_tensors(call.args)[:1] if t.dim()}
        for frame in callsite.frames():
            fitting = {
                id(value): value
                for value in callsite.local_values(frame)
                if type(value) is Tensor
                and (value.shape[1:], value.dim(), value.dtype) == self._target_kind
                and len(value) in sizes
                and not value.requires_grad
            }
            if fitting:
                return list(fitting.values()) if len(fitting) == 1 else []
        return []
