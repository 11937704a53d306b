"""Where one step ends and the next begins, when no model is registered."""

from __future__ import annotations

from torch import nn

from stepscope.compat.smdebug.core.modes import ModeKeys

MOST_CALLS = 32  # Of models, in a step whose end cannot be seen.


class Step:
    """A call of a model, with the further calls that feed the same loss.

    If each of a GAN's or a siamese network's calls were a step, as with registered models, then every 500th might
    never be one with a loss.
    """

    __slots__ = ("_first", "_mode", "_trains", "calls", "has_backward", "has_graph", "has_loss", "keeps_graph")

    def __init__(self, first: nn.Module | None = None, trains: bool = False, mode: ModeKeys | None = None) -> None:
        self._first, self._trains, self._mode = id(first), trains, mode
        self.calls = 0
        self.has_graph = self.has_loss = self.keeps_graph = False
        self.has_backward = mode is None

    def is_ended_by(self, called: nn.Module, trains: bool, mode: ModeKeys) -> bool:
        if self.has_backward or mode is not self._mode or self.calls >= MOST_CALLS:
            return True
        is_again = id(called) == self._first
        if self._trains:
            return is_again and (self.has_loss or not called.training)
        return is_again or trains or self.has_loss

    def is_spent(self) -> bool:
        return self.has_backward and not self.keeps_graph

    def can_have_gradients(self) -> bool:
        return self.has_graph and not self.is_spent()
