"""What the probe makes of the call under way.

It already tells a model's call from a layer's, and the script's from those of a tracer, a loader or its own replay.
"""

from __future__ import annotations

from threading import get_ident
from typing import TYPE_CHECKING

from torch import nn

from stepscope.probe import session

if TYPE_CHECKING:
    from stepscope.probe.torch.tracker import Tracker


def _tracker() -> Tracker | None:
    patches = None if session.current is None else session.current._torch
    return None if patches is None else patches.tracker


def training_loop() -> Tracker | None:
    """The probe's tracker, if this is the loop's own work in a worker."""
    tracker = _tracker()
    if tracker is None or tracker._clock.thread != get_ident() or tracker._in_fetch or tracker.context.replaying:
        return None
    return tracker


def is_in_compiled_code() -> bool:
    return (tracker := _tracker()) is not None and tracker.context.compiled


def is_in_a_model(tracker: Tracker) -> bool:
    return tracker._in_forward


def model_of(tracker: Tracker, called: nn.Module) -> nn.Module:
    """The module itself, wrappers and all, unless it is a part that its model's own method calls."""
    layer = tracker.context.models.identify(called)
    owner = layer.model.root() if layer is not None and layer.path else None
    return called if owner is None else owner


def known_models(tracker: Tracker) -> list[nn.Module]:
    """Also those that are called only inside compiled code, which the probe finds by their optimizers."""
    return [root for model in tracker.context.models.alive() if (root := model.root()) is not None]
