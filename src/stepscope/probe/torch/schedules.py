"""Notes how far each learning rate scheduler has got."""

from __future__ import annotations

import weakref
from typing import Any

from stepscope.probe import callsite
from stepscope.probe.faults import contained
from stepscope.probe.torch.context import Context
from stepscope.probe.torch.loaders import Loaders
from stepscope.probe.torch.updaters import Updater, Updaters

_SCHEDULERS = 16


class _Schedule:
    def __init__(self, scheduler: Any, updater: Updater, step: int, epochs: int) -> None:
        self.scheduler = weakref.ref(scheduler)
        self.updater = updater
        self.name = type(scheduler).__name__
        self.site = callsite.user_line()
        self.step = step
        self.epochs = epochs
        self.facts: dict[str, Any] = {}


class Schedules:
    def __init__(self, context: Context, updaters: Updaters, loaders: Loaders) -> None:
        self.faults = context.faults
        self.known: list[_Schedule] = []
        self._context = context
        self._updaters = updaters
        self._loaders = loaders

    @contained("schedulers")
    def made(self, scheduler: Any) -> None:
        updater = self._updaters.of(scheduler.optimizer)
        schedule = _Schedule(scheduler, updater, self._context.publisher.steps, self._loaders.epochs)
        alive = [known for known in self.known if known.scheduler() is not None]
        self.known = [*alive[1 - _SCHEDULERS :], schedule]

    @contained("schedulers")
    def look(self, final: bool) -> None:
        """`final` is for a script that has ended by itself, so that a schedule's end can be held against it."""
        steps = self._context.publisher.steps
        for known in self.known:
            scheduler = known.scheduler()
            if scheduler is not None and known.updater.has_stepped:
                group = scheduler.optimizer.param_groups[0]
                rates = [group.get(key) for key in ("lr", "max_lr" if "max_lr" in group else "initial_lr")]
                known.facts = {
                    "serial": known.updater.serial,
                    "position": scheduler.last_epoch,
                    "horizon": _horizon(scheduler),
                    "since": known.step,
                    "steps": steps - known.step,
                    "epochs": self._loaders.epochs - known.epochs,
                    **{key: rate if isinstance(rate, float) else None for key, rate in zip(("lr", "base_lr"), rates)},
                    "alone": sum(other.updater is known.updater for other in self.known) == 1,
                }
            if known.facts and (scheduler is not None or final):
                self._context.note("schedule", known.name, known.site, {**known.facts, "final": final})


def _horizon(scheduler: Any) -> int | None:
    """After how many of its own steps a schedule ends. Hugging Face's keep that in a partial function."""
    keywords = getattr(next(iter(getattr(scheduler, "lr_lambdas", ())), None), "keywords", {})
    lengths = [
        *(vars(scheduler).get(name) for name in ("total_steps", "T_max", "total_iters")),
        keywords.get("num_training_steps"),
    ]
    return next((int(length) for length in lengths if isinstance(length, (int, float))), None)
