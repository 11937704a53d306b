"""Wrap functions of other libraries, and put them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Replacements:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrap: Callable[[Function], Function], *aliases: tuple[Any, str]) -> None:
        """Replace one function, also under the other names that it has."""
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        for place in ((owner, name), *aliases):
            self._put(*place, wrapper)

    def _put(self, owner: Any, name: str, wrapper: Any) -> None:
        inherited, stored = name not in vars(owner), vars(owner).get(name)  # A descriptor must go back as it was.
        wrapper = staticmethod(wrapper) if isinstance(stored, staticmethod) else wrapper
        setattr(owner, name, wrapper)

        def undo() -> None:
            # If someone has wrapped ours in turn, it must stay. It then only passes calls on.
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if inherited else setattr(owner, name, stored)

        self._undo.append(undo)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
