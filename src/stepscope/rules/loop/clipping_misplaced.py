from __future__ import annotations

import collections
from dataclasses import dataclass

from stepscope.rules.causes import SYMPTOMS
from stepscope.rules.finding import Finding
from stepscope.rules.rule import NoData, Rule
from stepscope.store.tables import Event, Tables

_TIMES = 3
_BETWEEN = "Clip once, between the last backward() and step()."
_TELLING = {
    "scaled": (
        "The gradients are clipped to {limit:g} while still multiplied by the loss scale of {scale:,.0f}. "
        "After unscaling, their norm is at most {left:.2g}.",
        "Call scaler.unscale_(optimizer) before clipping.",
    ),
    "no parameters": (
        "The clipping is given no parameters, so it does nothing. model.parameters() is a generator, and is "
        "empty once used.",
        "Call model.parameters() anew each time, or keep a list of it.",
    ),
    "after the step": ("The gradients are clipped after the optimizer has used them, which does nothing.", _BETWEEN),
    "before backward": ("The clipping comes before backward(), when this step has no gradients yet.", _BETWEEN),
    "no gradients": (
        "None of the clipped parameters has a gradient at this point, so the clipping does nothing.",
        _BETWEEN,
    ),
}


@dataclass
class ClippingMisplaced(Rule):
    """Gradients are clipped at a moment when that does nothing, or does harm.

    **Harm.** Before unscaling, the limit is in effect divided by the loss scale, and the updates all but vanish. After
    the step, before the backward pass or on no parameters, the run has none of the protection that it seems to have.

    **Fix.** Keep the order: `backward()`, `scaler.unscale_(optimizer)`, clip, `step()`.

    **What can fool it.** A limit that is itself multiplied by the loss scale is safe, as is a call with an infinite
    limit that only reads the norm. Only PyTorch's own clipping functions are seen.
    """

    explains = (*SYMPTOMS, "weight_update_ratio", "exploding_tensor")

    def __post_init__(self) -> None:
        self._calls: dict[tuple[str, int, str | None, str], list[Event]] = collections.defaultdict(list)

    def observe(self, new: Tables) -> None:
        for event in new.events("clipping"):
            self._calls[event.worker, event.attempt, event.where, event.data["moment"]].append(event)

    def findings(self) -> list[Finding]:
        if not self._calls:
            raise NoData("no gradients were clipped")
        found = []
        for (worker, attempt, where, moment), events in self._calls.items():
            # A part of the model may have no gradients in some steps.
            works_too = moment == "no gradients" and (worker, attempt, where, "in time") in self._calls
            if moment in _TELLING and len(events) >= _TIMES and not works_too:
                (message, fix), facts = _TELLING[moment], events[0].data
                found.append(
                    self.finding(
                        "error" if moment == "scaled" else "warning",
                        events[0].step,
                        "clipping",
                        message=message.format(**facts, left=facts["limit"] / (facts["scale"] or 1)),
                        fix=fix,
                        where=where,
                        worker=worker,
                        attempt=attempt,
                        moment=moment,
                    )
                )
        return found
