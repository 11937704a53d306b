"""Finds the loss where no backward pass points at it."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stepscope.probe import callsite
from stepscope.probe.faults import contained
from stepscope.probe.records import Batch
from stepscope.probe.summaries import Label
from stepscope.probe.torch import graph
from stepscope.probe.torch.loss_facts import LossFacts
from stepscope.probe.torch.loss_inputs import LossCall
from stepscope.probe.torch.taping import Taping
from stepscope.probe.torch.tensors import readable

if TYPE_CHECKING:
    from stepscope.probe.torch.context import Context

_TRACKED_CALLS = 64
_SAME_VALUES = (
    "__getitem__", "clone", "contiguous", "cpu", "cuda", "detach", "double", "flatten", "float", "reshape", "squeeze",
    "to", "unsqueeze", "view",
)  # fmt: skip


class Losses:
    """Listens to the gap after a model returns.

    A hand-written loss is recognised in evaluation by its recipe: the same operators, wired the same way, as
    made the tensor that training called `backward` on.
    """

    def __init__(self, context: Context) -> None:
        self.faults = context.faults
        self._context = context
        self._recipes: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._node_recipes: dict[int, int] = {}
        self._calls = 0
        self._trained_recipes: set[int] = set()
        self.taping = Taping(context)
        self.facts = LossFacts(context, self.taping)
        self._fruitless: collections.Counter[str | None] = collections.Counter()

    @contained("losses")
    def after_model(self, outputs: list[tuple[str, Tensor]], sampled: bool, doubtful: bool) -> None:
        """Take the loss from a model's output, or else watch for it if this batch may be evaluation."""
        context = self._context
        batch = context.timeline.batch
        self._calls = 0
        self._recipes.clear()
        loss = _loss_among(outputs)
        if loss is not None and (doubtful or loss.is_cpu):
            self._take(batch, loss, None)
        if sampled and (context.publisher.sampled or (batch.wish is not None and "prediction" in batch.wish.kinds)):
            context.gap.open(self.in_training)
        elif loss is None and doubtful:
            # Sampling text or acting in an environment has no loss, so stop paying for the search there.
            self._fruitless[batch.source] += 1
            tries = self._fruitless[batch.source]
            if tries < 16 or tries % 16 == 0:
                context.gap.open(self.in_evaluation)

    @contained("losses")
    def in_evaluation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, Tensor):
            call = LossCall.of(func, args, kwargs)
            self._follow(func, args, result, call)
            if call is not None and self._context.timeline.batch.wish is not None:
                self.facts.of_call(call, result)

    @contained("losses")
    def in_training(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.taping.on_call(func, args, kwargs, result)
        if isinstance(result, Tensor):
            call = LossCall.of(func, args, kwargs)
            self._follow(func, args, result, call)
            if call is not None:
                self.facts.of_call(call, result)
            else:
                self.facts.of_operator(func, args, result)

    def _follow(self, func: Any, args: tuple[Any, ...], result: Tensor, call: LossCall | None) -> None:
        self._calls += 1
        if self._calls > _TRACKED_CALLS:
            self._context.gap.listener = None
            return
        name = getattr(func, "__name__", "").strip("_")
        sources = [self._recipe(arg) for arg in args if isinstance(arg, Tensor)]
        same = sources and getattr(func, "__name__", "") in _SAME_VALUES
        recipe = sources[0] if same else hash((name, *sources))
        if recipe:
            self._recipes[id(result)] = (weakref.ref(result), recipe)
        if result.dim() > 0 or not result.is_floating_point():
            return
        if result.grad_fn is not None:
            self._node_recipes[result.grad_fn._sequence_nr()] = recipe
        batch = self._context.timeline.batch
        if call is not None and batch.loss is None:
            summed = call.reduction == "sum" and call.function in self.facts.averaged
            # Put on the scale of the training loss, as the script will do before it prints it.
            self._take(batch, result.detach() / call.terms() if summed else result, callsite.user_line())
        elif call is None and not same and recipe in self._trained_recipes:
            self._take(batch, result, callsite.user_line())
            self._context.gap.listener = None

    def _recipe(self, tensor: Tensor) -> int:
        entry = self._recipes.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else 0

    def _take(self, batch: Batch, loss: Tensor, site: str | None) -> None:
        value = readable(loss)
        if value is not None:
            batch.loss, batch.loss_site = self._context.courier.number(value), site
            self._fruitless.pop(batch.source, None)
            if batch.wish is not None and not batch.grad:
                self._save_loss(batch, value)

    def _save_loss(self, batch: Batch, loss: Tensor) -> None:
        summary = self._context.reducer.summarise(
            "loss", Label(batch.model or "", "loss", 0, ""), loss, False, batch.wish
        )
        if summary is not None:
            batch.summaries = [other for other in batch.summaries if other.kind != "loss"] + [summary]

    @contained("losses")
    def before_backward(self, loss: Tensor) -> None:
        """Learn the recipe of the training loss."""
        batch = self._context.timeline.batch
        if batch.wish is not None:
            self._save_loss(batch, loss)
        if self._node_recipes:
            if len(self._trained_recipes) < _TRACKED_CALLS:
                self._trained_recipes.update(filter(None, map(self._node_recipes.get, graph.sequence_numbers(loss))))
            self._node_recipes.clear()
        self.facts.before_backward(loss)


def _loss_among(outputs: list[tuple[str, Tensor]]) -> Tensor | None:
    """The output called "loss", or else the only one that is a float with no dimensions."""
    scalars = [(path, t) for path, t in outputs if t.dim() == 0 and t.is_floating_point()]
    for path, tensor in scalars:
        if path == "[loss]":
            return tensor
    return scalars[0][1] if len(scalars) == 1 else None
